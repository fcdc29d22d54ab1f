"""Reads rows of a Zarr array, after it has checked the array's size and its chunks."""

import collections
import contextlib
import functools
import itertools
import math
import operator
import re

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.limits import MAX_STEP_VALUES, MAX_STEPS, validate_count, validate_step_shape
from t2r.episodes.zarr_store.store import Store

MAX_CHUNK_BYTES = 2**30
MAX_CHUNKS_PER_STEP = 1024
_MAX_CHUNKS_PER_SHARD = 2**22  # Each takes 16 bytes in the shard's index.
_MAX_STEP_BYTES = 8 * MAX_STEP_VALUES
# A Zarr call takes a millisecond, so small chunks are read and cached in blocks.
_MIN_BLOCK_BYTES = 2**16
_MAX_BLOCK_CHUNKS = 64
_CHUNK_KEY = re.compile(r"(?:c[./])?(\d+(?:[./]\d+)*)")


class StepArray:
    """An array with one row per step.

    Args:
        store: The group.
        name: The array's path in the group.

    Raises:
        ValueError: The array is a scalar, or its metadata exceeds a limit.
    """

    def __init__(self, store: Store, name: str) -> None:
        self._store = store
        self._name = name
        self._array = array = store.open_array(name)
        self.shape = array.shape
        if not array.shape or not all(array.chunks):
            raise ValueError(f"its shape is {array.shape}, with chunks of {array.chunks}")
        # A shard is one file. Its index states which of its chunks were omitted on purpose.
        self._file_shape = array.shards or array.chunks
        item_bytes = array.dtype.itemsize
        step_bytes = math.prod(array.shape[1:]) * item_bytes
        chunks_per_step = math.prod(_count_chunks(array.shape, array.chunks)[1:])
        chunks_per_shard = math.prod(_count_chunks(self._file_shape, array.chunks))
        validate_count(array.shape[0], MAX_STEPS, "steps")
        validate_step_shape(array.shape[1:])
        validate_count(step_bytes, _MAX_STEP_BYTES, "bytes per step")
        validate_count(math.prod(array.chunks) * item_bytes, MAX_CHUNK_BYTES, "bytes per chunk")
        validate_count(chunks_per_step, MAX_CHUNKS_PER_STEP, "chunks per step")
        validate_count(chunks_per_shard, _MAX_CHUNKS_PER_SHARD, "chunks per shard")
        chunk_row_bytes = max(array.chunks[0] * step_bytes, 1)
        chunk_count = min(_MIN_BLOCK_BYTES // chunk_row_bytes, _MAX_BLOCK_CHUNKS)
        self._block_rows = array.chunks[0] * max(chunk_count, 1)
        self._is_cached = self._block_rows > 1 and chunk_row_bytes <= _MAX_STEP_BYTES

    def find_missing_chunk(self, start: int, stop: int) -> str | None:
        """Returns the path of the first absent chunk or shard of the rows [start, stop), if any."""
        if start == stop or not math.prod(self.shape):
            return None
        first, last = start // self._file_shape[0], (stop - 1) // self._file_shape[0]
        complete = self._complete_indices
        present = complete[complete.searchsorted(first) : complete.searchsorted(last, "right")]
        if len(present) == last + 1 - first:
            return None
        index = first + int(np.count_nonzero(present == first + np.arange(len(present))))
        files = set(self._store.list_files(self._name))
        grid = map(range, _count_chunks(self.shape, self._file_shape)[1:])
        keys = map(self._array.metadata.encode_chunk_key, itertools.product([index], *grid))
        return next((f"{self._store.path}/{self._name}/{x}" for x in keys if x not in files), None)

    def read_rows(self, start: int, stop: int) -> np.ndarray:
        """Returns the rows [start, stop). An absent chunk has the array's fill value."""
        first, last = start // self._block_rows, (stop - 1) // self._block_rows
        if self._is_cached and 0 <= last - first <= 2:
            # A corrupt chunk is an error only for the rows that it contains.
            with contextlib.suppress(ValueError):
                views = []
                for offset in range(first * self._block_rows, stop, self._block_rows):
                    block = READ_CACHE.get(self._decode_rows, offset, offset + self._block_rows)
                    views.append(block[max(start - offset, 0) : stop - offset])
                return np.concatenate(views)
        return self._decode_rows(start, stop)

    def _decode_rows(self, start: int, stop: int) -> np.ndarray:
        try:
            values = np.asarray(self._array[start:stop])
        except Exception as error:
            coordinates = (start // self._file_shape[0], *[0] * (len(self.shape) - 1))
            chunk = f"{self._name}/{self._array.metadata.encode_chunk_key(coordinates)}"
            self._store.reject_lfs_pointer(chunk)
            raise ValueError(
                f"a chunk of {self._store.path}/{self._name} in the rows {start} to "
                f"{min(stop, self.shape[0]) - 1} is corrupt: {error}"
            ) from error
        return np.array(values.tolist(), str) if values.dtype.kind == "T" else values

    @functools.cached_property
    def _complete_indices(self) -> np.ndarray:
        """The sorted indices along the first axis of the file grid for which all files exist."""
        grid = _count_chunks(self.shape, self._file_shape)
        counts = collections.Counter[int]()
        for file in self._store.list_files(self._name):
            if match := _CHUNK_KEY.fullmatch(file):
                coordinates = tuple(map(int, re.split("[./]", match[1])))
                is_in_grid = len(coordinates) == len(grid) and all(
                    map(operator.lt, coordinates, grid, strict=True)
                )
                if is_in_grid and self._array.metadata.encode_chunk_key(coordinates) == file:
                    counts[coordinates[0]] += 1
        files_per_index = math.prod(grid[1:])
        return np.array(sorted(index for index in counts if counts[index] == files_per_index), int)


def _count_chunks(shape: tuple[int, ...], chunk_shape: tuple[int, ...]) -> list[int]:
    return [-(-size // chunk_size) for size, chunk_size in zip(shape, chunk_shape, strict=True)]
