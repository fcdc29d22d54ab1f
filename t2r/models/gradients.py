"""Combines the gradients of several losses."""

from collections.abc import Callable, Iterable, Mapping

import gin
import tensorflow as tf

# By variable key. A variable that the loss does not depend on has no entry.
Gradients = dict[str, tf.Tensor]
GradientCombiner = Callable[[Mapping[str, Gradients], tf.Tensor], Gradients]


def densify_gradients(gradients: Mapping[str, tf.Tensor | tf.IndexedSlices | None]) -> Gradients:
    """Converts sparse gradients to dense tensors, and drops gradients that are None."""
    return {
        key: tf.convert_to_tensor(gradient)
        for key, gradient in gradients.items()
        if gradient is not None
    }


def add_gradients(summands: Iterable[Gradients]) -> Gradients:
    """Returns the sum by variable key. A missing entry counts as zero."""
    total: Gradients = {}
    for gradients in summands:
        for key, gradient in gradients.items():
            total[key] = total[key] + gradient if key in total else gradient
    return total


@gin.configurable
def pcgrad(gradients: Mapping[str, Gradients], seed: tf.Tensor) -> Gradients:
    """Sums gradients after projecting out their conflicting components (PCGrad, Yu et al. 2020).

    Args:
        gradients: The gradients of each loss, by loss name. The gradients of one loss are treated
            as a single vector over all variables.
        seed: Two integers that determine the order of the projections of each vector.

    Returns:
        The combined gradients, by variable key.
    """
    vectors = list(gradients.values())
    loss_count = len(vectors)
    gram_matrix = tf.stack(
        [[_compute_dot_product(row, column) for column in vectors] for row in vectors]
    )
    # A projected vector is a linear combination of `vectors`, so only its coefficients are updated.
    coefficients = tf.eye(loss_count)
    permutations = tf.argsort(tf.random.stateless_uniform([loss_count, loss_count], seed))
    for other_indices in tf.unstack(permutations, axis=1):
        pair_mask = tf.one_hot(other_indices, loss_count) * (1 - tf.eye(loss_count))
        conflicts = tf.minimum(coefficients @ gram_matrix, 0) * pair_mask
        coefficients -= tf.math.divide_no_nan(conflicts, tf.linalg.diag_part(gram_matrix))
    return add_gradients(
        {key: tf.cast(weight, gradient.dtype) * gradient for key, gradient in vector.items()}
        for weight, vector in zip(tf.unstack(tf.reduce_sum(coefficients, 0)), vectors, strict=True)
    )


def _compute_dot_product(first: Gradients, second: Gradients) -> tf.Tensor:
    terms = (tf.reduce_sum(first[key] * second[key]) for key in first if key in second)
    return sum((tf.cast(term, tf.float32) for term in terms), tf.constant(0.0))
