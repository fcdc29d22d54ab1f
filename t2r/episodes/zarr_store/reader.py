"""Divides the arrays `data/<key>` of a Zarr group at `meta/episode_ends`."""

import bisect

import numpy as np

from t2r.episodes.limits import MAX_EPISODES, MAX_STEPS, validate_count
from t2r.episodes.reader import IndexedReader
from t2r.episodes.step_arrays import split_into_episodes
from t2r.episodes.zarr_store.side_videos import SideVideos
from t2r.episodes.zarr_store.step_array import StepArray
from t2r.episodes.zarr_store.store import EPISODE_ENDS, Store
from t2r.errors import wrap_errors


class ZarrReader(IndexedReader):
    """Reads a directory or a zip file in Zarr format 2 or 3, and Diffusion Policy's side videos.

    Args:
        path: The group.
        fill_missing_chunks: Whether a chunk without a file has the array's fill value. A writer
            may omit a chunk that contains only that value, but an incomplete copy looks the same.
            So by default, the episodes in such a chunk are unreadable. A chunk that a shard's
            index marks as empty is always filled.
    """

    format = "Zarr"

    def __init__(self, path: str, fill_missing_chunks: bool = False) -> None:
        self._store = Store(path)
        self._fill_missing_chunks = fill_missing_chunks
        self._arrays: dict[str, StepArray] = {}
        with wrap_errors(f"{path}/{EPISODE_ENDS}"):
            episode_ends = self._read_episode_ends()
        episodes = split_into_episodes(episode_ends, path, self._fetch_rows)
        self._offsets = [0, *episode_ends.tolist()]
        validate_count(self._offsets[-1], MAX_STEPS, "steps")
        self._array_keys = {name.removeprefix("data/") for name in self._store.list_arrays("data")}
        self._videos = SideVideos(path, self._read_timestamps)
        super().__init__(path, sorted(self._array_keys.union(self._videos.keys)), episodes)

    def _read_episode_ends(self) -> np.ndarray:
        array = StepArray(self._store, EPISODE_ENDS)
        if len(array.shape) != 1:
            raise ValueError(f"its shape is {array.shape}, but it must be a vector")
        validate_count(array.shape[0], MAX_EPISODES, "episodes")
        if chunk := array.find_missing_chunk(0, array.shape[0]):
            raise ValueError(f"the chunk {chunk} is missing")
        return array.read_rows(0, array.shape[0])

    def _fetch_rows(self, key: str, rows: slice) -> np.ndarray:
        episode_count = len(self._offsets) - 1
        episode_index = bisect.bisect_right(self._offsets, rows.start, hi=episode_count) - 1
        start, stop = self._offsets[episode_index : episode_index + 2]
        if key not in self._array_keys and key in self._videos.keys:
            steps = slice(rows.start - start, rows.stop - start)
            return self._videos.read_steps(episode_index, stop - start, key, steps)
        array = self._get_array(key)
        # All rows of the episode are checked, so that reading any step reveals a missing chunk.
        if not self._fill_missing_chunks and (chunk := array.find_missing_chunk(start, stop)):
            raise ValueError(
                f"the chunk {chunk} is missing. Either the copy is incomplete, or the writer "
                "omitted a chunk that contains only the fill value. In the second case, set the "
                "option fill_missing_chunks=True"
            )
        return array.read_rows(rows.start, rows.stop)

    def _get_array(self, key: str) -> StepArray:
        if key not in self._arrays:
            array = StepArray(self._store, f"data/{key}")
            if array.shape[0] != self._offsets[-1]:
                raise ValueError(
                    f"its shape is {array.shape}, but the episodes end at {self._offsets[-1]}"
                )
            self._arrays[key] = array
        return self._arrays[key]

    def _read_timestamps(self, episode_index: int) -> np.ndarray | None:
        if "timestamp" not in self._array_keys:
            return None
        start, stop = self._offsets[episode_index : episode_index + 2]
        return self._fetch_rows("timestamp", slice(start, stop)).reshape(stop - start).astype(float)
