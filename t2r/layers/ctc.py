"""The connectionist temporal classification (CTC) loss, in dense ops for any device."""

from collections.abc import Callable

import tensorflow as tf

from t2r.layers.custom_gradients import call_with_custom_gradient, stop_recording
from t2r.specs.masks import create_length_mask

# TensorFlow's dense CTC loss uses -707 for log(0), but long sequences have lower log probabilities.
LOG_ZERO = -1e30


def ctc_loss(
    logits: tf.Tensor, steps: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """Computes the negative log probability of each label sequence.

    Args:
        logits: Logits with the shape (batch, time, classes + 1). The last class is the blank.
        steps: The number of valid time steps of each example.
        labels: Padded class indices with the shape (batch, maximum label length).
        lengths: The number of valid labels of each example.

    Returns:
        Float32 losses with the shape (batch,). A loss is infinite if the labels require more
        steps, and NaN if a class index is out of range.
    """
    steps, labels, lengths = (tf.cast(tensor, tf.int32) for tensor in (steps, labels, lengths))
    blank = logits.shape[-1] - 1
    is_label = create_length_mask(lengths, tf.shape(labels)[1])
    # The states are: blank, first label, blank, second label, ..., last label, blank.
    pairs = tf.stack([tf.fill(tf.shape(labels), blank), tf.where(is_label, labels, blank)], -1)
    states = tf.reshape(pairs, [tf.shape(labels)[0], 2 * tf.shape(labels)[1]])
    states = tf.pad(states, [[0, 0], [0, 1]], constant_values=blank)
    logits = tf.where(create_length_mask(steps, tf.shape(logits)[1])[..., None], logits, 0)
    log_probs = tf.nn.log_softmax(tf.cast(logits, tf.float32))
    emissions = tf.matmul(log_probs, tf.one_hot(states, blank + 1), transpose_b=True)
    loss = -_sum_path_probabilities(emissions, steps, states, 2 * lengths + 1)
    loss = tf.where(compute_feasible_lengths(steps, labels, lengths) < lengths, float("inf"), loss)
    has_invalid_class = tf.reduce_any(is_label & ((labels < 0) | (labels >= blank)), 1)
    return tf.where(has_invalid_class, float("nan"), loss)


def compute_feasible_lengths(steps: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Returns the length of the longest label prefix that fits into `steps`, for each example.

    A repeated class requires an additional step for a blank. See `ctc_loss` for the arguments.
    """
    required_steps = tf.cumsum(1 + tf.cast(labels == shift_right(labels, 1, -1), tf.int32), 1)
    is_feasible = required_steps <= tf.cast(steps, tf.int32)[:, None]
    return tf.minimum(tf.reduce_sum(tf.cast(is_feasible, tf.int32), 1), tf.cast(lengths, tf.int32))


def shift_right(rows: tf.Tensor, offset: int, fill_value: float) -> tf.Tensor:
    """Shifts each row of a matrix right by `offset` columns, and fills the first columns."""
    return tf.pad(rows, [[0, 0], [offset, 0]], constant_values=fill_value)[:, :-offset]


def _sum_path_probabilities(
    emissions: tf.Tensor, steps: tf.Tensor, states: tf.Tensor, state_counts: tf.Tensor
) -> tf.Tensor:
    """Returns the log probability of all paths through `state_counts` states in `steps` steps."""

    def reverse_lattice(lattice: tf.Tensor) -> tf.Tensor:
        return tf.reverse_sequence(tf.reverse_sequence(lattice, steps, 1), state_counts, 2)

    def run_forward_backward(emissions: tf.Tensor) -> tuple[tf.Tensor, Callable[..., tf.Tensor]]:
        # The backward pass is the forward pass of the reversed lattice, so one loop computes both.
        log_alphas = _run_forward_pass(
            _interleave_rows(emissions, reverse_lattice(emissions)),
            _interleave_rows(states, tf.reverse_sequence(states, state_counts, 1)),
        )
        batch_size, max_steps, max_states = tf.unstack(tf.shape(emissions))
        pairs = tf.reshape(log_alphas, [batch_size, 2, max_steps, max_states])
        log_alpha, reversed_log_beta = tf.unstack(pairs, axis=1)
        is_step = create_length_mask(steps, max_steps)[..., None]
        is_state = create_length_mask(state_counts, max_states)[:, None]
        log_joint = log_alpha + emissions + reverse_lattice(reversed_log_beta)
        log_joint = tf.where(is_step & is_state, log_joint, LOG_ZERO)
        posteriors = tf.where(is_step, tf.nn.softmax(log_joint), 0)
        log_total = tf.where(steps > 0, tf.reduce_logsumexp(log_joint[:, 0], -1), 0)
        return log_total, lambda upstream: upstream[:, None, None] * posteriors

    return call_with_custom_gradient(run_forward_backward, emissions)


def _interleave_rows(even_rows: tf.Tensor, odd_rows: tf.Tensor) -> tf.Tensor:
    """Interleaves two batches. Concatenating them would move rows between devices."""
    row_count, *sizes = tf.unstack(tf.shape(even_rows))
    return tf.reshape(tf.stack([even_rows, odd_rows], 1), [2 * row_count, *sizes])


def _run_forward_pass(emissions: tf.Tensor, states: tf.Tensor) -> tf.Tensor:
    """Returns the log probability of reaching each state at each step, before its emission."""
    step_count = tf.shape(emissions)[1]
    emissions = stop_recording(tf.transpose(emissions, [1, 0, 2]))
    # A path may skip only a blank between two different classes.
    skip_penalty = tf.where(states == shift_right(states, 2, -1), LOG_ZERO, 0)
    initial_alpha = tf.where(
        tf.range(tf.shape(states)[1]) < 2, tf.zeros_like(skip_penalty), LOG_ZERO
    )

    def run_step(step: tf.Tensor, alpha: tf.Tensor, history: tf.TensorArray) -> tuple[object, ...]:
        stay = alpha + emissions[step]
        advance = shift_right(stay, 1, LOG_ZERO)
        skip = shift_right(stay, 2, LOG_ZERO) + skip_penalty
        maximum = tf.maximum(stay, tf.maximum(advance, skip))
        total = tf.exp(stay - maximum) + tf.exp(advance - maximum) + tf.exp(skip - maximum)
        next_alpha = tf.ensure_shape(maximum + tf.math.log(total), initial_alpha.shape)
        return step + 1, next_alpha, history.write(step, alpha)

    history = tf.TensorArray(tf.float32, step_count, element_shape=initial_alpha.shape)
    loop_state = (0, initial_alpha, history)
    *_, history = tf.while_loop(
        lambda step, *_: step < step_count, run_step, loop_state, maximum_iterations=step_count
    )
    return stop_recording(tf.transpose(history.stack(), [1, 0, 2]))
