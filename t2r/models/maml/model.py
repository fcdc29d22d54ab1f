"""Model-agnostic meta-learning (Finn et al. 2017), as a model that wraps another model."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast, override

import gin
import keras
import tensorflow as tf
from absl import logging

from t2r.errors import T2RError, format_suggestion, require_positive
from t2r.graphs.inspection import get_op_types
from t2r.models.abstract_model import AbstractT2RModel, Loss, Metrics, Tensors
from t2r.models.core.built_model import BuiltModel
from t2r.models.core.results import LOSS, compute_batch_means, get_batch_size, split_metrics
from t2r.models.maml.inner_loop import InnerLoop, Task, TaskResult
from t2r.models.maml.task_description import describe_task
from t2r.models.maml.task_map import map_tasks, trace_task
from t2r.models.maml.task_variables import TaskVariables, Values, create_shared_state_error
from t2r.modes import SAMPLING_SEED, UNADAPTED, ModeKeys
from t2r.preprocessors.meta_preprocessor import MetaPreprocessor
from t2r.preprocessors.task_axes import get_examples_per_task, merge_task_axis
from t2r.specs import TensorSpecStruct
from t2r.specs.tasks import TaskLayout

_INHERITED_ARGUMENTS = (
    *("create_optimizer_fn", "weight_average_decay"),
    *("warm_start_from", "combine_gradients_fn"),
)
_LOSSES_KEY = "task_losses"
_METRICS_KEY = "task_metrics"


@gin.configurable
class MAMLModel(AbstractT2RModel):
    """Learns initial weights that adapt to a new task in a few gradient steps on a few examples.

    Each element of a batch is a task; see `t2r.specs.tasks`. The outputs are those of the adapted
    base model. Outside training, the outputs before adaptation are added under `unadapted/`.

    Args:
        base_model: A model of single examples that has labels.
        num_condition_samples: The number of examples per task that the model adapts to.
        num_inference_samples: The number of examples per task that the outer loss is computed on.
        num_inner_steps: The number of gradient steps per task.
        num_eval_inner_steps: Overrides `num_inner_steps` in evaluation and prediction.
        inner_learning_rate: The learning rate of the inner gradient steps.
        learn_inner_rates: Whether to learn a factor of `inner_learning_rate` for each variable.
        first_order: Whether training treats the inner gradients as constants.
        adapted_layers: The keys of the layers or variables to adapt. The default is all.
        predict_from_any_number: Whether prediction accepts any number of condition examples, which
            LiteRT does not support.
        **kwargs: The arguments of AbstractT2RModel, except for `preprocessor_cls`. The optimizer,
            weight averaging, warm start and gradient combination default to those of `base_model`.
    """

    wrapped_attribute = "base_model"

    def __init__(
        self,
        base_model: AbstractT2RModel = gin.REQUIRED,
        num_condition_samples: int = 5,
        num_inference_samples: int = 5,
        num_inner_steps: int = 1,
        num_eval_inner_steps: int | None = None,
        inner_learning_rate: float = 0.01,
        learn_inner_rates: bool = False,
        first_order: bool = False,
        adapted_layers: str | Sequence[str] | None = None,
        predict_from_any_number: bool = False,
        **kwargs: Any,
    ) -> None:
        if not isinstance(base_model, AbstractT2RModel) or base_model.get_task_layout(
            ModeKeys.TRAIN
        ):
            raise T2RError(
                f"base_model must be a model of single examples, got {base_model!r}. In gin, write "
                "@MyModel() with parentheses."
            )
        if "preprocessor_cls" in kwargs:
            raise T2RError("MAMLModel does not accept preprocessor_cls. Pass it to base_model.")
        require_positive(
            num_condition_samples=num_condition_samples,
            num_inference_samples=num_inference_samples,
            num_inner_steps=num_inner_steps,
            num_eval_inner_steps=num_eval_inner_steps,
        )
        if adapted_layers is not None and not adapted_layers:
            raise T2RError("adapted_layers is empty. Omit it to adapt all layers.")
        if not 0 < inner_learning_rate < math.inf:
            raise T2RError(f"inner_learning_rate must be positive, got {inner_learning_rate}.")
        super().__init__(
            **{name: getattr(base_model, name) for name in _INHERITED_ARGUMENTS} | kwargs
        )
        self.base_model = base_model
        self.samples = base_model.samples
        self.inner_log_rates: dict[str, tf.Variable] = {}
        self._task_options = num_condition_samples, num_inference_samples, predict_from_any_number
        self._train_step_count = num_inner_steps
        self._eval_step_count = num_eval_inner_steps or num_inner_steps
        self._inner_learning_rate = inner_learning_rate
        self._learns_inner_rates = learn_inner_rates
        self._first_order = first_order
        self._layer_keys = [adapted_layers] if isinstance(adapted_layers, str) else adapted_layers
        self._penalty_layer = keras.Layer(name="penalties")

    @functools.cached_property
    def preprocessor(self) -> MetaPreprocessor:
        """Applies the preprocessor of the base model to the examples of each task."""
        return MetaPreprocessor(self.base_model.preprocessor, *self._task_options)

    @property
    def policy(self) -> dict[str, object]:  # type: ignore[override]
        """The policy settings of the base model, and the task description for a MetaPolicy."""
        task = describe_task(self.get_task_layout(ModeKeys.PREDICT), self.samples)
        task["has_batch_norm"] = bool(TaskVariables(self.base_model).momenta)
        return {**self.base_model.policy, "task": task}

    @override
    def get_task_layout(self, mode: ModeKeys) -> TaskLayout:
        return self.preprocessor.get_in_layout(mode)

    @override
    def apply_post_step_updates(self) -> None:
        self.base_model.apply_post_step_updates()

    @override
    def get_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.preprocessor.get_out_feature_specification(mode)

    @override
    def get_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.preprocessor.get_out_label_specification(mode)

    @override
    def prepare_variables(self, seed: int) -> None:
        trainable_keys = list(BuiltModel(self.base_model, seed=seed).trainable_variables)
        self._adapted_keys = _select_keys(trainable_keys, self._layer_keys)
        if not self.base_model.preprocessor.get_out_label_specification(ModeKeys.TRAIN):
            raise T2RError(f"{type(self.base_model).__name__} has no labels to adapt to.")
        if self._learns_inner_rates and not self.inner_log_rates:
            for key in self._adapted_keys:
                self.inner_log_rates[key] = tf.Variable(0.0, name="inner_log_rate")
        # Tracing is slow, and a task function captures no variable, so each trace is reused.
        self._get_task_function = functools.cache(self._create_task_function)

    @override
    def inference_network_fn(
        self, features: TensorSpecStruct, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        layout = self.preprocessor.get_out_layout(mode)
        condition, (inference_features, inference_labels) = layout.split_groups(features, labels)
        if SAMPLING_SEED in features:
            offsets = tf.range(get_examples_per_task(inference_features), dtype=tf.int64)
            inference_features[SAMPLING_SEED] = features[SAMPLING_SEED][:, None] + offsets
        task_indices = tf.range(get_batch_size(features))
        inference = inference_features, inference_labels or TensorSpecStruct()
        tasks = Task(task_indices, condition, inference, layout.get_example_counts(features))

        variables = TaskVariables(self.base_model)
        shared_inputs = variables.read_values(), self._compute_learning_rates()
        if mode != ModeKeys.TRAIN:
            shared_inputs = tf.nest.map_structure(tf.stop_gradient, shared_inputs)
        function = self._get_task_function(mode, keras.config.dtype_policy().name)
        self._validate_ops(get_op_types(trace_task(function, shared_inputs, tasks)), mode)
        result = cast(TaskResult, map_tasks(function, shared_inputs, tasks, mode == ModeKeys.TRAIN))
        variables.assign_updates(result.state_updates)
        for penalty in result.penalties:
            self._penalty_layer.add_loss(tf.reduce_mean(penalty))
        # The losses may depend on the adapted weights, which model_train_fn has no access to.
        groups = {
            UNADAPTED: result.unadapted_outputs,
            _LOSSES_KEY: result.losses,
            _METRICS_KEY: result.metrics,
        }
        return result.outputs | {key: tensors for key, tensors in groups.items() if tensors}

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tuple[Loss, Metrics]:
        return inference_outputs[_LOSSES_KEY][LOSS], inference_outputs.get(_METRICS_KEY, {})

    @override
    def model_eval_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> Metrics:
        _, inference = self.preprocessor.get_out_layout(mode).split_groups(features, labels)
        outputs = TensorSpecStruct(
            (key, merge_task_axis(x) if x.shape.rank > 1 else tf.reduce_mean(x))
            for key, x in inference_outputs.items()
            if key.partition("/")[0] not in (UNADAPTED, _LOSSES_KEY, _METRICS_KEY)
        )
        example_features, example_labels = map(TensorSpecStruct, merge_task_axis(inference))
        metrics = self.base_model.model_eval_fn(example_features, example_labels, outputs, mode)
        keras_metrics, tensor_metrics = split_metrics(metrics or {})
        return keras_metrics | compute_batch_means(tensor_metrics, example_features)

    def _validate_ops(self, op_types: set[str], mode: ModeKeys) -> None:
        """Rejects variable assignments, and warns if LiteRT cannot run the task function."""
        if any(op_type.startswith("Assign") for op_type in op_types):
            raise create_shared_state_error(type(self.base_model).__name__, "a variable")
        if mode != ModeKeys.PREDICT:
            return
        has_dynamic_count = self.get_task_layout(mode).condition.example_count is None
        if has_dynamic_count or any("Backprop" in op_type for op_type in op_types):
            reason = "to any number of examples" if has_dynamic_count else "convolutions"
            message = f"LiteRT cannot adapt {reason}, so this model's exports need TensorFlow."
            logging.log_first_n(logging.WARNING, message, 1)

    def _compute_learning_rates(self) -> Values:
        factors = {key: tf.exp(log_rate) for key, log_rate in self.inner_log_rates.items()}
        base_rate = tf.constant(self._inner_learning_rate, tf.float32)
        return {key: base_rate * factors.get(key, 1) for key in self._adapted_keys}

    def _create_task_function(self, mode: ModeKeys, _policy_name: str) -> Callable[..., TaskResult]:
        """Returns the inner loop as a tf.function. `_policy_name` is only a cache key."""
        step_count = self._train_step_count if mode == ModeKeys.TRAIN else self._eval_step_count
        variables = TaskVariables(self.base_model)
        inner_loop = InnerLoop(self.base_model, variables, mode, step_count, self._first_order)
        return tf.function(inner_loop.run_task, autograph=False)


def _select_keys(variable_keys: list[str], layer_keys: Sequence[str] | None) -> list[str]:
    """Returns the variable keys that equal or are under one of `layer_keys`, or all for None."""
    if layer_keys is None:
        return variable_keys
    selected_keys = []
    for layer_key in layer_keys:
        matches = [key for key in variable_keys if f"{key}/".startswith(f"{layer_key}/")]
        if not matches:
            parent_keys = dict.fromkeys(key.rpartition("/")[0] or key for key in variable_keys)
            raise T2RError(
                f"adapted_layers contains '{layer_key}', which has no trainable variables. "
                f"{format_suggestion(layer_key, parent_keys)}"
            )
        selected_keys += matches
    return selected_keys
