"""Decodes CTC logits to label sequences, and computes their edit distance."""

from typing import NamedTuple

import tensorflow as tf

from t2r.graphs.rows import select_per_row
from t2r.layers.ctc import LOG_ZERO, shift_right
from t2r.specs.masks import create_length_mask

_PADDING = -1


def greedy_decode(logits: tf.Tensor, steps: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Takes the most probable class of each step, merges repeats, and removes blanks.

    Args:
        logits: Logits with the shape (batch, time, classes + 1). The last class is the blank.
        steps: The number of valid time steps of each example.

    Returns:
        Int32 labels with the shape (batch, time), padded with -1, and their lengths.
    """
    max_steps = tf.shape(logits)[1]
    blank = logits.shape[-1] - 1
    path = tf.argmax(logits, -1, tf.int32)
    is_step = create_length_mask(steps, max_steps)
    is_label = (path != blank) & (path != shift_right(path, 1, blank)) & is_step
    sort_keys = tf.cast(is_label, tf.int32) * max_steps - tf.range(max_steps)
    order = tf.math.top_k(sort_keys, max_steps).indices
    labels = tf.gather(tf.where(is_label, path, _PADDING), order, batch_dims=1)
    return labels, tf.reduce_sum(tf.cast(is_label, tf.int32), 1)


class _Beams(NamedTuple):
    """The most probable prefixes of each example, in descending order of probability."""

    labels: tf.Tensor
    lengths: tf.Tensor
    last_labels: tf.Tensor
    blank_scores: tf.Tensor  # The log probability of the paths that end in a blank.
    label_scores: tf.Tensor  # The log probability of the paths that end in a label.


def beam_decode(logits: tf.Tensor, steps: tf.Tensor, width: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Finds the most probable label sequence by prefix beam search, which sums over its paths.

    Args:
        logits: Logits with the shape (batch, time, classes + 1). The last class is the blank.
        steps: The number of valid time steps of each example.
        width: The number of prefixes to keep at each step.

    Returns:
        Int32 labels with the shape (batch, time), padded with -1, and their lengths.
    """
    batch_size, max_steps = tf.shape(logits)[0], tf.shape(logits)[1]
    padding_log_probs = tf.one_hot(logits.shape[-1] - 1, logits.shape[-1], 0.0, LOG_ZERO)
    log_probs = tf.nn.log_softmax(tf.cast(logits, tf.float32))
    is_step = _add_axis(create_length_mask(steps, max_steps))
    log_probs = tf.where(is_step, log_probs, padding_log_probs)
    initial_beams = _Beams(
        labels=tf.fill([batch_size, width, max_steps], _PADDING),
        lengths=tf.zeros([batch_size, width], tf.int32),
        last_labels=tf.fill([batch_size, width], _PADDING),
        blank_scores=tf.tile(tf.one_hot([0], width, 0.0, LOG_ZERO), [batch_size, 1]),
        label_scores=tf.fill([batch_size, width], LOG_ZERO),
    )

    def run_step(step: tf.Tensor, beams: _Beams) -> tuple[tf.Tensor, _Beams]:
        beams = _extend_beams(beams, tf.gather(log_probs, step, axis=1), width)
        # AutoGraph's replacement for `map` has no `strict` argument.
        pairs = zip(beams, initial_beams, strict=True)
        return step + 1, _Beams(*(tf.ensure_shape(value, start.shape) for value, start in pairs))

    _, beams = tf.while_loop(lambda step, _: step < max_steps, run_step, (0, initial_beams))
    return beams.labels[:, 0], beams.lengths[:, 0]


def edit_distance(
    predictions: tf.Tensor, prediction_lengths: tf.Tensor, labels: tf.Tensor, lengths: tf.Tensor
) -> tf.Tensor:
    """Computes the Levenshtein distance between each prediction and its label sequence.

    Args:
        predictions: Padded class indices with the shape (batch, maximum prediction length).
        prediction_lengths: The number of valid indices in each prediction.
        labels: Padded class indices with the shape (batch, maximum label length).
        lengths: The number of valid labels of each example.

    Returns:
        The minimum number of insertions, deletions and substitutions, with the shape (batch,).
    """
    predictions, labels = tf.cast(predictions, tf.int32), tf.cast(labels, tf.int32)
    prediction_lengths = tf.cast(prediction_lengths, tf.int32)
    columns = tf.range(tf.shape(labels)[1] + 1)
    infinity = tf.int32.max // 2
    insertion_costs = tf.where(columns[:, None] <= columns, columns - columns[:, None], infinity)
    labels = tf.pad(labels, [[0, 0], [1, 0]])
    max_length = tf.reduce_max(prediction_lengths)

    def compute_row(index: tf.Tensor, costs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        substitution_costs = tf.cast(tf.gather(predictions, [index], axis=1) != labels, tf.int32)
        row = tf.minimum(costs + 1, shift_right(costs, 1, infinity) + substitution_costs)
        row = tf.reduce_min(row[:, :, None] + insertion_costs, 1)
        row = tf.where(index < prediction_lengths[:, None], row, costs)
        return index + 1, tf.ensure_shape(row, costs.shape)

    first_row = tf.zeros_like(labels) + columns
    _, costs = tf.while_loop(lambda index, _: index < max_length, compute_row, (0, first_row))
    return select_per_row(costs, lengths)


def _extend_beams(beams: _Beams, log_probs: tf.Tensor, width: int) -> _Beams:
    """Keeps or extends each prefix by one class, and selects the `width` most probable results."""
    class_count = log_probs.shape[-1] - 1
    positions = tf.range(tf.shape(beams.labels)[-1])
    scores = _add_log_probs(beams.blank_scores, beams.label_scores)
    is_repeat = _add_axis(beams.last_labels) == tf.range(class_count)
    emissions = _add_axis(log_probs[:, :-1], 1)
    extensions = emissions + tf.where(is_repeat, _add_axis(beams.blank_scores), _add_axis(scores))
    repeat_scores = beams.label_scores + tf.reduce_max(tf.where(is_repeat, emissions, LOG_ZERO), -1)

    # An extension that equals another prefix in the beam is merged into that prefix.
    parents = tf.where(positions == _add_axis(beams.lengths) - 1, _PADDING, beams.labels)
    is_child = tf.reduce_all(_add_axis(beams.labels, 2) == _add_axis(parents, 1), -1)
    is_live_child = is_child & (_add_axis(scores, 1) > LOG_ZERO / 2)
    is_merged = _add_axis(is_live_child) & _add_axis(is_repeat, 1)
    merged_scores = tf.reduce_max(tf.where(is_merged, _add_axis(extensions, 2), LOG_ZERO), [1, 3])
    extensions = tf.where(tf.reduce_any(is_merged, 2), LOG_ZERO, extensions)
    extensions = tf.reshape(extensions, [-1, width * class_count])

    # The candidates are the `width` unchanged prefixes, followed by all extensions.
    label_scores = tf.concat([_add_log_probs(repeat_scores, merged_scores), extensions], 1)
    padding = [[0, 0], [0, width * class_count]]
    blank_scores = tf.pad(scores + log_probs[:, -1:], padding, constant_values=LOG_ZERO)
    indices = tf.math.top_k(_add_log_probs(blank_scores, label_scores), width).indices
    is_extension = indices >= width
    new_labels = (indices - width) % class_count
    sources = tf.where(is_extension, (indices - width) // class_count, indices)
    labels, lengths, last_labels = (tf.gather(field, sources, batch_dims=1) for field in beams[:3])
    is_new_position = _add_axis(is_extension) & (positions == _add_axis(lengths))
    return _Beams(
        tf.where(is_new_position, _add_axis(new_labels), labels),
        lengths + tf.cast(is_extension, tf.int32),
        tf.where(is_extension, new_labels, last_labels),
        tf.gather(blank_scores, indices, batch_dims=1),
        tf.gather(label_scores, indices, batch_dims=1),
    )


def _add_log_probs(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """Returns `log(exp(left) + exp(right))`."""
    maximum = tf.maximum(left, right)
    return maximum + tf.math.log(tf.exp(left - maximum) + tf.exp(right - maximum))


def _add_axis(tensor: tf.Tensor, axis: int = -1) -> tf.Tensor:
    """Inserts an axis. LiteRT cannot convert `tensor[..., None]` if several sizes are unknown."""
    return tf.expand_dims(tensor, axis)
