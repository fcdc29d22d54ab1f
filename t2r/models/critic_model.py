"""Q-learning with continuous actions, based on QT-Opt (Kalashnikov et al. 2018)."""

import abc
import functools
from typing import Any, override

import gin
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from t2r.data.replay import IMPORTANCE_WEIGHT
from t2r.errors import T2RError
from t2r.layers import CrossEntropyMethod
from t2r.models import target_network
from t2r.models.abstract_model import AbstractT2RModel, SpecStructure, Tensors
from t2r.models.core.results import get_batch_size, upcast_tensor
from t2r.models.core.tracking import copy_variables
from t2r.modes import SAMPLING_SEED, ModeKeys
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct
from t2r.specs.transforms import remove_auxiliary_specs

_NEXT_IS_TERMINAL = "next_is_terminal"

type Encoding = tf.Tensor | dict[str, tf.Tensor]


@gin.configurable
class CriticModel(AbstractT2RModel):
    """Learns the value of an action in a state, and predicts the best `action` and its `q_value`.

    It reads episodes in which step t contains a state, the `action` taken in that state, the
    `reward` for that action, and whether the state `is_terminal`. The last step contains the final
    state. The final state of a truncated episode is not terminal, so its value is bootstrapped.

    Args:
        action_bounds: The minimum and maximum action, each a number or one number per dimension.
        discount: The discount factor per step, in [0, 1].
        lag_decay: The decay of the two target networks, in [0, 1). The first is a moving average of
            the online weights, and the second of the first. Targets use their minimum value.
        q_is_logit: Whether `q_func` returns the logit of a value in [0, 1], which suits a reward of
            1 for success. The loss is then the cross-entropy, and otherwise the squared error.
        cem: The optimizer that selects actions in prediction.
        target_cem: The optimizer that selects actions for the targets. The default is `cem`.
        weighted: Whether each loss is scaled by the `importance_weight` of prioritized replay.
        **kwargs: The arguments of AbstractT2RModel.

    Attributes:
        lagged: The variables of the two target networks, by the key of the online variable.
    """

    samples = True

    def __init__(
        self,
        action_bounds: tuple[ArrayLike, ArrayLike] = (-1, 1),
        discount: float = 0.9,
        lag_decay: float = 0.99,
        q_is_logit: bool = False,
        cem: CrossEntropyMethod | None = None,
        target_cem: CrossEntropyMethod | None = None,
        weighted: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (0 <= discount <= 1 and 0 <= lag_decay < 1):
            raise T2RError(
                f"discount must be in [0, 1] and lag_decay in [0, 1), got {discount}, {lag_decay}."
            )
        self._action_bounds = action_bounds
        self._discount = discount
        self._lag_decay = lag_decay
        self._q_is_logit = q_is_logit
        self._weighted = weighted
        self._cem = cem or CrossEntropyMethod()
        self._target_cem = target_cem or self._cem
        self.target_seeds = keras.random.SeedGenerator()
        self.lagged: list[dict[str, tf.Variable]] = []

    @abc.abstractmethod
    def get_state_specification(self) -> SpecStructure:
        """Returns the specs of one state. Each tensor must have at least one axis."""

    @abc.abstractmethod
    def get_action_specification(self) -> ExtendedTensorSpec:
        """Returns the spec of one action, which must be a float32 vector."""

    def encode_state(self, state: TensorSpecStruct, mode: ModeKeys) -> Encoding:
        """Runs the part of the network that does not depend on the action, once per state.

        Returns:
            A tensor or a dict of tensors for `q_func`. The default is `state` itself.
        """
        return state

    @abc.abstractmethod
    def q_func(self, state: Encoding, action: tf.Tensor, mode: ModeKeys) -> tf.Tensor:
        """Returns the Q-value, or its logit, with shape `(batch,)` or `(batch, 1)`.

        Args:
            state: The result of `encode_state`, with one row per action.
            action: A float32 tensor of shape `(batch, action_size)`.
            mode: A ModeKeys value. Action selection and the target networks use PREDICT.
        """

    @override
    def get_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        """Outside prediction, a window includes the next state, so both are preprocessed alike."""
        if mode == ModeKeys.PREDICT:
            return TensorSpecStruct(self._state_specs)
        return TensorSpecStruct(
            {key: _extend_window(spec) for key, spec in self._state_specs.items()}
        )

    @override
    def get_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = TensorSpecStruct(action=self.get_action_specification())
        specs[_NEXT_IS_TERMINAL] = ExtendedTensorSpec((1,), tf.bool, "is_terminal", window=[1])
        specs["reward"] = ExtendedTensorSpec(())
        if self._weighted:
            specs[IMPORTANCE_WEIGHT] = ExtendedTensorSpec(())
        return specs

    @override
    def inference_network_fn(
        self, features: Tensors, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        if mode != ModeKeys.PREDICT and labels is not None:
            output = self._evaluate_action(self._select_state(features, 0), labels["action"], mode)
            return {"q_output": output, "q_value": self._convert_to_value(output)}
        state = TensorSpecStruct(features)
        seeds = state.pop(SAMPLING_SEED, None)
        if seeds is None:
            seeds = tf.zeros([get_batch_size(state)], tf.int64)
        action, output = self._maximize_q(self._cem, state, seeds)
        return {"action": action, "q_value": self._convert_to_value(output)}

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tuple[tf.Tensor, Tensors]:
        output = inference_outputs["q_output"]
        value = inference_outputs["q_value"]
        target = self.compute_bellman_target(features, labels, mode)
        if self._q_is_logit:
            target = tf.clip_by_value(target, 0, 1)
            # Subtracting the entropy of the target makes the minimum of the loss 0.
            entropy = -tf.math.xlogy(target, target) - tf.math.xlogy(1 - target, 1 - target)
            loss = tf.nn.sigmoid_cross_entropy_with_logits(target, output) - entropy
        else:
            loss = tf.square(output - target)
        has_next_state = labels[Auxiliary.IN_EPISODE.build_key(_NEXT_IS_TERMINAL)][:, 0]
        mask = tf.cast(has_next_state, tf.float32)
        weights = mask * labels[IMPORTANCE_WEIGHT] if self._weighted else mask
        return loss * weights, {"q_value": value, "td_error": tf.abs(value - target) * mask}

    def compute_bellman_target(
        self, features: Tensors, labels: Tensors, mode: ModeKeys
    ) -> tf.Tensor:
        """Returns the reward plus the discounted clipped double-Q value of the next state."""
        variables = target_network.find_online_variables(self)
        if not self.lagged:  # This is the first call, in which the layers have just been built.
            self._validate_label_units()
            self.lagged = [copy_variables(variables), copy_variables(variables)]
        state = self._select_state(features, 1)
        seed = tf.zeros([1], tf.int64)
        if mode == ModeKeys.TRAIN:
            seed = keras.random.randint([1], 0, 2**30, seed=self.target_seeds)
        action, first_output = target_network.call_with_target_variables(
            lambda: self._maximize_q(self._target_cem, state, seed, get_batch_size(state)),
            self.lagged[0],
            variables,
        )
        second_output = target_network.call_with_target_variables(
            lambda: self._evaluate_action(state, action, ModeKeys.PREDICT),
            self.lagged[1],
            variables,
        )
        next_value = self._convert_to_value(tf.minimum(first_output, second_output))
        future_value = tf.where(labels[_NEXT_IS_TERMINAL][:, 0], 0.0, self._discount * next_value)
        return tf.stop_gradient(labels["reward"] + future_value)

    @override
    def apply_post_step_updates(self) -> None:
        variables = target_network.find_online_variables(self)
        target_network.update_target_variables(self.lagged[1], self.lagged[0], self._lag_decay)
        target_network.update_target_variables(self.lagged[0], variables, self._lag_decay)

    def _maximize_q(
        self,
        cem: CrossEntropyMethod,
        state: TensorSpecStruct,
        seeds: tf.Tensor,
        batch_size: int | tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the best action that `cem` finds for each state, and its `q_func` output."""

        def repeat_rows(x: tf.Tensor) -> tf.Tensor:
            rows = tf.tile(tf.reshape(x, [-1, x.shape[1:].num_elements()]), [1, cem.samples])
            return tf.reshape(rows, [-1, *x.shape[1:]])

        def score_actions(actions: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(actions, [-1, actions.shape[-1]])
            return tf.reshape(
                self._call_q_func(encoding, rows, ModeKeys.PREDICT), [-1, cem.samples]
            )

        encoding = tf.nest.map_structure(repeat_rows, self.encode_state(state, ModeKeys.PREDICT))
        return cem.maximize(score_actions, *self._bounds, seeds, batch_size)

    def _evaluate_action(
        self, state: TensorSpecStruct, action: tf.Tensor, mode: ModeKeys
    ) -> tf.Tensor:
        return self._call_q_func(self.encode_state(state, mode), action, mode)

    def _call_q_func(self, encoding: Encoding, action: tf.Tensor, mode: ModeKeys) -> tf.Tensor:
        """Calls `q_func` with float32 arguments, and returns a float32 vector."""
        encoding = tf.nest.map_structure(upcast_tensor, encoding)
        output = self.q_func(encoding, upcast_tensor(action), mode)
        if output.shape[1:] not in ([], [1]):
            raise T2RError(f"q_func must return one value per row, got shape {output.shape[1:]}.")
        return tf.reshape(upcast_tensor(output), [-1])

    def _convert_to_value(self, output: tf.Tensor) -> tf.Tensor:
        return tf.sigmoid(output) if self._q_is_logit else output

    def _select_state(self, features: Tensors, step_offset: int) -> TensorSpecStruct:
        """Returns the current state for a `step_offset` of 0, and the next state for 1."""
        state = TensorSpecStruct()
        for key, spec in self._state_specs.items():
            if key not in features:
                continue
            steps = np.add(spec.window or 0, step_offset)
            indices = np.searchsorted(_extend_window(spec).window, steps)
            state[key] = tf.gather(features[key], indices, axis=1)
            if spec.window:
                mask_key = Auxiliary.IN_EPISODE.build_key(key)
                state[mask_key] = tf.gather(features[mask_key], indices, axis=1)
            if spec.is_optional:
                present_key = Auxiliary.PRESENT.build_key(key)
                state[present_key] = features[present_key]
        return state

    def _validate_label_units(self) -> None:
        for path in self.preprocessor.rescaled_paths:
            if path.startswith("labels/"):
                raise T2RError(
                    f"CriticModel requires its labels in the units of the environment, but the "
                    f"preprocessor rescales '{path}'. Remove it from the preprocessor's keys."
                )

    @functools.cached_property
    def _state_specs(self) -> dict[str, ExtendedTensorSpec]:
        """The specs of one state, without those of auxiliary tensors."""
        specs = remove_auxiliary_specs(self.get_state_specification())
        for key, spec in specs.items():
            if not _get_step_shape(spec):
                raise T2RError(f"The state '{key}' is a scalar. Declare it as a vector of size 1.")
        return specs

    @functools.cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The minimum and the maximum of each action dimension."""
        spec = self.get_action_specification()
        if not isinstance(spec, tf.TensorSpec) or (spec.shape.rank, spec.dtype) != (1, tf.float32):
            raise T2RError(f"The action of a CriticModel must be one float32 vector, got {spec}.")
        bounds = [np.asarray(bound, np.float32) for bound in self._action_bounds]
        if len(bounds) == 2 and all(bound.shape in ((), tuple(spec.shape)) for bound in bounds):
            low, high = (np.broadcast_to(bound, spec.shape) for bound in bounds)
            if np.isfinite([low, high]).all() and (low <= high).all():
                return low, high
        raise T2RError(
            f"action_bounds must be a finite (low, high), each a number or {spec.shape[0]} of "
            f"them, got {self._action_bounds}."
        )


def _extend_window(spec: ExtendedTensorSpec) -> ExtendedTensorSpec:
    """Returns `spec` with a window that also covers the successor of each step."""
    window = sorted({step + offset for step in spec.window or [0] for offset in (0, 1)})
    return spec.from_spec(spec, shape=[len(window), *_get_step_shape(spec)], window=window)


def _get_step_shape(spec: ExtendedTensorSpec) -> list[int | None]:
    return list(spec.shape[1:] if spec.window else spec.shape)
