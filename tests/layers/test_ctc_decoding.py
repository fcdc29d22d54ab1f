import collections
import functools
import itertools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r.layers.ctc_decoding import beam_decode, edit_distance, greedy_decode
from tests.layers.ctc_reference import (
    LOGITS,
    STEP_COUNTS,
    UNPADDED_LOGITS,
    collapse_path,
    compute_label_probabilities,
)

LABEL_SEQUENCES = st.lists(st.integers(0, 2), max_size=6).map(tuple)


def remove_padding(labels, lengths):
    rows = zip(labels.numpy().tolist(), lengths.numpy(), strict=True)
    return [tuple(row[:length]) for row, length in rows]


def run_reference_beam_search(logits, width):
    beams = {(): (1.0, 0.0)}  # The weights of the paths that end in a blank and in a label.
    for *class_weights, blank_weight in np.exp(np.float64(logits)):
        candidates = collections.defaultdict(lambda: np.zeros(2))
        for prefix, (blank_score, label_score) in beams.items():
            candidates[prefix][0] += (blank_score + label_score) * blank_weight
            for label, weight in enumerate(class_weights):
                is_repeat = prefix[-1:] == (label,)
                candidates[prefix if is_repeat else (*prefix, label)][1] += label_score * weight
                candidates[(*prefix, label)][1] += blank_score * weight
        beams = dict(sorted(candidates.items(), key=lambda item: -item[1].sum())[:width])
    return next(iter(beams))


@functools.cache
def count_edits(source, target):
    if not (source and target):
        return len(source + target)
    return min(
        count_edits(source[1:], target) + 1,
        count_edits(source, target[1:]) + 1,
        count_edits(source[1:], target[1:]) + (source[0] != target[0]),
    )


def test_greedy_decode_collapses_most_probable_path():
    labels, lengths = greedy_decode(LOGITS, STEP_COUNTS)
    expected = [collapse_path(logits.argmax(-1)) for logits in UNPADDED_LOGITS]
    assert remove_padding(labels, lengths) == expected
    np.testing.assert_array_equal(np.sum(labels.numpy() >= 0, 1), lengths)


def test_beam_decode_with_large_width_finds_most_probable_labels():
    distributions = map(compute_label_probabilities, UNPADDED_LOGITS)
    expected = [max(probabilities, key=probabilities.get) for probabilities in distributions]
    assert remove_padding(*beam_decode(LOGITS, STEP_COUNTS, 64)) == expected
    assert remove_padding(*greedy_decode(LOGITS, STEP_COUNTS)) != expected


def test_beam_decode_with_small_width_matches_reference():
    batch = np.float32(np.random.default_rng(0).normal(size=(20, 15, 4)))
    decode_logits = tf.function(beam_decode, autograph=False, jit_compile=True)
    expected = [run_reference_beam_search(logits, 3) for logits in batch]
    assert remove_padding(*decode_logits(batch, np.full(20, 15), 3)) == expected


@given(st.lists(st.tuples(LABEL_SEQUENCES, LABEL_SEQUENCES), min_size=1, max_size=4))
def test_edit_distance_matches_recursive_definition(pairs):
    sources, targets = (tf.ragged.constant(rows, tf.int32, 1) for rows in zip(*pairs, strict=True))
    distances = edit_distance(
        sources.to_tensor(), sources.row_lengths(), targets.to_tensor(), targets.row_lengths()
    )
    assert distances.numpy().tolist() == list(itertools.starmap(count_edits, pairs))


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (greedy_decode, (LOGITS, STEP_COUNTS)),
        (beam_decode, (LOGITS, STEP_COUNTS, 3)),
        (edit_distance, ([[0, 1, 1]], [3], [[1, 0]], [2])),
    ],
)
def test_decoding_functions_support_autograph(function, arguments):
    arguments = [value if isinstance(value, int) else tf.constant(value) for value in arguments]
    expected = function(*arguments)
    tf.nest.map_structure(
        np.testing.assert_array_equal, tf.function(function)(*arguments), expected
    )
