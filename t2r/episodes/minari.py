"""Reads Minari's Arrow and Parquet storage, which has a directory per episode."""

import functools
import json
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.lerobot.parquet import convert_to_numpy
from t2r.episodes.paths import open_source
from t2r.episodes.reader import Episode, IndexedReader
from t2r.errors import T2RError, wrap_errors
from t2r.io import filesystem

if TYPE_CHECKING:
    import pyarrow

_PADDED_KEYS = ("actions", "rewards", "terminations", "truncations")  # Their last row is padding.


class MinariReader(IndexedReader):
    """Reads a dataset's `data` directory. Nested spaces give keys such as `actions/0`."""

    format = "Minari"

    def __init__(self, directory: str) -> None:
        metadata = json.loads(filesystem.read_bytes(f"{directory}/metadata.json"))
        self._file_name = f"part-0.{metadata['data_format']}"
        self._shapes = {
            key: shape
            for name in ("observation", "action")
            for key, shape in _list_shapes(json.loads(metadata[f"{name}_space"]), f"{name}s")
        }
        keys = self._read_table(f"{directory}/0").column_names
        keys = [key for key in keys if key != "episode_id"]
        final_keys = {key for key in keys if not key.startswith(_PADDED_KEYS)}
        episodes = [
            self._open_episode(directory, index, final_keys)
            for index in range(metadata["total_episodes"])
        ]
        super().__init__(directory, keys, episodes)

    def _open_episode(self, directory: str, index: int, final_keys: set[str]) -> Episode:
        location = f"{directory}, episode {index}"
        path = posixpath.join(directory, str(index))
        try:
            with wrap_errors(path):
                length = json.loads(filesystem.read_bytes(f"{path}/metadata.json"))["total_steps"]
        except T2RError as error:
            return Episode.from_error(index, location, error)
        fetch_steps = functools.partial(self._fetch_steps, path)
        return Episode(index, location, length, fetch_steps, final_keys=final_keys)

    def _fetch_steps(self, path: str, key: str, steps: slice) -> np.ndarray:
        values = convert_to_numpy(READ_CACHE.get(self._read_table, path)[key][steps])
        if key in self._shapes and not values.dtype.hasobject:
            values = values.reshape(len(values), *self._shapes[key])
        return values.copy()

    def _read_table(self, path: str) -> pyarrow.Table:
        """Returns an episode's table, with a column for each field of a struct."""
        import pyarrow
        from pyarrow import feather, parquet

        file = filesystem.join_contained_path(path, self._file_name)
        with wrap_errors(file):
            source = open_source(file)
            is_arrow = file.endswith(".arrow")
            table = feather.read_table(source) if is_arrow else parquet.ParquetFile(source).read()
        while any(map(pyarrow.types.is_struct, table.schema.types)):
            table = table.flatten()
        return table.rename_columns([name.replace(".", "/") for name in table.column_names])


def _list_shapes(space: Mapping[str, Any], key: str) -> Iterator[tuple[str, Sequence[int]]]:
    """Yields the shape of each Box in a serialized space, because the rows are flattened."""
    subspaces = space.get("subspaces", {})
    for name, subspace in subspaces.items() if space["type"] == "Dict" else enumerate(subspaces):
        yield from _list_shapes(subspace, f"{key}/{name}".replace(".", "/"))
    if space["type"] == "Box":
        yield key, space["shape"]
