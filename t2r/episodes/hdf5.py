"""Reads the HDF5 layouts of robomimic, Isaac Lab, Minari, ManiSkill, ALOHA and D4RL."""

import collections
import functools
import json
import posixpath
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, override

import numpy as np
from absl import logging

from t2r.episodes.boundaries import BoundaryRule
from t2r.episodes.hdf5_tables import Hdf5Table, get_node, is_group
from t2r.episodes.limits import MAX_EPISODES, validate_count
from t2r.episodes.paths import open_source, sort_naturally
from t2r.episodes.reader import TRAINING_SPLITS, Episode, IndexedReader, find_split
from t2r.episodes.step_arrays import ACTION_KEYS
from t2r.episodes.table_reader import TableReader
from t2r.errors import T2RError, import_extra

if TYPE_CHECKING:
    import h5py

_MAX_OPEN_FILES = 64
_FINGERPRINT_STEPS = 64
_EPISODE_GROUP = re.compile(r"(?i)(episode|ep|traj|trajectory|demo|trial|rollout)[_ -]?\d+")
_FAILED_FILE = re.compile(r"(?i)_failed\.(hdf5|h5)$")


class Hdf5Reader(TableReader):
    """Reads HDF5 files as one dataset.

    A file has a group per episode, in `data` or at its root, or else it is one table.

    Args:
        path: The location of the dataset.
        files: Its files, in order.
        boundaries: The rule that divides a file that is one table into episodes.
        include_failed: Whether to keep the episodes with the attribute `success=False`, and those
            of Isaac Lab's `*_failed.hdf5` files among other files.
        fill_missing_chunks: Whether to read data that was never written as the fill value.
    """

    format = "HDF5"

    def __init__(
        self,
        path: str,
        files: Sequence[str],
        boundaries: BoundaryRule = None,
        include_failed: bool = False,
        fill_missing_chunks: bool = False,
    ) -> None:
        h5py = import_extra("h5py", "hdf5", "Reading HDF5")
        self._open_file = functools.lru_cache(_MAX_OPEN_FILES)(
            lambda file: h5py.File(open_source(file))
        )
        self._fill_missing_chunks = fill_missing_chunks
        self._has_several_files = len(files) > 1
        self._failed_locations: set[str] = set()
        self._group_files: dict[str, str] = {}  # The file of each episode that is a group.
        self._locations_by_split: dict[str, set[str]] = collections.defaultdict(set)
        self._files_without_splits: list[str] = []
        super().__init__(path, files, boundaries)
        episodes = self._all_episodes if include_failed else self._remove_failed_episodes()
        if self._files_without_splits and find_split(self._locations_by_split, TRAINING_SPLITS):
            raise T2RError(
                f"{self._files_without_splits[0]} has no group 'mask', unlike the other files of "
                f"{path}. Pass the two kinds of file as separate datasets."
            )
        if self._has_several_files:
            self._reject_duplicate_files(episodes)
        splits = {
            split: [index for index, episode in enumerate(episodes) if episode.location in members]
            for split, members in self._locations_by_split.items()
        }
        IndexedReader.__init__(self, path, self.keys, episodes, splits)

    @override
    def _open_tables(self, file: str) -> Iterator[Hdf5Table]:
        root = self._open_file(file)
        self.frame_rate = self.frame_rate or _read_frame_rate(root)
        group_paths = _list_episode_groups(root)
        if not group_paths:
            is_aloha = bool(np.all(root.attrs.get("compress", False)))
            open_root = functools.partial(self._open_file, file)
            table = Hdf5Table(file, open_root, self._fill_missing_chunks, is_aloha)
            if not table.shapes and "data" not in root:
                raise ValueError("it contains no arrays")
            if _is_failed(root):
                self._failed_locations.add(file)
            yield table
        is_failed_file = self._has_several_files and bool(_FAILED_FILE.search(file))
        for group_path in group_paths:
            open_group = functools.partial(self._open_group, file, group_path)
            location = f"{file}, {posixpath.basename(group_path)}"
            table = Hdf5Table(location, open_group, self._fill_missing_chunks)
            group = open_group()
            table.is_one_episode = True
            table.step_count = int(group.attrs.get("num_samples", 0)) or None
            self._group_files[location] = file
            if is_failed_file or _is_failed(group):
                self._failed_locations.add(location)
            yield table
        if "mask" in root and is_group(get_node(root, "mask")):
            self._read_masks(file)
        elif not is_failed_file:
            self._files_without_splits.append(file)

    def _open_group(self, file: str, path: str) -> h5py.Group:
        return get_node(self._open_file(file), path)

    def _read_masks(self, file: str) -> None:
        for split in self._open_group(file, "mask"):
            mask = self._open_group(file, f"mask/{split}")
            validate_count(mask.size, MAX_EPISODES, f"episodes in 'mask/{split}'")
            locations = {f"{file}, {name}" for name in (mask.asstr()[:] if mask.size else ())}
            if missing_locations := locations - self._group_files.keys():
                logging.warning(
                    f"'mask/{split}' lists {len(missing_locations)} episodes that do not exist, "
                    f"such as {min(missing_locations)}."
                )
            self._locations_by_split[split] |= locations

    def _remove_failed_episodes(self) -> list[Episode]:
        episodes = [
            episode
            for episode in self._all_episodes
            if self._failed_locations.isdisjoint(
                (episode.location, episode.location.rpartition(", episode ")[0])
            )
        ]
        if failed_count := len(self._all_episodes) - len(episodes):
            reason = "They are marked as failed. To read them, set include_failed=True."
            if not episodes:
                raise T2RError(f"{self.path} has only {failed_count:,} episodes. {reason}")
            self.omissions = {f"{failed_count:,} episodes": reason}
        return episodes

    def _reject_duplicate_files(self, episodes: Sequence[Episode]) -> None:
        """robomimic stores the same demonstrations in several files, with other observations."""
        action_key = next((key for key in self.keys if key.lower() in ACTION_KEYS), None)
        first_episodes: dict[tuple[int, int], Episode] = {}
        for episode in episodes if action_key else ():
            if not (file := self._group_files.get(episode.location)):
                continue
            try:
                actions = episode.read(str(action_key), 0, _FINGERPRINT_STEPS)
            except T2RError:  # It is reported if the episode is used.
                continue
            if actions.dtype.kind != "f" or (actions == actions[:1]).all():
                continue  # Discrete or constant actions can be equal by chance.
            fingerprint = episode.length, zlib.crc32(actions.astype(np.float32).tobytes())
            original = first_episodes.setdefault(fingerprint, episode)
            if self._group_files[original.location] != file:
                raise T2RError(
                    f"'{original.location}' and '{episode.location}' have the same actions, so the "
                    "files are versions of one dataset, and a held-out episode would also be "
                    "trained on. Pass the path of one file."
                )


