"""Creates batches from tensors in memory, with one gather per tensor and batch."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf

from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.ordering import IndexRange, create_training_order
from t2r.data.portable_datasets import create_portable_indices
from t2r.graphs.callbacks import create_python_dataset

_INDEX_CHUNK_SIZE = 2**14


def create_indexed_batches(
    examples: tuple[object, object],
    example_counts: Sequence[int],
    weights: Sequence[float],
    request: BatchRequest,
) -> Batches:
    """Returns batches of `examples`, which is (features, labels). See `create_index_dataset`."""

    def gather_examples(indices: tf.Tensor) -> tuple[object, object]:
        return tf.nest.map_structure(
            lambda column: None if column is None else tf.gather(column, indices), examples
        )

    return Batches(create_index_dataset(example_counts, weights, request), gather_examples)


def create_index_dataset(
    example_counts: Sequence[int], weights: Sequence[float], request: BatchRequest
) -> tf.data.Dataset:
    """Returns batches of indices into the concatenation of several datasets.

    Args:
        example_counts: The number of examples of each dataset.
        weights: The relative frequency of each dataset in training.
        request: Determines the order, the batch size and the start position.
    """
    batch_size = request.batch_size
    if not request.is_endless:
        return tf.data.Dataset.range(sum(example_counts)).batch(batch_size)
    if request.portable_shard:
        return create_portable_indices(sum(example_counts), request)

    boundaries = itertools.accumulate(example_counts, initial=0)
    sources = [IndexRange(start, stop) for start, stop in itertools.pairwise(boundaries)]
    chunk_size = max(_INDEX_CHUNK_SIZE // batch_size, 1) * batch_size

    def generate_chunks() -> Iterator[np.ndarray]:
        indices = create_training_order(sources, weights, request.seed, request.start)
        while True:
            yield np.fromiter(indices, np.int64, chunk_size).reshape(-1, batch_size)

    signature = tf.TensorSpec([None, batch_size], tf.int64)
    return create_python_dataset(generate_chunks, signature).prefetch(1).unbatch()
