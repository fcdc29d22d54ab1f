"""Builds the tf.data pipelines that deliver training batches to an executor."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import tensorflow as tf

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.graphs.assertions import GRAPH_ERRORS
from t2r.graphs.error_tags import get_error_message
from t2r.models import BuiltModel
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.specs import flatten_spec_structure
from t2r.training.devices import Devices
from t2r.training.schedule import Schedule

_MAX_STACK_BYTES = 2**22


class InputPipeline:
    """The training batches from `step` onward.

    Args:
        generator: The training data.
        model: Provides the preprocessor, and the seed of the data order and the augmentation.
        devices: Determines this host's shard.
        step: The number of completed steps.
        schedule: Its log interval limits the number of batches that are stacked.
        data_service: The address of a tf.data service that reads and preprocesses the data.

    Attributes:
        streams: One stream for each length bucket, or else a single stream.
    """

    def __init__(
        self,
        generator: AbstractInputGenerator,
        model: BuiltModel,
        devices: Devices,
        step: int,
        schedule: Schedule,
        data_service: str | None = None,
    ) -> None:
        self._generator, self._preprocessor, self._seed = generator, model.preprocessor, model.seed
        self._shard = devices.host_index, devices.host_count
        self._data_service = data_service
        sources, self._mixture = generator.create_streams(self._preprocessor, self._seed, step)
        can_stack = sources[0].generator is generator and not data_service
        self._max_stack_size = schedule.log_interval if can_stack else 0
        self.streams = [self._create_stream(*source) for source in sources]

    def get_stream_segments(self, first_step: int, step_count: int) -> list[tuple[int, int]]:
        """Divides the steps into consecutive segments, each a (stream index, step count) pair."""
        if len(self.streams) == 1:
            return [(0, step_count)]
        indices = self._mixture.assign_sources(first_step, first_step + step_count).tolist()
        return [(index, len(list(steps))) for index, steps in itertools.groupby(indices)]

    def describe_non_finite_batch(self, step: int) -> str | None:
        """Names a tensor that is not finite in the batch of `step`, and its record if possible."""
        mode = ModeKeys.TRAIN
        dataset = self._generator.create_dataset(self._preprocessor, mode, self._seed, step - 1)
        features, labels = next(iter(dataset))
        batch = flatten_spec_structure({"features": features, "labels": labels})
        for path, values in batch.items():
            if values.dtype.is_floating and not tf.reduce_all(tf.math.is_finite(values)):
                location = self._generator.find_non_finite(mode) or ""
                return f"In that step's batch, {path} is not finite.\n{location}".rstrip()
        return None

    def is_input_error(self, error: Exception) -> bool:
        """Returns whether `error` came from the input iterator, and not from the model."""
        # A compiled call runs both, and TensorFlow names the failed op only in the message.
        return "IteratorGetNext" in get_error_message(error)

    @contextlib.contextmanager
    def explain_input_errors(self) -> Iterator[None]:
        """Replaces an error of the input iterator with an error that names the invalid record."""
        try:
            yield
        except GRAPH_ERRORS as error:
            if not self.is_input_error(error):
                raise
            with self._generator.explaining_errors(ModeKeys.TRAIN):
                raise

    def _create_stream(
        self, generator: AbstractInputGenerator, seed: int, step: int
    ) -> BatchStream:
        preprocessor, service = self._preprocessor, self._data_service
        stack_size = 0
        if batch_bytes := _count_example_bytes(preprocessor) * generator.batch_size:
            stack_size = min(self._max_stack_size, max(_MAX_STACK_BYTES // batch_bytes, 1))
        # The generator stacks the batches itself if it can preprocess them together.
        prestack_size = stack_size if stack_size > 1 and preprocessor.is_example_wise else 0
        dataset = generator.create_dataset(
            preprocessor, ModeKeys.TRAIN, seed, step, self._shard, prestack_size, bool(service)
        )
        if service:
            dataset = _read_from_service(dataset, preprocessor, service)
        batches = dataset.unbatch() if prestack_size else dataset
        if tf.nest.flatten(batches.element_spec)[0].shape[0] is None:
            batches = batches.rebatch(generator.batch_size // self._shard[1], drop_remainder=True)
        return BatchStream(
            generator.batch_size, stack_size, batches, dataset if prestack_size else None
        )


@dataclasses.dataclass(frozen=True)
class BatchStream:
    """This host's shard of the batches for one compiled step.

    Attributes:
        batch_size: The number of examples per batch, over all hosts.
        stack_size: The number of batches per stack, or 0 if they cannot be stacked.
        batch_dataset: Single batches.
        stack_dataset: The same batches in stacks, if the generator has stacked them.
    """

    batch_size: int
    stack_size: int
    batch_dataset: tf.data.Dataset
    stack_dataset: tf.data.Dataset | None

    @property
    def batch_spec(self) -> Batch:
        """The specs of this host's (features, labels)."""
        return self.batch_dataset.element_spec

    @property
    def has_static_shapes(self) -> bool:
        """Whether every dimension of `batch_spec` is known."""
        return all(spec.shape.is_fully_defined() for spec in tf.nest.flatten(self.batch_spec))

    def iterate_batches(self) -> tf.data.Iterator:
        """Returns a new iterator over single batches."""
        return iter(self.batch_dataset.prefetch(2))

    def iterate_stacks(self) -> tf.data.Iterator:
        """Returns a new iterator over stacks of `stack_size` batches."""
        if self.stack_dataset is not None:
            return iter(self.stack_dataset)
        return iter(self.batch_dataset.batch(self.stack_size, drop_remainder=True).prefetch(1))


def validate_batch_size(batch_size: int, num_replicas: int, accumulation_steps: int) -> None:
    """Raises a T2RError unless each replica's microbatches can have equal sizes."""
    if batch_size % (num_replicas * accumulation_steps):
        factors = {"replicas": num_replicas, "accumulation steps": accumulation_steps}
        divisor = " times ".join(f"{count} {name}" for name, count in factors.items() if count > 1)
        raise T2RError(
            f"batch_size={batch_size} is not divisible by {divisor}. Change batch_size, or the "
            "batch_multiple of BucketedInputGenerator."
        )


def _read_from_service(
    dataset: tf.data.Dataset, preprocessor: AbstractPreprocessor, address: str
) -> tf.data.Dataset:
    for step in preprocessor.get_steps():
        if step.runs_python:
            raise T2RError(f"{type(step).__name__} calls Python, so it cannot use a data service.")
    policy = tf.data.experimental.service.ShardingPolicy.DYNAMIC
    return dataset.apply(tf.data.experimental.service.distribute(policy, address))


def _count_example_bytes(preprocessor: AbstractPreprocessor) -> int:
    """Returns the size of a preprocessed example, or 0 if its shapes are dynamic."""
    specs = preprocessor.get_out_specs(ModeKeys.TRAIN).values()
    if not all(spec.example_shape.is_fully_defined() for spec in specs):
        return 0
    return sum(spec.example_shape.num_elements() * spec.dtype.size for spec in specs)