def _list_episode_groups(root: h5py.File) -> list[str]:
    """Returns the path of each episode's group. It is empty if the file is one table."""
    if "data" in root and is_group(data := get_node(root, "data")):
        validate_count(len(data), MAX_EPISODES, "episodes")
        names = [name for name in sort_naturally(data) if is_group(get_node(data, name))]
        if len(names) == len(data) or any(map(_EPISODE_GROUP.fullmatch, names)):
            return [f"data/{name}" for name in names]
    names = sort_naturally(filter(_EPISODE_GROUP.fullmatch, root))
    return [name for name in names if is_group(get_node(root, name))]


def _is_failed(group: h5py.Group) -> bool:
    success = np.asarray(group.attrs.get("success", True))
    return success.dtype.kind in "biuf" and not success.any()


def _read_frame_rate(root: h5py.File) -> float | None:
    """Reads a root attribute, robosuite's control frequency, or Isaac Lab's control period."""
    try:
        for name in ("fps", "frame_rate"):
            if name in root.attrs:
                return float(root.attrs[name])
        arguments = json.loads(get_node(root, "data").attrs["env_args"])
        if simulation := arguments.get("sim_args"):
            return 1 / (simulation["dt"] * simulation["decimation"])
        return float(arguments["env_kwargs"]["control_freq"])
    except LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError:
        return None
