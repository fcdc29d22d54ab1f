"""Training data for the preprocessors that require statistics."""

import numpy as np
import tensorflow as tf

from t2r import ModeKeys
from t2r.data import ArrayInputGenerator, fit_statistics
from t2r.specs import ExtendedTensorSpec

_RNG = np.random.default_rng(0)
# The dimensions are skewed, far from zero, constant, and almost always 0.
VALUES = np.c_[
    _RNG.exponential(2, 5000), _RNG.normal(1000, 1, 5000), [0.1] * 5000, np.arange(5000) < 9
].astype(np.float32)


def fit_preprocessor(preprocessor_class, dtype=tf.float32, **options):
    preprocessor = preprocessor_class(lambda _: {"x": ExtendedTensorSpec([4], dtype)}, **options)
    fit_statistics(preprocessor, ArrayInputGenerator({"x": VALUES}, batch_size=512))
    return preprocessor


def preprocess_values(preprocessor, values=VALUES):
    features, _ = preprocessor.preprocess({"x": values}, None, ModeKeys.PREDICT)
    return features.x.numpy()
