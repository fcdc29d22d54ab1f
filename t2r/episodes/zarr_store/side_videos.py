"""Reads the videos that Diffusion Policy records beside a real robot's `replay_buffer.zarr`."""

import posixpath
import re
from collections.abc import Callable

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.paths import resolve_path, sort_naturally
from t2r.episodes.video import VideoFile
from t2r.io import filesystem

_STORE_NAMES = ("replay_buffer.zarr", "replay_buffer.zarr.zip")
_MAX_PADDED_STEPS = 10  # Diffusion Policy's limit. Its cameras may stop before the last step.
_TIME_TOLERANCE = 1e-3  # In seconds. Matroska rounds timestamps to milliseconds.


class SideVideos:
    """The files `videos/<episode>/<n>.mp4`, as the keys `camera_<n>`.

    Args:
        store_path: The Zarr group. Only a store named `replay_buffer.zarr` has side videos.
        read_timestamps: Returns the time of each step of an episode, or None if not stored.

    Attributes:
        keys: The cameras that have a video in any episode.
    """

    def __init__(
        self, store_path: str, read_timestamps: Callable[[int], np.ndarray | None]
    ) -> None:
        if posixpath.basename(store_path) not in _STORE_NAMES:  # It may be '.' or a link.
            store_path = resolve_path(store_path)
        parent, name = posixpath.split(store_path)
        self._directory = posixpath.join(parent, "videos")
        self._read_timestamps = read_timestamps
        episode_names = filesystem.list_directory(self._directory) if name in _STORE_NAMES else []
        self._files = {
            (int(episode_name), f"camera_{match[1]}"): VideoFile(f"{directory}/{file_name}")
            for episode_name in filter(str.isdecimal, episode_names)
            for directory in [f"{self._directory}/{episode_name}"]
            for file_name in filesystem.list_directory(directory)
            if (match := re.fullmatch(r"(\d+)\.mp4", file_name))
        }
        self.keys = sort_naturally({key for _, key in self._files})

    def read_steps(self, episode_index: int, length: int, key: str, steps: slice) -> np.ndarray:
        """Returns the RGB frames of `steps`, in an episode of `length` steps.

        Raises:
            ValueError: The video is missing or too short.
        """
        if (file := self._files.get((episode_index, key))) is None:
            name = f"{key.removeprefix('camera_')}.mp4"
            raise ValueError(f"{self._directory}/{episode_index}/{name} is missing")
        positions = READ_CACHE.get(self._find_frames, file, episode_index, length)
        return file.read_frames(positions[steps])

    def _find_frames(self, file: VideoFile, episode_index: int, length: int) -> np.ndarray:
        """Returns the first frame at or after each step, as Diffusion Policy's conversion does."""
        frame_times = file.index.times
        if length in (0, len(frame_times)):
            return np.arange(length)
        description = f"{file.path} has {len(frame_times)} frames for {length} steps"
        if (timestamps := self._read_timestamps(episode_index)) is None:
            raise ValueError(f"{description}, and there is no data/timestamp to match them by")
        step_times = timestamps - timestamps[0]
        if not (np.diff(step_times) > 0).all():
            raise ValueError(f"{description}, and data/timestamp does not increase")
        positions = frame_times.searchsorted(step_times - _TIME_TOLERANCE)
        if np.count_nonzero(positions == len(frame_times)) > min(_MAX_PADDED_STEPS, length // 2):
            raise ValueError(
                f"{description}, and ends at {frame_times[-1]:.3f} s of {step_times[-1]:.3f} s"
            )
        return positions.clip(max=len(frame_times) - 1)
