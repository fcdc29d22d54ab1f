"""Layers that map an embedding to a distribution over actions."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import gin
import keras
import numpy as np
import tensorflow as tf

from t2r.errors import require_positive
from t2r.layers import seeded
from t2r.layers.base_layer import BaseLayer, register_layer
from t2r.layers.residual_mlp import ResidualMLP

if TYPE_CHECKING:
    from tensorflow_probability.python.distributions import Distribution

_CONFIGURABLE_MLP = gin.get_configurable(ResidualMLP)  # Gin bindings then apply to the default.
_MIN_STDDEV = 1e-3
_TIME_FREQUENCIES = np.float32(np.pi * 2 ** np.arange(4))


class ActionHead(BaseLayer, abc.ABC):
    """Maps embeddings (batch, n) to float32 actions (batch, *action_shape), and computes the loss.

    A subclass implements `_compute_loss_sum` and `_compute_actions`, on flat actions.

    Args:
        action_shape: The shape of the actions of one example, such as (horizon, action size).
        **kwargs: Arguments of `keras.layers.Layer`.

    Attributes:
        flat_size: The number of action values of one example.
        is_random: Whether `sample` depends on its seeds.
        normalization: The Normalize arguments that scale actions as this head requires.
    """

    is_random = True
    normalization: ClassVar[Mapping[str, Any]] = {}

    def __init__(self, action_shape: Sequence[int], **kwargs: object) -> None:
        super().__init__(**kwargs)
        self.action_shape = tuple(action_shape)
        self.flat_size = math.prod(action_shape)
        self._record_config(action_shape=self.action_shape)

    def call(self, embedding: tf.Tensor) -> tf.Tensor:
        """Returns `mode(embedding)`, so that a head can be the last layer of a Keras model."""
        return self.mode(embedding)

    def loss(
        self,
        embedding: tf.Tensor,
        actions: tf.Tensor,
        mask: tf.Tensor | None = None,
        training: bool = False,
    ) -> tf.Tensor:
        """Returns the mean loss per unmasked action value, with the shape (batch,).

        Args:
            embedding: The input, with the shape (batch, n).
            actions: The target actions, with the shape (batch, *action_shape).
            mask: A bool tensor like `actions` that is true for the values to include, or None.
            training: Whether the loss may use random draws that differ between calls.
        """
        mask = tf.ones_like(actions, tf.bool) if mask is None else mask
        mask = tf.reshape(mask, [-1, self.flat_size])
        actions = tf.where(mask, tf.reshape(tf.cast(actions, tf.float32), [-1, self.flat_size]), 0)
        value_count = tf.maximum(tf.reduce_sum(tf.cast(mask, tf.float32), 1), 1)
        return self._compute_loss_sum(embedding, actions, mask, training) / value_count

    def mode(self, embedding: tf.Tensor) -> tf.Tensor:
        """Returns the most probable actions, or this head's deterministic approximation of them."""
        return tf.reshape(self._compute_actions(embedding, None), [-1, *self.action_shape])

    def sample(self, embedding: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        """Returns sampled actions. `seeds` has one integer per example, which fixes its sample."""
        return tf.reshape(self._compute_actions(embedding, seeds), [-1, *self.action_shape])

    @abc.abstractmethod
    def _compute_loss_sum(
        self, embedding: tf.Tensor, actions: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tf.Tensor:
        """Returns each example's loss, summed over `mask`. `actions` is (batch, flat_size)."""

    @abc.abstractmethod
    def _compute_actions(self, embedding: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        """Returns (batch, flat_size) actions: a sample, or the mode if `seeds` is None."""


@register_layer
class RegressionHead(ActionHead):
    """Predicts the mean action, with a squared error loss. It averages multimodal demonstrations.

    Args:
        action_shape: The shape of the actions of one example.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    is_random = False

    def __init__(self, action_shape: Sequence[int], **kwargs: object) -> None:
        super().__init__(action_shape, **kwargs)
        self.dense = _create_output_layer(self.flat_size)
        self._propagate_trainable()

    @override
    def _compute_loss_sum(
        self, embedding: tf.Tensor, actions: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tf.Tensor:
        return _sum_unmasked(tf.square(self.dense(embedding) - actions), mask)

    @override
    def _compute_actions(self, embedding: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        return self.dense(embedding)


@register_layer
class GaussianMixtureHead(ActionHead):
    """Predicts a mixture of diagonal Gaussians over entire action chunks.

    `mode` returns the mean of the component with the largest weight.

    Args:
        action_shape: The shape of the actions of one example.
        components: The number of Gaussians.
        noise: The factor on the standard deviation when sampling. With 0, a sample is a mean.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self, action_shape: Sequence[int], components: int = 5, noise: float = 1, **kwargs: object
    ) -> None:
        super().__init__(action_shape, **kwargs)
        require_positive(components=components)
        self.components, self.noise = components, noise
        self.logits = _create_output_layer(components)
        self.means = _create_output_layer(components * self.flat_size)
        self.scales = _create_output_layer(components * self.flat_size)
        self._propagate_trainable()

    @override
    def get_config(self) -> dict[str, object]:
        return super().get_config() | {"components": self.components, "noise": self.noise}

    def create_distribution(
        self, embedding: tf.Tensor, mask: tf.Tensor | None = None
    ) -> Distribution:
        """Returns the TensorFlow Probability distribution of the flat actions.

        Args:
            embedding: The input, with the shape (batch, n).
            mask: A (batch, flat_size) bool tensor that is true for the values to include, or None.
        """
        from tensorflow_probability import distributions

        logits, means, stddevs = self._compute_parameters(embedding)
        gaussians = distributions.Normal(means, stddevs)
        if mask is not None:
            gaussians = distributions.Masked(gaussians, mask[:, None])
        return distributions.MixtureSameFamily(
            distributions.Categorical(logits), distributions.Independent(gaussians, 1)
        )

    @override
    def _compute_loss_sum(
        self, embedding: tf.Tensor, actions: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tf.Tensor:
        return -self.create_distribution(embedding, mask).log_prob(actions)

    @override
    def _compute_actions(self, embedding: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        logits, actions, stddevs = self._compute_parameters(embedding)
        if seeds is None:
            indices = tf.argmax(logits, 1, tf.int32)
        else:
            indices = seeded.sample_categorical(seeds, logits)
            noise = seeded.sample_normal(seeds, [1, self.flat_size], stream=1)
            actions += self.noise * stddevs * noise
        return tf.reduce_sum(actions * tf.one_hot(indices, self.components)[..., None], 1)

    def _compute_parameters(self, embedding: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Returns the component logits, means and standard deviations."""
        shape = [-1, self.components, self.flat_size]
        stddevs = tf.nn.softplus(tf.reshape(self.scales(embedding), shape)) + _MIN_STDDEV
        return self.logits(embedding), tf.reshape(self.means(embedding), shape), stddevs


@register_layer
class DiscreteHead(ActionHead):
    """Classifies each action value independently into equal bins of [-1, 1], and returns centers.

    Args:
        action_shape: The shape of the actions of one example.
        bins: The number of bins for each value.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    normalization: ClassVar[Mapping[str, object]] = {"method": "quantile", "quantiles": (0, 1)}

    def __init__(self, action_shape: Sequence[int], bins: int = 256, **kwargs: object) -> None:
        super().__init__(action_shape, **kwargs)
        require_positive(bins=bins)
        self.bins = bins
        self._record_config(bins=bins)
        self.dense = _create_output_layer(self.flat_size * bins)
        self._propagate_trainable()

    @override
    def _compute_loss_sum(
        self, embedding: tf.Tensor, actions: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tf.Tensor:
        indices = tf.clip_by_value(tf.floor((actions + 1) / 2 * self.bins), 0, self.bins - 1)
        targets = tf.one_hot(tf.cast(indices, tf.int32), self.bins)
        losses = -tf.reduce_sum(targets * tf.nn.log_softmax(self._compute_logits(embedding)), -1)
        return _sum_unmasked(_propagate_non_finite(actions, losses), mask)

    @override
    def _compute_actions(self, embedding: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        logits = self._compute_logits(embedding)
        indices = (
            tf.argmax(logits, -1) if seeds is None else seeded.sample_categorical(seeds, logits)
        )
        centers = (tf.cast(indices, tf.float32) + 0.5) * (2 / self.bins) - 1
        return _propagate_non_finite(tf.reduce_sum(logits, -1), centers)

    def _compute_logits(self, embedding: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self.dense(embedding), [-1, self.flat_size, self.bins])


@register_layer
class FlowMatchingHead(ActionHead):
    """Learns the velocity along straight paths from noise to actions (Lipman et al. 2023).

    `mode` integrates the path that starts at zero noise.

    Args:
        action_shape: The shape of the actions of one example.
        network_cls: Creates the layer whose input is the embedding, a point on a path and its time.
        steps: The number of Euler steps for each prediction.
        noise: The standard deviation of the initial point of a sample.
        **kwargs: Arguments of `keras.layers.Layer`.
    """

    def __init__(
        self,
        action_shape: Sequence[int],
        network_cls: Callable[[], keras.Layer] = _CONFIGURABLE_MLP,
        steps: int = 10,
        noise: float = 1,
        **kwargs: object,
    ) -> None:
        super().__init__(action_shape, **kwargs)
        require_positive(steps=steps)
        self.network = network_cls()
        self.dense = _create_output_layer(self.flat_size)
        self.steps, self.noise = steps, noise
        self.seed_generator = keras.random.SeedGenerator()
        if kwargs.get("dtype"):
            self._propagate_dtype(self.network)
        self._propagate_trainable()

    @override
    def get_config(self) -> dict[str, object]:
        network = keras.saving.serialize_keras_object(self.network)
        return super().get_config() | {"network": network, "steps": self.steps, "noise": self.noise}

    @classmethod
    @override
    def from_config(cls, config: dict[str, Any]) -> Self:
        arguments = dict(config)
        network = keras.saving.deserialize_keras_object(arguments.pop("network"))
        return cls(network_cls=lambda: network, **arguments)

    @override
    def _compute_loss_sum(
        self, embedding: tf.Tensor, actions: tf.Tensor, mask: tf.Tensor, training: bool
    ) -> tf.Tensor:
        if training:
            shape = tf.shape(actions)
            start = keras.random.normal(shape, dtype="float32", seed=self.seed_generator)
            time = keras.random.uniform((shape[0], 1), dtype="float32", seed=self.seed_generator)
        else:  # Every evaluation uses the same points.
            seeds = seeded.derive_example_seeds(actions)
            start = seeded.sample_normal(seeds, [self.flat_size])
            time = seeded.sample_uniform(seeds, [1], stream=1)
        target_velocity = actions - start
        velocity = self._predict_velocity(embedding, start + time * target_velocity, time)
        return _sum_unmasked(tf.square(velocity - target_velocity), mask)

    @override
    def _compute_actions(self, embedding: tf.Tensor, seeds: tf.Tensor | None) -> tf.Tensor:
        point = zeros = tf.zeros([tf.shape(embedding)[0], self.flat_size])
        if seeds is not None:
            point = self.noise * seeded.sample_normal(seeds, [self.flat_size])
        for step in range(self.steps):
            time = zeros[:, :1] + step / self.steps
            point += self._predict_velocity(embedding, point, time) / self.steps
        return point

    def _predict_velocity(
        self, embedding: tf.Tensor, point: tf.Tensor, time: tf.Tensor
    ) -> tf.Tensor:
        phases = time * _TIME_FREQUENCIES
        inputs = [tf.cast(embedding, tf.float32), point, time, tf.sin(phases), tf.cos(phases)]
        return self.dense(self.network(tf.concat(inputs, 1)))


def _create_output_layer(units: int) -> keras.layers.Dense:
    """Returns a float32 layer. bfloat16 would round an action to three significant digits."""
    return keras.layers.Dense(units, dtype="float32")


def _propagate_non_finite(source: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Returns `values`, with NaN where `source` is not finite."""
    return tf.where(tf.abs(source) <= tf.float32.max, values, math.nan)


def _sum_unmasked(values: tf.Tensor, mask: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.where(mask, values, 0), 1)
