"""The interface between an input generator and a model."""

import abc
import contextvars
import copy
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.statistics import Statistics
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_spec_structure, flatten_specs
from t2r.specs.ragged import convert_to_ragged
from t2r.specs.structure import map_with_keys
from t2r.specs.validation import conform_batch
from t2r.text import Tokenizer

# Returns the specs for a mode, in any structure that `flatten_spec_structure` accepts.
SpecificationFn = Callable[[ModeKeys], object]
Labels = TensorSpecStruct | None
Batch = tuple[TensorSpecStruct, Labels]
type Seed = tf.Tensor | Sequence[int]
# Returns the offset that an earlier step has subtracted from each dimension of a path, or None.
OffsetFn = Callable[[str], np.ndarray | None]

# The seed iterator of the running preprocessor, which nested `preprocess` calls share, and whether
# those calls may return Deferred tensors to it.
_caller_context = contextvars.ContextVar[tuple[Iterator[tf.Tensor], bool]]("caller_context")


class TokenizedFeature(NamedTuple):
    """A string feature that a predictor tokenizes before it calls the exported graph."""

    tokenizer: Tokenizer
    token_spec: ExtendedTensorSpec


@dataclass(eq=False, repr=False)
class AbstractPreprocessor(abc.ABC):
    """Transforms batches that match its in-specs into batches that match its out-specs.

    A subclass implements `get_in_feature_specification`, `get_in_label_specification` and
    `_preprocess_fn`. It may override each attribute and property with a class attribute, such as
    `statistics_paths = ("features/state",)`. To add constructor arguments, decorate it with
    `@dataclass(eq=False, kw_only=True)` and declare fields.

    A *path* is a key with the prefix `features/` or `labels/`. A *step* is a preprocessor that
    contains no other preprocessor.

    Args:
        model_feature_specification_fn: Takes a mode and returns the feature specs of the consumer,
            which is the model or the next step.
        model_label_specification_fn: Takes a mode and returns the label specs of the consumer.

    Attributes:
        children: The preprocessors that a chain or wrapper directly contains. A step has none.
        statistics_paths: The inputs that this step requires training data statistics for. The
            trainer computes the statistics, and stores them in each checkpoint under the name
            `<class name>/<path>`. Read them with `get_statistics`.
        has_optional_statistics: Whether this step can load a run without its statistics.
        statistics: The statistics of this step's input, by path. `fit_statistics` assigns them.
        omitted_paths: The `statistics_paths` that the loaded run has no statistics for.
            `fit_statistics` assigns them if `has_optional_statistics` is true.
        casts_to_bfloat16: Whether it casts the float32 outputs of its child to bfloat16.
        defers_label_cast: Whether that cast leaves the labels in float32 for the loss.
    """

    model_feature_specification_fn: SpecificationFn | None = None
    model_label_specification_fn: SpecificationFn | None = None

    children: Sequence[AbstractPreprocessor] = field(default=(), init=False)
    statistics_paths: Sequence[str] = field(default=(), init=False)
    statistics: Mapping[str, Statistics] = field(default=MappingProxyType({}), init=False)
    omitted_paths: Set[str] = field(default=frozenset(), init=False)
    has_optional_statistics = False
    casts_to_bfloat16 = False
    defers_label_cast = False

    # Whether `_preprocess_fn` accepts Deferred tensors, which it may compute or return unchanged.
    _accepts_deferred = False
    # Whether `_preprocess_fn` receives ragged and sparse tensors instead of padded tensors.
    # Ignored if `_accepts_deferred` is true.
    _accepts_ragged = True

    # Specs

    @abc.abstractmethod
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the specs of the features that the input generator must provide."""

    @abc.abstractmethod
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the specs of the labels that the input generator must provide."""

    def get_out_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the specs of the output features: by default, a flat copy of the model's."""
        return _call_specification_fn(self.model_feature_specification_fn, mode)

    def get_out_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the specs of the output labels: by default, a flat copy of the model's."""
        return _call_specification_fn(self.model_label_specification_fn, mode)

    def get_in_specs(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns all in-specs by path. Labels are excluded in the mode PREDICT."""
        return join_specs(self.get_in_feature_specification, self.get_in_label_specification, mode)

    def get_out_specs(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns all out-specs by path. Labels are excluded in the mode PREDICT."""
        return join_specs(
            self.get_out_feature_specification, self.get_out_label_specification, mode
        )

    @property
    def in_specs_owner(self) -> str:
        """The name of the class that declares the in-specs, for error messages."""
        return type(self).__name__

    # Transformation

    @abc.abstractmethod
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        """Returns the transformed features and labels. The arguments are mutable copies."""

    def preprocess(
        self, features: object, labels: object, mode: ModeKeys, seed: Seed | None = None
    ) -> Batch:
        """Validates a batch against the in-specs, transforms it, and validates the result.

        Args:
            features: A flat or nested structure of tensors or arrays with a batch axis.
            labels: A structure like `features`, or None.
            mode: A ModeKeys value.
            seed: Two integers that determine the results of `next_seed`. The default is random.

        Returns:
            Flat features and labels. Ragged and sparse tensors are padded, with length tensors.

        Raises:
            T2RError: The input does not match the in-specs, or the output the out-specs.
        """
        mode = ModeKeys(mode)
        in_features, in_labels = conform_batch(
            self.get_in_feature_specification(mode),
            None if labels is None else self.get_in_label_specification(mode),
            features,
            labels,
            f"The input of {type(self).__name__} does not match its in-specs",
        )
        if not self._accepts_deferred:
            in_features, in_labels = materialize_deferred((in_features, in_labels))

        seeds, caller_accepts_deferred = _caller_context.get((None, False))
        if seeds is None or seed is not None:
            seeds = _generate_seeds(seed)
        with _caller_context.set((seeds, self._accepts_deferred)):
            out_features, out_labels = self._call_preprocess_fn(in_features, in_labels, mode)

        if not caller_accepts_deferred:
            out_features, out_labels = materialize_deferred((out_features, out_labels))
        if out_labels is None and in_labels is not None:
            out_labels = TensorSpecStruct()  # Validation then reports the dropped labels.
        return conform_batch(
            self.get_out_feature_specification(mode),
            None if out_labels is None else self.get_out_label_specification(mode),
            out_features,
            out_labels,
            f"The output of {type(self).__name__} does not match its out-specs",
        )

    def _call_preprocess_fn(
        self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys
    ) -> Batch:
        """Calls `_preprocess_fn` with ragged and sparse tensors where the in-specs declare them."""
        if self._accepts_deferred or not self._accepts_ragged:
            return self._preprocess_fn(features, labels, mode)
        padded_inputs = flatten_spec_structure({"features": features, "labels": labels})
        features = convert_to_ragged(self.get_in_feature_specification(mode), features)
        labels = labels and convert_to_ragged(self.get_in_label_specification(mode), labels)
        ragged_inputs = flatten_spec_structure({"features": features, "labels": labels})
        features, labels = self._preprocess_fn(features, labels, mode)
        if all(ragged_inputs[path] is tensor for path, tensor in padded_inputs.items()):
            return features, labels
        out_specs = self.get_out_specs(mode)

        def restore_padding(path: str, tensor: tf.Tensor) -> tf.Tensor:
            # An unchanged tensor keeps its static shape, and adds no ragged op to an export.
            if tensor is ragged_inputs.get(path) and path in out_specs:
                padded_tensor = padded_inputs[path]
                if out_specs[path].example_shape.is_compatible_with(padded_tensor.shape[1:]):
                    return padded_tensor
            return tensor

        outputs = map_with_keys(restore_padding, {"features": features, "labels": labels})
        return outputs["features"], outputs["labels"]

    def next_seed(self) -> tf.Tensor:
        """Returns a new seed for a `tf.random.stateless_*` op. Call it in `_preprocess_fn`."""
        seeds, _ = _caller_context.get()
        return next(seeds)

    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
        """Converts each model output that has a label's key back to the units of the data."""
        return TensorSpecStruct(outputs)

    @property
    def is_example_wise(self) -> bool:
        """Whether each output example depends only on its input example, and on no seed.

        Several batches are then preprocessed in one call, which speeds up small models.
        """
        return False

    # Structure

    def get_steps(self) -> list[AbstractPreprocessor]:
        """Returns the steps in execution order, with all chains and wrappers flattened."""
        return [step for child in self.children for step in child.get_steps()] or [self]

    def get_accessed_paths(self) -> set[str] | None:
        """Returns the paths that this step reads, modifies or creates, or None if unknown.

        The statistics pass skips a step whose paths do not affect the requested tensors.
        """
        return None

    def restrict_to_paths(self, paths: Collection[str]) -> Self:
        """Returns a copy that outputs only `paths`, which must include the accessed paths."""

        def filter_specs(group: str, specification_fn: SpecificationFn | None) -> SpecificationFn:
            return lambda mode: {
                key: spec
                for key, spec in _call_specification_fn(specification_fn, mode).items()
                if f"{group}/{key}" in paths
            }

        step = copy.copy(self)
        step.model_feature_specification_fn = filter_specs(
            "features", self.model_feature_specification_fn
        )
        step.model_label_specification_fn = filter_specs(
            "labels", self.model_label_specification_fn
        )
        return step

    def adapt_to_input_layout(self, preprocessor: AbstractPreprocessor) -> AbstractPreprocessor:
        """Returns `preprocessor`, wrapped if this one reads batches of tasks, not of examples."""
        return preprocessor

    def iterate_example_batches(self, batch: Batch) -> Iterator[Batch]:
        """Yields an output batch of the mode TRAIN as batches of examples, without a task axis."""
        yield batch

    # Statistics

    @property
    def rescaled_paths(self) -> Sequence[str]:
        """The paths whose values depend on statistics: by default, all `statistics_paths`."""
        return self.statistics_paths

    def get_statistics(self, path: str) -> Statistics:
        """Returns the training data statistics of the input at `path`.

        Raises:
            T2RError: `path` is not in `statistics_paths`, or the statistics are not fitted.
        """
        if path not in self.statistics:
            raise T2RError(
                f"{type(self).__name__} has no statistics for '{path}'. The trainer computes them "
                f"for its statistics_paths, {list(self.statistics_paths)}. Outside training, call "
                "t2r.data.fit_statistics(preprocessor, input_generator)."
            )
        return self.statistics[path]

    def propagate_offsets(self, get_offset: OffsetFn | None = None) -> OffsetFn | None:
        """Receives the offsets that earlier steps subtract, and returns those for later steps."""
        return get_offset

    # Export

    @property
    def runs_python(self) -> bool:
        """Whether it calls Python at run time, which a tf.data service worker cannot do."""
        return False

    @property
    def is_exportable(self) -> bool:
        """Whether a SavedModel can contain it: by default, unless it `runs_python`."""
        return not self.runs_python

    @property
    def tokenized_features(self) -> Mapping[str, TokenizedFeature]:
        """This step's string features that an export receives as token ids, by key."""
        return {}

    @property
    def policy_settings(self) -> Mapping[str, object]:
        """JSON values for the policy section of an export's manifest, such as `action_range`."""
        return {}

    # Precision

    def get_deferred_cast_keys(self, mode: ModeKeys) -> list[str]:
        """Returns the keys of the float32 labels that the network must receive in bfloat16."""
        return []

    def unwrap_bfloat16_cast(self) -> AbstractPreprocessor:
        """Returns the preprocessor whose outputs are cast to bfloat16, or self without a cast."""
        return self

    def get_serving_preprocessor(self) -> AbstractPreprocessor:
        """Returns the variant for an export, which has the same outputs but no bfloat16 cast."""
        return self


def join_specs(
    feature_specification_fn: SpecificationFn,
    label_specification_fn: SpecificationFn,
    mode: ModeKeys,
) -> TensorSpecStruct:
    """Returns the feature and label specs by path. Labels are excluded in the mode PREDICT."""
    label_specs = None if mode == ModeKeys.PREDICT else label_specification_fn(mode)
    return flatten_specs({"features": feature_specification_fn(mode), "labels": label_specs})


def _call_specification_fn(function: SpecificationFn | None, mode: ModeKeys) -> TensorSpecStruct:
    return flatten_specs(function(mode) if function else None)


def _generate_seeds(seed: Seed | None) -> Iterator[tf.Tensor]:
    if seed is None:
        seed = tf.random.uniform([2], maxval=tf.int32.max, dtype=tf.int64)
    for index in itertools.count():
        yield tf.random.fold_in(tf.cast(seed, tf.int64), tf.constant(index, tf.int64))
