"""Stores sequences without padding, and pads any selection of them to a batch."""

import collections
import functools
import tempfile
from collections.abc import Iterable, Mapping

import numpy as np

from t2r.errors import T2RError
from t2r.progress import create_progress_bar
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs
from t2r.specs.transforms import get_auxiliary_specs

_PADDING_INDEX = -1  # A column stores its padding row before its row 0.


class SequenceStore:
    """Examples in memory-mapped temporary files.

    The operating system's page cache decides what stays in memory, so there is no MemoryBudget.

    Args:
        specs: The specs by path, such as 'features/state'.
        batches: Padded arrays and their auxiliary arrays, by path. Images may be encoded.

    Attributes:
        specs: The specs by path, including those of the auxiliary tensors.
        lengths: The length in each example of each tensor with an unbounded first axis, by path.
        owners: Maps the path of such a tensor, and of each per-step auxiliary tensor, to its path.
    """

    def __init__(
        self, specs: TensorSpecStruct, batches: Iterable[Mapping[str, np.ndarray]]
    ) -> None:
        self.specs = collect_auxiliary_specs(specs) | specs.to_dict()
        self.owners = _find_owners(specs)
        self._columns: dict[str, _ArrayColumn | _StringColumn] = {}
        length_chunks = collections.defaultdict(list)
        with create_progress_bar("Sorting by length", "examples") as progress_bar:
            for batch in batches:
                for path, lengths in self._append_batch(batch).items():
                    length_chunks[path].append(lengths)
                progress_bar.update(len(next(iter(batch.values()))))
        self.lengths = {
            path: np.concatenate(chunks, dtype=np.int64) for path, chunks in length_chunks.items()
        }
        self._offsets = {path: np.cumsum(sizes) - sizes for path, sizes in self.lengths.items()}

    def gather_batch(
        self,
        example_indices: np.ndarray,
        padded_lengths: Mapping[str, int],
        start_steps: Mapping[str, np.ndarray],
    ) -> dict[str, np.ndarray]:
        """Returns a padded batch, by path.

        Args:
            example_indices: The example of each row.
            padded_lengths: The number of steps of each sequence in the result.
            start_steps: For some sequences, the first step to read in each row. The default is 0.
        """
        step_indices = {}
        length_arrays = {}
        for path, padded_length in padded_lengths.items():
            start = start_steps.get(path, 0)
            lengths = np.clip(self.lengths[path][example_indices] - start, 0, padded_length)
            offsets = self._offsets[path][example_indices] + start
            steps = np.arange(padded_length)
            step_indices[path] = np.where(
                steps < lengths[:, None], offsets[:, None] + steps, _PADDING_INDEX
            )
            length_path = Auxiliary.LENGTH.build_key(path)
            if length_spec := self.specs.get(length_path):
                length_arrays[length_path] = lengths.astype(length_spec.dtype.as_numpy_dtype)
        arrays = {
            path: column.gather_rows(
                step_indices[self.owners[path]] if path in self.owners else example_indices
            )
            for path, column in self._columns.items()
        }
        return arrays | length_arrays

    def _append_batch(self, batch: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Stores `batch` without its padding, and returns the lengths of its sequences."""
        lengths = {
            path: batch.get(
                Auxiliary.LENGTH.build_key(path), np.full(len(batch[path]), batch[path].shape[1])
            )
            for path in self.owners.values()
            if path in batch
        }
        for path, rows in batch.items():
            if owner := self.owners.get(path):
                rows = rows[np.arange(rows.shape[1]) < lengths[owner][:, None]]
            self._append_rows(path, rows)
        return lengths

    def _append_rows(self, path: str, rows: np.ndarray) -> None:
        if path not in self._columns:
            is_encoded = rows.dtype.hasobject and self.specs[path].is_image
            padding = b"" if is_encoded else self.specs[path].padding
            column_class = _StringColumn if rows.dtype.hasobject else _ArrayColumn
            self._columns[path] = column_class(np.full((1, *rows.shape[1:]), padding, rows.dtype))
        column = self._columns[path]
        if rows.shape[1:] != column.row_shape:
            raise T2RError(f"'{path}' varies along two axes, but buckets pad only the first.")
        column.append_rows(rows)


class _ArrayColumn:
    """Numeric rows of one shape in a temporary file. No row can be appended after a read."""

    def __init__(self, padding_row: np.ndarray) -> None:
        self.row_shape = padding_row.shape[1:]
        self._dtype = padding_row.dtype
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.append_rows(padding_row)

    def append_rows(self, rows: np.ndarray) -> None:
        rows.tofile(self._file)

    def gather_rows(self, indices: np.ndarray) -> np.ndarray:
        return self.array.take(indices - _PADDING_INDEX, 0)

    @functools.cached_property
    def array(self) -> np.ndarray:
        """The memory-mapped rows, preceded by the padding row."""
        with self._file:
            values = np.asarray(np.memmap(self._file, self._dtype, "r"))
        return values.reshape(-1, *self.row_shape)


class _StringColumn:
    """Rows of strings, stored as one column of bytes and one of (start, stop) offsets."""

    def __init__(self, padding_row: np.ndarray) -> None:
        self.row_shape = padding_row.shape[1:]
        self._bytes = _ArrayColumn(np.zeros(1, np.uint8))
        self._byte_count = 1
        self._spans = _ArrayColumn(self._append_strings(padding_row))

    def append_rows(self, rows: np.ndarray) -> None:
        self._spans.append_rows(self._append_strings(rows))

    def gather_rows(self, indices: np.ndarray) -> np.ndarray:
        spans = self._spans.gather_rows(indices)
        data = self._bytes.array
        strings = [data[start:stop].tobytes() for start, stop in spans.reshape(-1, 2).tolist()]
        return np.array(strings, object).reshape(spans.shape[:-1])

    def _append_strings(self, strings: np.ndarray) -> np.ndarray:
        """Stores the bytes of `strings`, and returns their (start, stop) offsets."""
        offsets = np.cumsum([self._byte_count, *map(len, strings.flat)])
        self._bytes.append_rows(np.frombuffer(b"".join(strings.flat), np.uint8))
        self._byte_count = offsets[-1]
        return np.stack([offsets[:-1], offsets[1:]], -1).reshape(*strings.shape, 2)


def _find_owners(specs: TensorSpecStruct) -> dict[str, str]:
    """Returns `SequenceStore.owners`."""
    owners: dict[str, str] = {}
    auxiliary_specs = collect_auxiliary_specs(specs)
    for path, spec in specs.items():
        if spec.is_sequence and spec.is_varlen and spec.shape[0] is None:
            raise T2RError(
                f"'{path}' varies along two axes, but buckets pad only the first. Give its steps "
                "a fixed size and a varlen_default_value."
            )
        if spec.is_unbounded and path not in auxiliary_specs:
            owners[path] = path
            for auxiliary_path, auxiliary_spec in get_auxiliary_specs(path, spec).items():
                if auxiliary_spec.is_sequence:
                    owners[auxiliary_path] = path
    return owners
