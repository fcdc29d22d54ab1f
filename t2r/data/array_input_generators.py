"""Input generators that read no files."""

import abc
import zlib
from collections.abc import Mapping
from typing import override

import gin
import numpy as np
import tensorflow as tf

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.array_conversion import convert_examples
from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.indexed_batches import create_indexed_batches
from t2r.data.splits.source import DatasetDescription
from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.specs import (
    TensorSpecStruct,
    collect_auxiliary_specs,
    make_constant_numpy,
    make_random_numpy,
)

_CHECKSUM_ROW_COUNT = 4
_SYNTHETIC_BATCH_COUNT = 100
_SYNTHETIC_POOL_BYTES = 64 * 2**20


@gin.configurable
class ArrayInputGenerator(AbstractInputGenerator):
    """Creates batches from arrays whose first axis indexes the examples.

    Args:
        features: Arrays or lists by spec key, flat or nested. They are converted to the specs'
            dtypes if that only rounds floats. Examples may differ in length if their spec allows.
        labels: The labels, in the same form as `features`.
        batch_size: The number of examples per batch.
    """

    allows_data_scan = False  # Every request already converts and validates all examples.

    def __init__(
        self,
        features: Mapping[str, object],
        labels: Mapping[str, object] | None = None,
        batch_size: int = 32,
    ) -> None:
        super().__init__(batch_size)
        self._features = TensorSpecStruct(features)
        self._labels = TensorSpecStruct(labels or {})

    @override
    def describe_training_data(self) -> DatasetDescription:
        """Identifies the data by a checksum of its first examples."""
        arrays = [*self._features.values(), *self._labels.values()]
        rows = [np.asarray(row).tolist() for array in arrays for row in array[:_CHECKSUM_ROW_COUNT]]
        return {"locations": [], "sample": [zlib.crc32(repr(rows).encode())], "size": 0}

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        first_array = next(iter(self._features.values()), np.zeros(0))
        example_count = first_array.shape[0] if tf.is_tensor(first_array) else len(first_array)
        if example_count == 0:
            raise T2RError("The features of ArrayInputGenerator contain no examples.")
        examples = convert_examples(
            (self._features, self._labels),
            (request.feature_spec, request.label_spec),
            example_count,
            f"The arrays do not match what {request.spec_owner} declares",
        )
        return _create_array_batches(examples, example_count, request)


class _SyntheticInputGenerator(AbstractInputGenerator):
    """Samples from a fixed pool of synthetic examples. One pass is 100 batches."""

    allows_data_scan = False

    def __init__(self, batch_size: int = 32, sequence_length: int = 3) -> None:
        super().__init__(batch_size)
        self._sequence_length = sequence_length

    @abc.abstractmethod
    def _create_arrays(
        self, specs: TensorSpecStruct, example_count: int, rng: np.random.Generator
    ) -> TensorSpecStruct:
        """Returns `example_count` examples that satisfy `specs`."""

    @override
    def _create_batches(self, request: BatchRequest) -> Batches:
        rng = np.random.default_rng([request.seed, request.mode == ModeKeys.TRAIN])

        def create_examples(example_count: int) -> tuple[object, object]:
            features, labels = (
                None
                if specs is None
                else self._create_arrays(specs | collect_auxiliary_specs(specs), example_count, rng)
                for specs in (request.feature_spec, request.label_spec)
            )
            return features, labels

        batch_bytes = self.batch_size * sum(
            array.nbytes for array in tf.nest.flatten(create_examples(1)) if array is not None
        )
        batch_count = min(_SYNTHETIC_POOL_BYTES // (batch_bytes + 1) + 1, _SYNTHETIC_BATCH_COUNT)
        example_count = self.batch_size * batch_count
        batches = _create_array_batches(create_examples(example_count), example_count, request)
        if request.is_endless:
            return batches
        return Batches(batches.dataset.repeat().take(_SYNTHETIC_BATCH_COUNT), batches.load)


@gin.configurable
class DefaultRandomInputGenerator(_SyntheticInputGenerator):
    """Creates random data that satisfies the specs, with `make_random_numpy`.

    Training samples from a fixed pool of examples. One pass is 100 batches.

    Args:
        batch_size: The number of examples per batch.
        sequence_length: The size of the axes that the specs leave unknown.
    """

    @override
    def _create_arrays(
        self, specs: TensorSpecStruct, example_count: int, rng: np.random.Generator
    ) -> TensorSpecStruct:
        return make_random_numpy(specs, example_count, self._sequence_length, seed=rng)


@gin.configurable
class DefaultConstantInputGenerator(_SyntheticInputGenerator):
    """Creates tensors that are filled with a constant. One pass is 100 batches.

    Args:
        constant_value: The value of every element.
        batch_size: The number of examples per batch.
        sequence_length: The size of the axes that the specs leave unknown.
    """

    def __init__(
        self, constant_value: float = 0, batch_size: int = 32, sequence_length: int = 3
    ) -> None:
        super().__init__(batch_size, sequence_length)
        self._constant_value = constant_value

    @override
    def _create_arrays(
        self, specs: TensorSpecStruct, example_count: int, rng: np.random.Generator
    ) -> TensorSpecStruct:
        return make_constant_numpy(
            specs, self._constant_value, example_count, self._sequence_length
        )


def _create_array_batches(
    arrays: tuple[object, object], example_count: int, request: BatchRequest
) -> Batches:
    tensors = tf.nest.map_structure(
        lambda array: None if array is None else tf.constant(array), arrays
    )
    return create_indexed_batches(tensors, [example_count], [1], request)
