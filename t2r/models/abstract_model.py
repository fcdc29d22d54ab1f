"""The interface that every model implements."""

import abc
import functools
import os
from collections.abc import Callable, Mapping, Sequence

import gin
import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.models import optimizers
from t2r.models.gradients import GradientCombiner
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor, ChainedPreprocessor, NoOpPreprocessor
from t2r.preprocessors.chained_preprocessor import PreprocessorFactory, validate_compatibility
from t2r.specs import TensorSpecStruct
from t2r.specs.tasks import TaskLayout

type Tensors = Mapping[str, tf.Tensor]
type Loss = tf.Tensor | Tensors
type Metrics = Mapping[str, tf.Tensor | keras.Metric]
type SpecStructure = Mapping[str, object] | tuple[object, ...]  # Its leaves are tensor specs.
type PreprocessorFactories = PreprocessorFactory | Sequence[PreprocessorFactory]


@gin.configurable
class AbstractT2RModel(abc.ABC):
    """Declares tensor specs, stores Keras layers as attributes, and computes outputs and a loss.

    The framework builds the variables, and manages the optimizer, regularization, weight averaging,
    precision and replicas. The methods are traced, so they must not store tensors on `self`.

    Args:
        preprocessor_cls: A callable that creates the preprocessor from the two
            `get_*_specification` methods, or a list of such callables, which creates a chain. The
            default is `default_preprocessor_cls`.
        create_optimizer_fn: Returns a Keras optimizer. The optimizer's arguments set the learning
            rate, gradient clipping and weight decay.
        weight_average_decay: If set, evaluation and exports use an exponential moving average of
            the weights with this decay per step, in (0, 1).
        warm_start_from: A run directory or a checkpoint whose matching variables initialize a new
            run.
        combine_gradients_fn: Combines the gradients of several named losses, as `pcgrad` does. By
            default they are summed.
        allowed_changes: Wildcard patterns for the paths of settings that may differ from those of
            a checkpoint, because the meaning of the weights does not depend on them.

    Attributes:
        default_preprocessor_cls: The default of `preprocessor_cls`.
        samples: Whether predictions are random. If true, an export passes the feature
            `sampling_seed` to the model.
        policy: JSON values that an export stores for policies, such as `action_key`,
            `execute_steps` and `action_range`.
        wrapped_attribute: The name of an attribute that stores a wrapped model. The keys of that
            model's variables have no prefix, so both models can load each other's checkpoints.

    Raises:
        T2RError: An argument is an instance where a callable is expected, or is out of range.
    """

    default_preprocessor_cls: PreprocessorFactories = NoOpPreprocessor
    samples = False
    policy: Mapping[str, object] = {}
    wrapped_attribute: str | None = None

    def __init__(
        self,
        preprocessor_cls: PreprocessorFactories | None = None,
        create_optimizer_fn: Callable[[], keras.Optimizer] = optimizers.Adam,
        weight_average_decay: float | None = None,
        warm_start_from: str | os.PathLike[str] | None = None,
        combine_gradients_fn: GradientCombiner | None = None,
        allowed_changes: Sequence[str] = (),
    ) -> None:
        if not callable(create_optimizer_fn):
            raise T2RError(
                f"create_optimizer_fn must be a function that returns an optimizer, got "
                f"{create_optimizer_fn!r}. In gin, write @Adam without parentheses."
            )
        steps = tf.nest.flatten(preprocessor_cls)
        if any(isinstance(step, AbstractPreprocessor) for step in steps):
            raise T2RError(
                "preprocessor_cls must contain classes, got an instance. In gin, write @Normalize "
                "without parentheses."
            )
        if weight_average_decay is not None and not 0 < weight_average_decay < 1:
            raise T2RError(f"weight_average_decay must be in (0, 1), got {weight_average_decay}.")
        if combine_gradients_fn is not None and not callable(combine_gradients_fn):
            raise T2RError(
                f"combine_gradients_fn must be a function, got {combine_gradients_fn!r}. In gin, "
                "write @pcgrad."
            )
        self._preprocessor_cls = preprocessor_cls
        self.create_optimizer_fn = create_optimizer_fn
        self.weight_average_decay = weight_average_decay
        self.warm_start_from = warm_start_from
        self.combine_gradients_fn = combine_gradients_fn
        self.allowed_changes = (
            [allowed_changes] if isinstance(allowed_changes, str) else allowed_changes
        )

    @abc.abstractmethod
    def get_feature_specification(self, mode: ModeKeys) -> SpecStructure:
        """Returns the specs of the features of one example, as a flat or nested structure."""

    @abc.abstractmethod
    def get_label_specification(self, mode: ModeKeys) -> SpecStructure | None:
        """Returns the specs of the labels of one example, or None if there are no labels."""

    @abc.abstractmethod
    def inference_network_fn(
        self, features: TensorSpecStruct, labels: TensorSpecStruct | None, mode: ModeKeys
    ) -> Tensors:
        """Runs the network on a batch.

        Args:
            features: The preprocessed features.
            labels: The preprocessed labels, or None in the mode PREDICT.
            mode: A ModeKeys value.

        Returns:
            A dict of output tensors.
        """

    @abc.abstractmethod
    def model_train_fn(
        self,
        features: TensorSpecStruct,
        labels: TensorSpecStruct,
        inference_outputs: TensorSpecStruct,
        mode: ModeKeys,
    ) -> Loss | tuple[Loss, Metrics]:
        """Computes the loss of a batch, in training and in evaluation.

        Args:
            features: The preprocessed features. No argument contains bfloat16 tensors.
            labels: The preprocessed labels.
            inference_outputs: The result of `inference_network_fn`.
            mode: TRAIN or EVAL.

        Returns:
            A loss or a dict of named losses, optionally in a tuple with a dict of metrics. Each
            loss or metric has one value per example, or is a scalar mean over the batch.
        """

    def model_eval_fn(
        self,
        features: TensorSpecStruct,
        labels: TensorSpecStruct,
        inference_outputs: TensorSpecStruct,
        mode: ModeKeys,
    ) -> Metrics:
        """Computes additional evaluation metrics from the same arguments as `model_train_fn`.

        Returns:
            By name, tensors with one value per example, or Keras metrics that this call updated.
        """
        return {}

    def get_task_layout(self, mode: ModeKeys) -> TaskLayout | None:
        """Returns the layout of the preprocessor's inputs for a meta-learning model, or None."""
        return None

    def prepare_variables(self, seed: int) -> None:  # noqa: B027
        """Creates variables that must exist before the first call. `seed` is the run's seed."""

    def apply_post_step_updates(self) -> None:  # noqa: B027
        """Runs inside the compiled training step, after the optimizer has updated the weights."""

    @functools.cached_property
    def preprocessor(self) -> AbstractPreprocessor:
        """The preprocessor, whose out-specs are validated against the model's specs."""
        factory = self._preprocessor_cls or type(self).default_preprocessor_cls
        specification_fns = self.get_feature_specification, self.get_label_specification
        if isinstance(factory, Sequence):
            factory = functools.partial(ChainedPreprocessor.from_factories, factory)
        preprocessor = factory(*specification_fns)
        validate_compatibility(preprocessor, *specification_fns, self)
        return preprocessor
