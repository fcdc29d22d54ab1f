"""Normalize on constant, near-constant and rarely changing dimensions."""

import base64
import struct

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from t2r import ModeKeys
from t2r.data import fit_statistics
from t2r.preprocessors import Normalize
from t2r.preprocessors.statistics import Statistics
from t2r.specs import ExtendedTensorSpec as Spec

RNG = np.random.default_rng(0)
SIGNAL, NOISE = RNG.uniform(-1, 1, 2000), RNG.normal(size=2000)
IS_CLOSED = np.arange(2000) % 200 == 0
METHODS = ["mean_std", "quantile"]


class FittedNormalize:
    """Normalizes `columns` as a feature or as a label."""

    def __init__(self, columns, method, group="features", dtype=tf.float32):
        self.values = np.column_stack(columns).astype(dtype.as_numpy_dtype)
        self.group = group
        specs = {"x": Spec(len(columns), dtype)}
        self.step = Normalize(lambda _: specs, lambda _: specs, [f"{group}/x"], method)
        statistics = Statistics(len(columns))
        statistics.add(self.values)
        fit_statistics(self.step, None, {f"Normalize/{group}/x": statistics.to_json()})

    def normalize_values(self, values):
        batch = {"x": np.asarray(values, self.values.dtype)}
        features, labels = self.step.preprocess(batch, batch, ModeKeys.EVAL)
        return (features if self.group == "features" else labels).x.numpy()

    def denormalize_values(self, values):
        values = np.asarray(values, self.values.dtype)
        return self.step.inverse(f"{self.group}/x", values).numpy()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("columns", "query"),
    [
        ([SIGNAL, 1.57 + 1e-5 * NOISE], [0, 1.58]),
        ([1570 + 0.01 * NOISE], [1580]),
        ([500 * SIGNAL, 0.01 * NOISE], [0, -10]),
        ([1e-5 * NOISE], [0.01]),
        ([500 * SIGNAL, 0 * NOISE], [0, 50]),
    ],
    ids=["radians", "milliradians", "zero_in_millimeters", "zero_alone", "constant"],
)
def test_stationary_feature_is_compressed_outside_training_range(columns, query, method):
    normalizer = FittedNormalize(columns, method)
    outputs = normalizer.normalize_values([query])
    assert np.abs(outputs).max() < 5  # The noise itself spans about 3.5 standard deviations.
    np.testing.assert_allclose(normalizer.denormalize_values(outputs), [query], 1e-5, 1e-4)


@pytest.mark.parametrize("scale", [1e-3, 1e-7])
def test_small_signal_keeps_its_full_scale(scale):
    normalizer = FittedNormalize([100 * NOISE, scale * SIGNAL, scale * (500 + SIGNAL)], "mean_std")
    expected = (SIGNAL - SIGNAL.mean()) / SIGNAL.std()
    np.testing.assert_allclose(
        normalizer.normalize_values(normalizer.values).T[1:], [expected] * 2, atol=1e-3
    )


def test_ordinary_feature_extrapolates_linearly():
    normalizer = FittedNormalize([0.5 + 1e-3 * SIGNAL], "mean_std")
    expected = (10 - SIGNAL.mean()) / SIGNAL.std()
    assert normalizer.normalize_values([[0.51]]).item() == pytest.approx(expected, 1e-3)


def test_format_1_entry_keeps_its_linear_scaling():
    single_value_digest = struct.pack("<BBBHB2xd", 1, 1, 20, 100, 0b10, 1.57)
    entry = {"count": 9, "mean": [1.57], "std": [1e-5], "min": [1.56997], "max": [1.57003]}
    entry["sketches"] = [base64.b64encode(single_value_digest).decode()]
    normalizer = FittedNormalize([SIGNAL], "mean_std")
    fit_statistics(normalizer.step, None, {"Normalize/features/x": entry})
    assert normalizer.normalize_values([[1.58]]).item() == pytest.approx(1000, 1e-3)


@pytest.mark.parametrize("group", ["features", "labels"])
def test_noisy_gripper_is_scaled_by_its_range(group):
    normalizer = FittedNormalize([NOISE, np.where(IS_CLOSED, 1, 1e-5 * NOISE)], "quantile", group)
    expected = np.where(IS_CLOSED, 1, -1)
    np.testing.assert_allclose(
        normalizer.normalize_values(normalizer.values)[:, 1], expected, atol=1e-3
    )


@pytest.mark.parametrize("group", ["features", "labels"])
@pytest.mark.parametrize("outlier", [100, -1e5])
def test_quantile_scaling_compresses_only_outliers(outlier, group):
    normalizer = FittedNormalize([np.where(IS_CLOSED, outlier, SIGNAL)], "quantile", group)
    outputs = normalizer.normalize_values(normalizer.values)
    expected = np.where(IS_CLOSED, 3 * np.sign(outlier), SIGNAL)
    np.testing.assert_allclose(outputs[:, 0], expected, atol=0.05)
    np.testing.assert_allclose(
        normalizer.denormalize_values(outputs), normalizer.values, 1e-5, 1e-6
    )


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [tf.float32, tf.float64])
def test_constant_label_is_restored_exactly(method, dtype):
    normalizer = FittedNormalize([SIGNAL, 0 * NOISE + 0.1, 0 * NOISE], method, "labels", dtype)
    assert (
        normalizer.denormalize_values([[0, 0.49, -7]])[0, 1:].tolist()
        == normalizer.values[0, 1:].tolist()
    )


@given(
    st.lists(st.tuples(st.integers(-3, 3), st.integers(-8, 3), st.integers(0, 6)), max_size=2),
    st.sampled_from(METHODS),
)
def test_feature_scaling_is_increasing_and_invertible(exponents, method):
    columns = [
        10.0**mean + 10.0**std * (NOISE + 10.0**outlier * IS_CLOSED)
        for mean, std, outlier in exponents
    ]
    normalizer = FittedNormalize([SIGNAL, *columns], method, dtype=tf.float64)
    queries = np.sort(np.r_[normalizer.values[:50], np.outer(NOISE[:50], normalizer.values[0])], 0)
    outputs = normalizer.normalize_values(queries)
    assert (np.diff(outputs, axis=0) >= 0).all()
    np.testing.assert_allclose(normalizer.denormalize_values(outputs), queries, 1e-6, 1e-8)
    if method == "quantile":
        assert np.abs(normalizer.normalize_values(normalizer.values)).max() <= 10
