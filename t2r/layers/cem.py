"""The cross-entropy method, vectorized over a batch in one graph."""

import dataclasses
from collections.abc import Callable

import gin
import tensorflow as tf
from numpy.typing import ArrayLike

from t2r.errors import T2RError, require_positive
from t2r.graphs.rows import select_per_row
from t2r.layers import seeded


@gin.configurable
@dataclasses.dataclass(frozen=True)
class CrossEntropyMethod:
    """Maximizes a function of actions by iterative sampling.

    The first round samples uniformly within the bounds. Each later round samples from a Gaussian
    that is fitted to the best actions of the previous round.

    Args:
        samples: The number of actions that each round scores for each example.
        elites: The number of best actions that the Gaussian is fitted to, at most `samples`.
        rounds: The number of rounds.
    """

    samples: int = 64
    elites: int = 6
    rounds: int = 3

    def __post_init__(self) -> None:
        require_positive(samples=self.samples, elites=self.elites, rounds=self.rounds)
        if self.elites > self.samples:
            raise T2RError(f"elites={self.elites} must not exceed samples={self.samples}.")

    def maximize(
        self,
        score_fn: Callable[[tf.Tensor], tf.Tensor],
        low: ArrayLike,
        high: ArrayLike,
        seeds: tf.Tensor,
        batch_size: int | tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Searches for the action with the highest score, for each example.

        Args:
            score_fn: Maps actions with the shape (batch, samples, n) to scores (batch, samples).
            low: The n lower bounds.
            high: The n upper bounds.
            seeds: One integer per example or, with `batch_size`, one for all examples.
            batch_size: The number of examples, if they share one seed.

        Returns:
            The best actions of all rounds, with the shape (batch, n), and their scores.
        """
        minimum, maximum = tf.constant(low, tf.float32), tf.constant(high, tf.float32)
        shape = [self.samples, minimum.shape[0]]
        actions = minimum + (maximum - minimum) * seeded.sample_uniform(seeds, shape)
        actions = actions if batch_size is None else tf.tile(actions, [batch_size, 1, 1])
        noise = seeded.sample_normal(seeds, [max(self.rounds - 1, 1), *shape], stream=1)
        candidates, scores = [actions], [score_fn(actions)]
        for index in range(self.rounds - 1):
            elite_indices = tf.math.top_k(scores[-1], self.elites).indices
            elites = tf.gather(actions, elite_indices, batch_dims=1)
            mean = tf.reduce_mean(elites, 1, keepdims=True)
            stddev = tf.sqrt(tf.reduce_mean(tf.square(elites - mean), 1, keepdims=True))
            actions = tf.maximum(tf.minimum(mean + stddev * noise[:, index], maximum), minimum)
            candidates.append(actions)
            scores.append(score_fn(actions))
        best_scores, best_indices = tf.math.top_k(tf.concat(scores, 1), 1)
        return select_per_row(tf.concat(candidates, 1), best_indices[:, 0]), best_scores[:, 0]
