"""Reads ranges of rows from Parquet files, in time that is linear in the size of a file."""

import collections
import contextlib
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.limits import MAX_STEPS, validate_count, validate_step_shape
from t2r.episodes.paths import open_source
from t2r.errors import wrap_errors

if TYPE_CHECKING:
    import pyarrow
    from pyarrow import parquet

# LeRobot writes a row group per episode. Small groups are merged into blocks up to these sizes.
_MAX_BLOCK_BYTES = 2**23
_MAX_BLOCK_ROWS = 2**18
_FOOTER_BYTES_PER_COLUMN_CHUNK = 800

type Rows = np.ndarray | pyarrow.ChunkedArray


class RowSpan(NamedTuple):
    """The rows [start, stop) of one block of a file."""

    file: DataFile
    block: int
    start: int
    stop: int


class _Footer(NamedTuple):
    metadata: parquet.FileMetaData
    column_names: frozenset[str]
    block_groups: list[range]
    block_offsets: list[int]
    nbytes: int


class DataFile:
    """A Parquet file of steps. Each column is decoded and cached in blocks of row groups.

    Every error is a T2RError that names the file.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._spans_by_episode: dict[int, list[RowSpan]] | None = None

    def list_spans(self) -> list[RowSpan]:
        """Returns the spans of all rows."""
        offsets = READ_CACHE.get(self._read_footer).block_offsets
        return [
            RowSpan(self, block, 0, stop - start)
            for block, (start, stop) in enumerate(itertools.pairwise(offsets))
        ]

    def group_spans(self) -> dict[int, list[RowSpan]]:
        """Returns the spans of each value of the column `episode_index`."""
        if self._spans_by_episode is None:
            spans = collections.defaultdict(list)
            for _, block, _, row_count in self.list_spans():
                with wrap_errors(self.path):
                    indices = convert_to_numpy(self.read_block("episode_index", block))
                    indices = indices.reshape(row_count)
                starts = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist()]
                stops = [*starts[1:], row_count]
                for index, start, stop in zip(indices[starts].tolist(), starts, stops, strict=True):
                    spans[index].append(RowSpan(self, block, start, stop))
            self._spans_by_episode = dict(spans)
        return self._spans_by_episode

    def read_block(self, key: str, block: int) -> Rows:
        """Returns a cached block: in NumPy if it is a dense numeric array, and otherwise Arrow."""
        return READ_CACHE.get(self._decode_block, key, block)

    def _decode_block(self, key: str, block: int) -> Rows:
        footer = READ_CACHE.get(self._read_footer)
        with open_parquet(self.path, footer.metadata) as file:
            if key not in footer.column_names:
                raise ValueError(f"it has no column '{key}'")
            column = file.read_row_groups(footer.block_groups[block], [key])[key]
        if _is_numeric(column.type):
            # A null or a ragged list is an error only for the episode that contains it.
            with contextlib.suppress(ValueError):
                return convert_to_numpy(column)
        return column

    def _read_footer(self) -> _Footer:
        with open_parquet(self.path) as file:
            metadata = file.metadata
            column_names = frozenset(file.schema_arrow.names)
            group_starts: list[int] = []
            offsets: list[int] = []
            row_offset = block_bytes = 0
            for index in range(metadata.num_row_groups):
                group = metadata.row_group(index)
                row_count, byte_count = group.num_rows, group.total_byte_size
                block_bytes += byte_count
                if row_count and (
                    not offsets
                    or block_bytes > _MAX_BLOCK_BYTES
                    or row_offset + row_count - offsets[-1] > _MAX_BLOCK_ROWS
                ):
                    for column in range(group.num_columns):
                        validate_step_shape([group.column(column).num_values // row_count])
                    group_starts.append(index)
                    offsets.append(row_offset)
                    block_bytes = byte_count
                row_offset += row_count
        group_starts.append(metadata.num_row_groups)
        block_groups = list(itertools.starmap(range, itertools.pairwise(group_starts)))
        size = metadata.num_row_groups * metadata.num_columns * _FOOTER_BYTES_PER_COLUMN_CHUNK
        return _Footer(metadata, column_names, block_groups, [*offsets, row_offset], size)


@contextlib.contextmanager
def open_parquet(
    path: str, metadata: parquet.FileMetaData | None = None
) -> Iterator[parquet.ParquetFile]:
    """Opens a file, and converts any exception in the context to a T2RError that names it.

    Args:
        path: A local path or a URL.
        metadata: The file's footer, if it is already parsed.
    """
    import pyarrow
    from pyarrow import parquet  # Imported on demand, because the import is slow.

    with wrap_errors(path):
        try:
            file = parquet.ParquetFile(open_source(path), metadata=metadata)
        except pyarrow.ArrowInvalid as error:
            raise ValueError(
                f"it has no valid Parquet footer, as after an interrupted recording ({error})"
            ) from error
        with file:
            validate_count(file.metadata.num_rows, MAX_STEPS, "rows")
            yield file


def convert_to_numpy(rows: Rows) -> np.ndarray:
    """Returns one array with an axis per list level. Text becomes bytes.

    Raises:
        ValueError: A value is null or a struct, or the lists differ in length.
    """
    if isinstance(rows, np.ndarray):
        return rows
    import pyarrow

    array = rows.combine_chunks() if isinstance(rows, pyarrow.ChunkedArray) else rows
    array = getattr(array, "storage", array)
    if pyarrow.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if array.null_count:
        raise ValueError("a value is null")
    if pyarrow.types.is_struct(array.type):
        if array.type.get_field_index("bytes") < 0:
            raise ValueError(f"its type {array.type} is not supported")
        return convert_to_numpy(array.field("bytes"))  # Hugging Face's type for embedded files.
    if pyarrow.types.is_nested(array.type):
        lengths = array.value_lengths().to_numpy()
        if (lengths != lengths[:1]).any():
            raise ValueError("its size varies between steps")
        values = convert_to_numpy(array.flatten())
        return values.reshape(len(array), lengths.max(initial=0), *values.shape[1:])
    if array.type in (pyarrow.string(), pyarrow.large_string()):
        array = array.cast(pyarrow.large_binary())
    return array.to_numpy(zero_copy_only=False)


def _is_numeric(data_type: pyarrow.DataType) -> bool:
    import pyarrow

    data_type = getattr(data_type, "storage_type", data_type)
    if hasattr(data_type, "value_type"):
        return _is_numeric(data_type.value_type)
    return pyarrow.types.is_primitive(data_type)
