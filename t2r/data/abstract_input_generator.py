"""The base class of all input generators."""

import abc
import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import tensorflow as tf

from t2r.data.batch_request import Batches, BatchRequest
from t2r.data.example_scan import DataReport, fingerprint_examples, validate_examples
from t2r.data.ordering import Mixture
from t2r.data.partitioning import HostShard
from t2r.errors import T2RError, require_positive
from t2r.graphs.assertions import GRAPH_ERRORS, translate_tagged_errors
from t2r.graphs.callbacks import reraise_callback_errors
from t2r.graphs.inspection import get_op_types, has_stateful_random_ops
from t2r.graphs.rows import slice_rows
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor, NoOpPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.encoded_images import EncodedImages
from t2r.specs import ExtendedTensorSpec, flatten_spec_structure

if TYPE_CHECKING:
    from t2r.data.splits.source import DatasetDescription, Source

_MAX_PARALLEL_BATCHES = 16
_disable_autograph = tf.autograph.experimental.do_not_convert


class TrainingStream(NamedTuple):
    """A generator whose batches share one compiled step, with its `create_dataset` arguments."""

    generator: AbstractInputGenerator
    seed: int
    start_step: int


class AbstractInputGenerator(abc.ABC):
    """Creates batches that match a preprocessor's in-specs, and runs the preprocessor on them.

    A subclass implements only `_create_batches`. The defaults of the other methods then provide
    host sharding, statistics, validation by `t2r check`, and detection of evaluation examples that
    are also training examples.

    Args:
        batch_size: The number of examples per batch, on all hosts together.

    Attributes:
        allow_training_data: Whether the trainer may evaluate on data that it trains on.
        allows_data_scan: Whether the default `validate_data` and `compute_fingerprints` read the
            examples. Set it to False for data that is generated on demand or can be read only once.
        has_buckets: Whether batches are padded to several static lengths. See `get_buckets`.
    """

    allow_training_data = False
    allows_data_scan = True
    has_buckets = False

    def __init__(self, batch_size: int = 32) -> None:
        require_positive(batch_size=batch_size)
        self.batch_size = batch_size

    # Reading

    @abc.abstractmethod
    def _create_batches(self, request: BatchRequest) -> Batches:
        """Returns the batches that `request` describes, before preprocessing."""

    def create_dataset(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        seed: int = 0,
        start_step: int = 0,
        shard: HostShard = (0, 1),
        stack: int = 0,
        portable: bool = False,
    ) -> tf.data.Dataset:
        """Returns preprocessed (features, labels): infinite in training, and otherwise one pass.

        Args:
            preprocessor: Its in-specs determine what is read.
            mode: A ModeKeys value. In the mode PREDICT, labels are None.
            seed: Determines the order and the augmentation.
            start_step: The index of the first training batch in that order.
            shard: (host_index, host_count). A training batch has `batch_size // host_count` rows.
                For streamed data they come from the host's own files or episodes. Otherwise they
                are its slice of the batch that a single host would get.
            stack: If positive, each element is `stack` training batches along a new first axis.
            portable: Whether a tf.data service must be able to run the training dataset. The order
                then differs, and a later `start_step` does not continue it.

        Raises:
            T2RError: `shard` is invalid, or the data does not match the in-specs.
        """
        host_index, host_count = shard
        if not 0 <= host_index < host_count:
            raise T2RError(f"shard={shard} must satisfy 0 <= host_index < host_count.")
        if self.batch_size % host_count:
            raise T2RError(
                f"batch_size={self.batch_size} is not divisible by the host count, {host_count}."
            )
        # A host's rows of several batches are not contiguous, so it preprocesses them separately.
        merges_batches = stack > 1 and preprocessor.is_example_wise and host_count == 1
        batch_size = self.batch_size * stack if merges_batches else self.batch_size
        request = BatchRequest.from_preprocessor(
            preprocessor, mode, batch_size=batch_size, seed=seed, start=self.batch_size * start_step
        )
        if portable:
            request = dataclasses.replace(
                request, batch_size=batch_size // host_count, portable_shard=shard
            )
        else:
            request = dataclasses.replace(request, shard=shard)
        dataset = self._create_preprocessed_dataset(preprocessor, request, start_step)

        def split_batches(*batch: object) -> object:
            return tf.nest.map_structure(
                lambda tensor: tf.reshape(tensor, [stack, -1, *tensor.shape[1:]]), batch
            )

        if merges_batches:
            return dataset.map(_disable_autograph(split_batches))
        return dataset.batch(stack, drop_remainder=True) if stack else dataset

    def read_one_pass(self, preprocessor: AbstractPreprocessor, mode: ModeKeys) -> Iterator[Batch]:
        """Yields preprocessed batches with each example of `mode` once, in order and uncached."""
        request = BatchRequest.from_preprocessor(
            preprocessor, mode, batch_size=self.batch_size, one_pass=True
        )
        dataset = self._create_preprocessed_dataset(preprocessor, request, start_step=0)
        with self.explaining_errors(mode, one_pass=True):
            yield from dataset

    def read_arrays(self, request: BatchRequest) -> Iterator[dict[str, np.ndarray]]:
        """Yields unpreprocessed batches, with the keys of `request.specs`. Images stay encoded."""
        batches = self._create_batches(request)

        def load_tensors(step: tf.Tensor, element: object) -> dict[str, tf.Tensor]:
            features, labels = batches.load(element)
            batch = flatten_spec_structure({"features": features, "labels": labels})
            return {
                path: value.contents
                if type(value) is EncodedImages
                else materialize_deferred(value)
                for path, value in batch.items()
            }

        with self.explaining_errors(request.mode, one_pass=True):
            yield from _map_in_order(batches.dataset.enumerate(), load_tensors).as_numpy_iterator()

    def _create_preprocessed_dataset(
        self, preprocessor: AbstractPreprocessor, request: BatchRequest, start_step: int
    ) -> tf.data.Dataset:
        batches = self._create_batches(request)
        host_index, host_count = request.portable_shard or request.shard
        row_count = request.divide_among_hosts().batch_size
        needs_slicing = request.shard[1] > 1 and any(
            spec.shape[0] != row_count for spec in tf.nest.flatten(batches.dataset.element_spec)
        )

        def preprocess_element(step: tf.Tensor, element: object) -> Batch:
            if needs_slicing:
                element = slice_rows(element, host_index * row_count, row_count)
            features, labels = batches.load(element)
            seed = tf.stack([tf.constant(request.seed, tf.int64), step * host_count + host_index])
            return preprocessor.preprocess(features, labels, request.mode, seed)

        return _map_in_order(batches.dataset.enumerate(start_step), preprocess_element)

    # Description

    @property
    def source_generator(self) -> AbstractInputGenerator:
        """The generator that reads the stored data: this generator, unless it wraps another."""
        return self

    def get_step_spec(self, name: str) -> ExtendedTensorSpec:
        """Returns the spec of one time step of the feature `name`, to infer a model's specs."""
        raise T2RError(
            f"{type(self).__name__} cannot infer the spec of '{name}'. Override get_step_spec, or "
            "pass a dict of specs."
        )

    def describe_dataset(self) -> dict[str, Any]:
        """Returns JSON values about the data, which checkpoints and exports store for policies."""
        return {}

    def get_sampling_settings(self) -> dict[str, object]:
        """Returns the JSON settings that determine the training order, compared on resume."""
        return {"batch_size": self.batch_size}

    def get_mixture_components(self, mode: ModeKeys) -> tuple[list[int], Sequence[float]] | None:
        """Returns the datasets' example counts and weights, if the last pass read several."""
        return None

    # Validation

    @contextlib.contextmanager
    def explaining_errors(self, mode: ModeKeys, one_pass: bool = False) -> Iterator[None]:
        """Converts a TensorFlow error of the input pipeline to an error that names its cause.

        Args:
            mode: The mode of the dataset that the block iterates over.
            one_pass: Whether that dataset was created for a request with `one_pass`.
        """
        with translate_tagged_errors():
            try:
                with reraise_callback_errors():
                    yield
            except GRAPH_ERRORS:
                self._raise_data_error(ModeKeys(mode), one_pass)
                raise

    def _raise_data_error(self, mode: ModeKeys, one_pass: bool) -> None:  # noqa: B027
        """Searches for the data that made the pipeline fail, and raises a T2RError if it exists."""

    def find_non_finite(self, mode: ModeKeys, one_pass: bool = False) -> str | None:
        """Returns the location of a NaN or infinity in the last dataset of `mode`, if known."""
        return None

    def validate_data(
        self,
        preprocessor: AbstractPreprocessor,
        mode: ModeKeys,
        max_records: int | None = None,
        require_finite: bool = False,
    ) -> DataReport | None:
        """Validates the data against the in-specs for `t2r check`, by default in one pass.

        Args:
            preprocessor: Declares the in-specs. It is not run.
            mode: Selects the data.
            max_records: The approximate number of examples to validate. None means all, of which
                the default implementation reads at most 100,000.
            require_finite: Whether an example that contains a NaN or an infinity is invalid.

        Returns:
            The counts and problems, or None if this generator does not validate its data.
        """
        if not self.allows_data_scan:
            return None
        batches = self._read_unprocessed(preprocessor, mode)
        return validate_examples(batches, type(self).__name__, max_records, require_finite)

    def _read_unprocessed(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> Iterator[Batch]:
        identity = NoOpPreprocessor(
            preprocessor.get_in_feature_specification, preprocessor.get_in_label_specification
        )
        return self.read_one_pass(identity, mode)

    # Separation of training and evaluation data

    def create_split_source(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> Source | None:
        """Returns the object that applies a holdout to `mode`, or None if that is unsupported."""
        return None

    def describe_training_data(self) -> DatasetDescription:
        """Identifies the training data in a checkpoint, if it has no split source."""
        return {"locations": [], "sample": [], "size": 0}

    def compute_fingerprints(self, preprocessor: AbstractPreprocessor, mode: ModeKeys) -> set[int]:
        """Returns checksums of the first examples, to compare data that has no split source."""
        if not self.allows_data_scan:
            return set()
        return fingerprint_examples(self._read_unprocessed(preprocessor, mode))

    # Parallel statistics

    def list_partitions(
        self, preprocessor: AbstractPreprocessor, min_bytes: int, min_steps: int
    ) -> Sequence[object]:
        """Returns picklable, disjoint partitions of the training data, for `t2r stats`.

        The default is none, and one process then reads all the data.

        Args:
            preprocessor: Declares the in-specs.
            min_bytes: The minimum size of a partition that consists of files.
            min_steps: The minimum time step count of a partition that consists of episodes.
        """
        return ()

    def restrict_to_partition(self, partition: object) -> AbstractInputGenerator:
        """Returns a generator whose training pass reads one element of `list_partitions`."""
        raise NotImplementedError(f"{type(self).__name__} must override restrict_to_partition.")

    # Buckets

    def get_buckets(
        self, preprocessor: AbstractPreprocessor, mode: ModeKeys
    ) -> Sequence[AbstractInputGenerator]:
        """Returns a generator per nonempty bucket, shortest first, or none unless `has_buckets`."""
        return ()

    def create_streams(
        self, preprocessor: AbstractPreprocessor, seed: int, start_step: int
    ) -> tuple[list[TrainingStream], Mixture]:
        """Returns a training stream per batch shape, and the mixture that picks one per step."""
        return [TrainingStream(self, seed, start_step)], Mixture([1], seed)

    # Loss feedback

    @property
    def uses_losses(self) -> bool:
        """Whether the trainer must call `record_losses`, and save and load the sampling state."""
        return False

    def record_losses(self, first_position: int, losses: np.ndarray) -> None:  # noqa: B027
        """Receives the losses of consecutive training examples, with rows in host order."""

    def save_sampling_state(self, path: Path) -> None:  # noqa: B027
        """Writes the state that `record_losses` has accumulated to the file `path`."""

    def load_sampling_state(self, path: Path) -> None:  # noqa: B027
        """Restores the state that `save_sampling_state` wrote to the file `path`."""


def _map_in_order(dataset: tf.data.Dataset, function: Callable[..., object]) -> tf.data.Dataset:
    """Maps `function` over `dataset` with bounded parallelism and reproducible results."""
    graph = tf.function(function, autograph=False).get_concrete_function(*dataset.element_spec)
    op_types = get_op_types(graph)
    # Stateful ops are reproducible only if the batches are processed sequentially.
    is_stateful = has_stateful_random_ops(op_types) or "AssignVariableOp" in op_types
    worker_count = 1 if is_stateful else min((os.cpu_count() or 1) + 1, _MAX_PARALLEL_BATCHES)
    options = tf.data.Options()
    options.autotune.enabled = False  # Autotuning grows its buffers until memory is exhausted.
    call_graph = _disable_autograph(lambda *element: graph(*element))
    return dataset.map(call_graph, num_parallel_calls=worker_count).with_options(options)
