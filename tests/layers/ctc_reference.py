"""Brute-force CTC for two classes and a blank, and logits to apply it to."""

import collections
import itertools

import numpy as np

BLANK = 2
LOGITS = np.float32(np.random.default_rng(0).normal(0, 1.5, (30, 5, 3)))
STEP_COUNTS = np.arange(30) % 6
UNPADDED_LOGITS = [logits[:steps] for logits, steps in zip(LOGITS, STEP_COUNTS, strict=True)]


def collapse_path(path):
    """Merges repeats and removes blanks."""
    return tuple(int(symbol) for symbol, _ in itertools.groupby(path) if symbol != BLANK)


def compute_label_probabilities(logits):
    """Returns the probability of each label sequence, by enumerating all paths."""
    step_probabilities = np.exp(np.float64(logits))
    step_probabilities /= step_probabilities.sum(-1, keepdims=True)
    probabilities = collections.Counter()
    for path in itertools.product(range(3), repeat=len(logits)):
        factors = [step_probabilities[step, symbol] for step, symbol in enumerate(path)]
        probabilities[collapse_path(path)] += np.prod(factors)
    return probabilities
