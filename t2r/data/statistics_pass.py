"""Computes the statistics of a preprocessor's outputs in one pass over the training data."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.batch_paths import flatten_batch
from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.statistics import Statistics
from t2r.progress import create_progress_bar
from t2r.specs import ExtendedTensorSpec, data_mask

StatisticsByName = dict[str, dict[str, Any]]  # The results of `Statistics.to_json`, by name.

_CHUNK_VALUE_COUNT = 2**18
_MAX_BATCH_SIZE = 1024


class MissingTensorError(T2RError):
    """No example contains a tensor whose statistics are requested."""


def gather_statistics(
    preprocessor: AbstractPreprocessor,
    generator: AbstractInputGenerator,
    paths: Sequence[str],
    max_batches: int | None = None,
    parent: AbstractPreprocessor | None = None,
) -> StatisticsByName:
    """Returns the statistics of the outputs `paths` of `preprocessor`, by path.

    Args:
        preprocessor: Transforms batches of examples.
        generator: The training data.
        paths: Output paths, such as 'labels/action'.
        max_batches: The maximum number of batches to read, or None for all.
        parent: The preprocessor that normally reads from `generator`. It determines whether the
            batches contain tasks or examples.

    Raises:
        MissingTensorError: No example contains one of `paths`.
        T2RError: A value is not finite.
    """
    specs = preprocessor.get_out_specs(ModeKeys.TRAIN)
    dimensions = {path: count_dimensions(specs[path]) for path in paths}
    statistics = {path: Statistics(count) for path, count in dimensions.items()}
    reader = parent.adapt_to_input_layout(preprocessor) if parent else preprocessor
    if reader is preprocessor and not max_batches:
        generator = _increase_batch_size(generator, preprocessor)
    batches = itertools.islice(generator.read_one_pass(reader, ModeKeys.TRAIN), max_batches)
    example_batches = itertools.chain.from_iterable(map(reader.iterate_example_batches, batches))
    for path, rows in _generate_row_chunks(example_batches, dimensions):
        if not np.isfinite(rows).all():
            location = generator.find_non_finite(ModeKeys.TRAIN, one_pass=True)
            raise T2RError(location or f"'{path}' has no statistics: some values are not finite.")
        statistics[path].add(rows)
    for path in paths:
        if not statistics[path].count:
            raise MissingTensorError(f"'{path}' has no statistics: no training example has it.")
    return {path: path_statistics.to_json() for path, path_statistics in statistics.items()}


def count_dimensions(spec: ExtendedTensorSpec) -> int:
    """Returns the number of separate statistics: the size of the last axis, unless it is padded."""
    return 1 if spec.shape.rank == int(spec.is_varlen) else spec.shape[-1]


def _increase_batch_size(
    generator: AbstractInputGenerator, preprocessor: AbstractPreprocessor
) -> AbstractInputGenerator:
    """Returns a copy with larger batches, which amortize the fixed overhead of a batch."""
    specs = preprocessor.get_in_specs(ModeKeys.TRAIN).values()
    sizes = [spec.example_shape.num_elements() for spec in specs]
    if None in sizes or not preprocessor.is_example_wise:
        return generator
    generator = copy.copy(generator)
    chunk_row_count = min(_CHUNK_VALUE_COUNT // sum(sizes), _MAX_BATCH_SIZE)
    generator.batch_size = max(generator.batch_size, chunk_row_count)
    return generator


def _generate_row_chunks(
    batches: Iterable[Batch], dimensions: Mapping[str, int]
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each path's unpadded rows, in chunks that amortize the cost of an update."""
    pending_rows: dict[str, list[np.ndarray]] = {path: [] for path in dimensions}
    value_count = 0

    def flush_rows() -> Iterator[tuple[str, np.ndarray]]:
        for path, arrays in pending_rows.items():
            if arrays:
                yield path, np.concatenate(arrays)
                arrays.clear()

    with create_progress_bar("Gathering statistics", "examples") as progress_bar:
        for batch in map(flatten_batch, batches):
            for path, arrays in pending_rows.items():
                values = batch[path].numpy()
                mask = data_mask(batch, path)
                unpadded_values = values if mask is None else values[mask]
                arrays.append(unpadded_values.reshape(-1, dimensions[path]))
                value_count += values.size
            progress_bar.update(len(values))
            if value_count >= _CHUNK_VALUE_COUNT:
                yield from flush_rows()
                value_count = 0
    yield from flush_rows()
