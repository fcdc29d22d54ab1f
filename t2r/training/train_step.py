"""One optimizer update on the global batch."""

from collections.abc import Callable

import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.keras_internals import is_seed_state
from t2r.models import BuiltModel
from t2r.models.core.built_model import REGULARIZATION
from t2r.models.core.results import LOSS
from t2r.models.core.tracking import find_variables, get_tf_variable
from t2r.models.gradients import Gradients, add_gradients, densify_gradients
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch

Means = dict[str, tf.Tensor]  # Scalar means over a batch, by metric name.
_LossGradients = tuple[dict[str, Gradients], Means]  # The gradients of each loss, and the means.

_SEED_STRIDE = 1_000_003  # Prevents layers with adjacent seeds from colliding at a later step.


class TrainStep:
    """Owns the optimizer, and computes and applies gradients. An executor traces and runs it.

    Creating it seeds the global random generators with the model's seed, since a user's
    preprocessors and hooks may draw from them during training.

    Args:
        built_model: The model.
        accumulation_steps: The number of microbatches, which are computed sequentially.
        optimizer: Overrides the model's optimizer.
        on_losses: Called inside each step with the step variable and the model's losses.
    """

    def __init__(
        self,
        built_model: BuiltModel,
        accumulation_steps: int = 1,
        optimizer: keras.Optimizer | None = None,
        on_losses: Callable[[keras.Variable, list[tf.Tensor]], None] | None = None,
    ) -> None:
        self._weights = built_model.trainable_variables
        if not self._weights:
            raise T2RError(f"{type(built_model.model).__name__} has no trainable variables.")
        keras.utils.set_random_seed(built_model.seed)
        self.built_model = built_model
        self._accumulation_steps = accumulation_steps
        self._on_losses = on_losses
        self.optimizer = _validate_optimizer(optimizer or built_model.model.create_optimizer_fn())
        self.optimizer.build(list(self._weights.values()))
        self._initial_seeds = [
            (get_tf_variable(variable), int(variable.numpy()[0]))
            for variable in built_model.variables.values()
            if is_seed_state(variable)
        ]

    def __call__(self, batch: Batch) -> Means:
        """Trains on (features, labels), and returns the metric means over the batch."""
        self._reset_seeds()
        gradients, means = self.compute_gradients(batch)
        gradients = self._scale_gradients(gradients, 1)  # The optimizer divides by the loss scale.
        self.optimizer.apply(list(gradients.values()), [self._weights[key] for key in gradients])
        self._update_averages()
        self.built_model.model.apply_post_step_updates()
        return means

    def get_state(self) -> dict[str, tf.Variable]:
        """Returns every variable of the model and the optimizer, by checkpoint key."""
        state = self.built_model.get_state()
        model_variable_ids = set(map(id, state.values()))
        variables = find_variables(self.optimizer, "optimizer")
        variables.pop("optimizer/learning_rate", None)  # A resumed run takes it from its config.
        for key, variable in variables.items():
            if id(get_tf_variable(variable)) not in model_variable_ids:
                state[key] = get_tf_variable(variable)
        return state

    def compute_gradients(self, batch: Batch) -> tuple[Gradients, Means]:
        """Returns the gradient of each variable that the loss depends on, and the metric means."""
        gradients_by_loss, means = self._accumulate_gradients(batch)
        combine_fn = self.built_model.model.combine_gradients_fn
        if combine_fn is None:
            return gradients_by_loss[LOSS], means
        # `combine_fn` is not linear, so it must follow accumulation.
        regularization_gradients = gradients_by_loss.pop(REGULARIZATION, {})
        gradients = {name.removeprefix(f"{LOSS}/"): x for name, x in gradients_by_loss.items()}
        seed = tf.stack([tf.cast(self.optimizer.iterations, tf.int32), 0])
        return add_gradients([combine_fn(gradients, seed), regularization_gradients]), means

    def _reset_seeds(self) -> None:
        """Makes random draws depend only on the step, and not on earlier draws."""
        for variable, initial_seed in self._initial_seeds:
            step = tf.cast(self.optimizer.iterations, variable.dtype)
            variable.assign([initial_seed + step * _SEED_STRIDE, 0])

    def _accumulate_gradients(self, batch: Batch) -> _LossGradients:
        count = self._accumulation_steps
        if count == 1:
            return self._differentiate_losses(batch)
        size = tf.nest.flatten(batch)[0].shape[0] // count
        # Microbatch i has the rows i, i + count and so on, so it is sharded like the batch.
        groups = tf.nest.map_structure(lambda x: _split_rows(x, size, count), batch)

        def run_microbatch(index: tf.Tensor | int) -> _LossGradients:
            return self._differentiate_losses(tf.nest.map_structure(lambda x: x[:, index], groups))

        _, totals = tf.while_loop(
            lambda i, _: i < count,
            lambda i, sums: (i + 1, tf.nest.map_structure(tf.add, sums, run_microbatch(i))),
            (1, run_microbatch(0)),
            parallel_iterations=1,
        )
        return tf.nest.map_structure(lambda total: total / count, totals)

    def _differentiate_losses(self, batch: Batch) -> _LossGradients:
        has_separate_losses = self.built_model.model.combine_gradients_fn is not None
        with tf.GradientTape(persistent=has_separate_losses) as tape:
            scores = self.built_model.compute_scores(batch, ModeKeys.TRAIN)
        if scores.metrics:
            raise T2RError(
                f"model_train_fn must return tensors, but {list(scores.metrics)} are Keras "
                "metrics. Return them from model_eval_fn."
            )
        if self._on_losses:
            self._on_losses(self.optimizer.iterations, list(scores.losses.values()))
        weights = {key: get_tf_variable(variable) for key, variable in self._weights.items()}
        loss_scale = self.optimizer.scale_loss(tf.constant(1.0))
        gradients_by_loss = {}
        for name in [*scores.losses, REGULARIZATION] if has_separate_losses else [LOSS]:
            if name in scores.means:
                gradients = tape.gradient(scores.means[name], weights, loss_scale)
                gradients_by_loss[name] = self._scale_gradients(densify_gradients(gradients), -1)
        if not any(gradients_by_loss.values()):
            raise T2RError("The loss does not depend on any trainable variable.")
        return gradients_by_loss, scores.means

    def _scale_gradients(self, gradients: Gradients, exponent: int) -> Gradients:
        """Multiplies by `loss_scale_factor ** exponent`, if the optimizer has a loss scale."""
        if (factor := self.optimizer.loss_scale_factor) is None:
            return gradients
        return {key: gradient * factor**exponent for key, gradient in gradients.items()}

    def _update_averages(self) -> None:
        if not self.built_model.averages:
            return
        # The decay warms up, so that the average is not biased toward the initial weights.
        step = tf.cast(self.optimizer.iterations, tf.float32)
        decay = tf.minimum(self.built_model.model.weight_average_decay, (1 + step) / (10 + step))
        for key, average in self.built_model.averages.items():
            difference = average - get_tf_variable(self._weights[key])
            average.assign_sub(tf.cast(1 - decay, average.dtype) * difference)


