"""Reads NumPy .npz archives, including those of Stable Baselines and `imitation`."""

import functools
import math
import zipfile
from collections.abc import Callable, Sequence
from typing import override

import numpy as np

from t2r.episodes.boundaries import BoundaryRule
from t2r.episodes.table import Table
from t2r.episodes.table_reader import TableReader
from t2r.io import filesystem

# `imitation` stores the rows at which it splits 'acts' in 'indices', and a flag per episode.
_IMITATION_KEYS = {"obs", "acts", "indices", "terminal"}
_IMITATION_NAMES = {"indices": "episode_starts", "acts": "actions", "rews": "rewards"}


class NpzReader(TableReader):
    """Reads .npz files. Pickled arrays are rejected."""

    format = "npz"

    def __init__(self, path: str, files: Sequence[str], boundaries: BoundaryRule = None) -> None:
        # Only the latest file is cached, because its other episodes are usually read next.
        self._get_cache: Callable[[str], dict[str, np.ndarray]] = functools.lru_cache(1)(
            lambda file: {}
        )
        super().__init__(path, files, boundaries)

    @override
    def _open_tables(self, file: str) -> list[Table]:
        return [_NpzTable(file, self._get_cache)]


class _NpzTable(Table):
    def __init__(self, file: str, get_cache: Callable[[str], dict[str, np.ndarray]]) -> None:
        self.location = file
        self._get_cache = get_cache
        with filesystem.open_file(file) as stream, zipfile.ZipFile(stream) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            shapes = {member.filename[:-4]: _read_shape(archive, member) for member in members}
        names = _IMITATION_NAMES if shapes.keys() >= _IMITATION_KEYS else {}
        self._member_names = {names.get(name, name): name for name in shapes}
        self.shapes = {key: shapes[name] for key, name in self._member_names.items()}

    @override
    def read_array(self, key: str, index: tuple[int | slice, ...]) -> np.ndarray:
        arrays = self._get_cache(self.location)
        if key not in arrays:
            with filesystem.open_file(self.location) as stream, np.load(stream) as archive:
                arrays[key] = archive[self._member_names[key]]
        return np.array(arrays[key][index])


def _read_shape(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> tuple[int, ...]:
    with archive.open(member) as stream:
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if not dtype.hasobject and math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(
            f"{member.filename} declares the shape {shape}, but has only {member.file_size:,} bytes"
        )
    return shape
