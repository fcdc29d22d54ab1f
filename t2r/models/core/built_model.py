"""A model with built variables, which training, evaluation and prediction all run."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from absl import logging

from t2r.data import fit_statistics
from t2r.errors import MissingKeyError, T2RError
from t2r.models.abstract_model import AbstractT2RModel, Metrics, Tensors
from t2r.models.core import broadcasting, building, random_state, results, tracking
from t2r.models.core.call_scope import CallScope
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.identity import require_compatible_settings
from t2r.models.core.precision import (
    create_model_preprocessor,
    describe_removed_tensor,
    get_float32_layer_keys,
    get_removed_paths,
    keep_float32,
    set_precision,
    use_precision,
)
from t2r.models.core.tracking import find_instances, get_tf_variable
from t2r.modes import ModeKeys
from t2r.patching import patch_attribute
from t2r.preprocessors import AbstractPreprocessor
from t2r.specs import TensorSpecStruct, make_random_numpy
from t2r.specs.transforms import add_auxiliary_specs

REGULARIZATION = "regularization"

_BUILD_BATCH_SIZE = 2
_BUILD_SEQUENCE_LENGTH = 32  # Long enough for the unpadded convolutions of common networks.
_RESERVED_NAMES = ("step", "mode", "set", "loss", "examples", "steps_per_sec", "input_wait")

type _Batch = tuple[Tensors, Tensors | None]


@dataclasses.dataclass(frozen=True)
class Scores:
    """The losses and metrics of one batch.

    Attributes:
        means: The batch mean of each loss and metric, by name. 'loss' includes regularization.
        metrics: The Keras metrics that the batch has updated, by name.
        losses: The unreduced losses, under the same names as in `means`.
    """

    means: dict[str, tf.Tensor]
    metrics: dict[str, keras.Metric]
    losses: dict[str, tf.Tensor]


class BuiltModel:
    """Builds a model's variables by running it on synthetic data, and then runs it on batches.

    Building does not change the state of the caller's global random generators.

    Args:
        model: The model to build.
        precision: The compute dtype, 'float32' or 'bfloat16'. Variables and losses stay float32.
        seed: Determines the initial weights and the model's random numbers.

    Attributes:
        preprocessor: The model's preprocessor, followed by a cast if `precision` is 'bfloat16'.
        dataset_description: The `describe_dataset` of the training data, which exports store.
        layers: All Keras layers of the model, including nested layers.
        variables: All variables except `metric_variables`, by a key that is stable across runs.
        trainable_variables: The subset of `variables` that the optimizer updates.
        averages: The moving averages of `trainable_variables`, if `weight_average_decay` is set.
        metrics: The model's Keras metrics.
        metric_variables: The accumulators of `metrics`.

    Raises:
        T2RError: `precision` is invalid, or the model uses untracked variables, returns invalid
            outputs or losses, or mixes examples by implicit broadcasting.
    """

    def __init__(self, model: AbstractT2RModel, precision: str = "float32", seed: int = 0) -> None:
        if not isinstance(model, AbstractT2RModel):
            raise T2RError(
                f"Expected an instance of AbstractT2RModel, got {model!r}. In gin, write "
                "@MyModel() with parentheses."
            )
        self.model = model
        self.precision = precision
        self.seed = seed
        self.preprocessor = create_model_preprocessor(model, precision)
        self.dataset_description: dict[str, Any] = {}
        self._seed_scope = random_state.KerasSeedScope()

        seed_states = {
            f"seeds/{index}": state for index, state in enumerate(self._create_variables())
        }
        self.layers = list(find_instances(model, keras.Layer).values())
        self._call_scope = CallScope(self.layers)
        self.metrics = list(find_instances(model, keras.Metric).values())
        self.metric_variables = [
            variable.value for metric in self.metrics for variable in metric.variables
        ]
        self.variables = dict(sorted((tracking.find_state_variables(model) | seed_states).items()))
        self.trainable_variables = {
            key: variable for key, variable in self.variables.items() if variable.trainable
        }
        self.averages = tracking.copy_variables(
            self.trainable_variables if model.weight_average_decay else {}
        )

    @property
    def float32_layers(self) -> list[str]:
        """The keys of the layers that `keep_float32` was applied to, which a checkpoint stores."""
        return get_float32_layer_keys(self.model)

    @property
    def has_task_loop(self) -> bool:
        """Whether the model, or a model that it contains, maps over a batch of tasks."""
        # `find_instances` would omit a wrapper, which has the same key as its wrapped model.
        return any(
            isinstance(tracked.value, AbstractT2RModel)
            and tracked.value.get_task_layout(ModeKeys.TRAIN)
            for tracked in tracking.find_tracked_objects(self.model)
        )

    def compute_outputs(self, batch: _Batch, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the network's outputs for preprocessed `(features, labels)`, in float32."""
        return self._run_in_scope(lambda: results.compute_outputs(self.model, *batch, mode), mode)

    def predict(self, features: Tensors) -> TensorSpecStruct:
        """Returns the network's outputs for preprocessed `features`, in float32."""
        return self.compute_outputs((features, None), ModeKeys.PREDICT)

    def compute_scores(self, batch: _Batch, mode: ModeKeys) -> Scores:
        """Returns the losses and metrics for preprocessed `(features, labels)`.

        Raises:
            T2RError: A loss or metric has an invalid shape, or a metric has a reserved name.
        """
        losses, metrics = self._run_in_scope(lambda: self._call_model_methods(batch, mode), mode)
        for name in metrics:
            if name in _RESERVED_NAMES or name in losses:
                raise T2RError(f"A metric cannot be named '{name}', because that name is reserved.")
        keras_metrics, tensor_metrics = results.split_metrics(metrics)
        means = results.compute_batch_means({**losses, **tensor_metrics}, batch[0])
        means[results.LOSS] = tf.add_n([means[name] for name in losses])
        if penalties := self._call_scope.losses:
            means[REGULARIZATION] = results.sum_penalties(penalties)
            means[results.LOSS] += means[REGULARIZATION]
        losses = {name: tf.convert_to_tensor(loss) for name, loss in losses.items()}
        return Scores(means, keras_metrics, losses)

    def create_synthetic_batch(
        self,
        mode: ModeKeys,
        batch_size: int,
        seed: int = 0,
        preprocessor: AbstractPreprocessor | None = None,
    ) -> tuple[TensorSpecStruct, TensorSpecStruct]:
        """Returns random `(features, labels)` that match the out-specs of a preprocessor.

        Args:
            mode: Selects the specs.
            batch_size: The number of examples.
            seed: Determines the values.
            preprocessor: The default is `self.preprocessor`.
        """
        preprocessor = preprocessor or self.preprocessor

        def create_tensors(specs: TensorSpecStruct) -> TensorSpecStruct:
            specs = add_auxiliary_specs(specs)
            arrays = make_random_numpy(specs, batch_size, _BUILD_SEQUENCE_LENGTH, seed)
            return tf.nest.map_structure(tf.constant, arrays)

        return (
            create_tensors(preprocessor.get_out_feature_specification(mode)),
            create_tensors(preprocessor.get_out_label_specification(mode)),
        )

    def compute_synthetic_outputs(self, mode: ModeKeys) -> TensorSpecStruct:
        """Returns the network's outputs for a synthetic batch of two examples."""
        return self.compute_outputs(self.create_synthetic_batch(mode, _BUILD_BATCH_SIZE), mode)

    def count_weights(self) -> int:
        """Returns the total number of elements of the trainable variables."""
        return sum(math.prod(variable.shape) for variable in self.trainable_variables.values())

    def get_state(self) -> dict[str, tf.Variable]:
        """Returns the variables and their averages, by checkpoint key."""
        variables = {
            f"model/{key}": get_tf_variable(variable) for key, variable in self.variables.items()
        }
        return variables | {f"average/{key}": average for key, average in self.averages.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        """Loads the variables, the statistics, the dataset description and the layer precisions.

        Raises:
            T2RError: The settings or the variables of `checkpoint` do not match the model.
        """
        require_compatible_settings(self.model, checkpoint)
        fit_statistics(self.preprocessor, None, checkpoint.metadata["statistics"])
        checkpoint.restore(self.get_state(), ("model", "average") if self.averages else ("model",))
        self.dataset_description |= checkpoint.metadata.get("dataset", {})
        self.restore_precision(checkpoint)
        self.finalize_layer_state()

    def restore_precision(self, checkpoint: Checkpoint) -> None:
        """Applies `keep_float32` to the layers that the metadata of `checkpoint` lists."""
        for key, layer in find_instances(self.model, keras.Layer).items():
            if key in checkpoint.metadata.get("float32_layers", ()):
                keep_float32(layer)

    def finalize_layer_state(self) -> None:
        """Updates layers that cache the values of their variables, such as Normalization."""
        for layer in self.layers:
            if layer.built and hasattr(layer, "finalize_state"):
                layer.finalize_state()

    @contextlib.contextmanager
    def averaged(self) -> Iterator[None]:
        """Replaces the weights with their moving averages, if any, inside the context."""
        with contextlib.ExitStack() as stack:
            for key in self.averages:
                variable = get_tf_variable(self.trainable_variables[key])
                stack.callback(variable.assign, tf.identity(variable))
            self.assign_averages()
            yield

    def assign_averages(self) -> None:
        """Overwrites the weights with their moving averages, if any."""
        for key, average in self.averages.items():
            get_tf_variable(self.trainable_variables[key]).assign(average)

    @contextlib.contextmanager
    def use_float32(self) -> Iterator[None]:
        """Sets the precision to float32 for the functions that are traced inside the context."""
        set_precision(self.model, "float32")
        try:
            with patch_attribute(self, "precision", "float32"):
                yield
        finally:
            set_precision(self.model, self.precision)

    def _create_variables(self) -> list[tf.Variable]:
        """Builds the layers, and returns the seed states that the model does not track."""
        with random_state.use_seed(self.seed):
            self.model.prepare_variables(self.seed)
        if keys := set_precision(self.model, self.precision):
            logging.info(f"{len(keys)} layers, such as {keys[0]}, keep their explicit dtype.")
        try:
            with random_state.use_seed(self.seed):
                random_state.reseed_layers(self.model)
                self._call_scope = CallScope(find_instances(self.model, keras.Layer).values())
                return building.create_variables(self.model, self._validate_losses)
        except MissingKeyError as error:
            source = self.model.preprocessor
            for path in get_removed_paths(source, self.preprocessor, ModeKeys.TRAIN):
                if path.partition("/")[2] == error.key:
                    raise T2RError(describe_removed_tensor(path)) from error
            raise

    def _validate_losses(self) -> None:
        losses = broadcasting.validate_example_independence(
            self.create_synthetic_batch, lambda batch, mode: self.compute_scores(batch, mode).losses
        )
        if self.model.combine_gradients_fn and len(losses) < 2:
            raise T2RError(
                f"combine_gradients_fn requires several losses, but {type(self.model).__name__} "
                "has one. Return a dict of losses from model_train_fn."
            )

    def _run_in_scope[T](self, function: Callable[[], T], mode: ModeKeys) -> T:
        """Calls `function` with this model's precision and seeds, and the `training` of `mode`."""
        random_state.seed_current_graph(self.seed)
        # A MAMLModel also has condition labels in prediction. They have the specs of evaluation.
        label_mode = ModeKeys.EVAL if mode == ModeKeys.PREDICT else mode
        label_keys = self.preprocessor.get_deferred_cast_keys(label_mode)
        with (
            use_precision(self.precision),
            results.bfloat16_label_keys.set(label_keys if self.precision == "bfloat16" else ()),
            self._seed_scope.activate(),
        ):
            return self._call_scope.run_function(function, training=mode == ModeKeys.TRAIN)

    def _call_model_methods(self, batch: _Batch, mode: ModeKeys) -> tuple[Tensors, Metrics]:
        """Returns the unreduced losses and metrics."""
        outputs = results.compute_outputs(self.model, *batch, mode)
        losses, metrics = results.compute_losses(self.model, *batch, outputs, mode)
        if mode == ModeKeys.EVAL:
            features, labels = map(results.upcast_tensors, batch)
            metrics |= self.model.model_eval_fn(features, labels, outputs, mode) or {}
        return losses, metrics