def _split_rows(tensor: tf.Tensor, microbatch_size: int, microbatch_count: int) -> tf.Tensor:
    """Reshapes the batch axis to (`microbatch_size`, `microbatch_count`), with static shapes."""
    groups = tf.reshape(
        tensor, tf.concat([[microbatch_size, microbatch_count], tf.shape(tensor)[1:]], 0)
    )
    return tf.ensure_shape(groups, [microbatch_size, microbatch_count, *tensor.shape[1:]])


def _validate_optimizer(optimizer: keras.Optimizer) -> keras.Optimizer:
    if not isinstance(optimizer, keras.Optimizer):
        raise T2RError(f"create_optimizer_fn must return a Keras optimizer, got {optimizer!r}.")
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        raise T2RError(
            "LossScaleOptimizer is not supported, since it skips updates. Return its "
            "inner_optimizer from create_optimizer_fn: float32 and bfloat16 need no loss scaling. "
            "For a float16 layer, set that optimizer's loss_scale_factor."
        )
    if optimizer.use_ema:
        raise T2RError("use_ema=True is not supported. Set the model's weight_average_decay.")
    if optimizer.gradient_accumulation_steps:
        raise T2RError("Set gradient_accumulation_steps on train_eval_model, not on the optimizer.")
    return optimizer
