"""Moments and quantile sketches, against NumPy's exact values."""

import base64
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r import T2RError
from t2r.data import fit_statistics, fitting
from t2r.preprocessors import Normalize
from t2r.preprocessors.statistics import Statistics
from t2r.specs import ExtendedTensorSpec

RANKS = np.linspace(0, 1, 201)
RNG = np.random.default_rng(0)
# The dimensions are skewed, far from zero, sorted, and tiny.
VALUES = np.column_stack(
    [
        RNG.lognormal(0, 2, 20_000),
        RNG.normal(1000, 1, 20_000),
        np.arange(20_000),
        RNG.normal(0, 1e-20, 20_000),
    ]
)


def compute_statistics(*batches):
    statistics = Statistics(batches[0].shape[1])
    for batch in batches:
        statistics.add(batch)
    return statistics


def copy_through_json(statistics):
    return Statistics.from_json(json.loads(json.dumps(statistics.to_json())))


def assert_statistics_match(statistics, values):
    assert statistics.count == len(values)
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(statistics, name), getattr(values, name)(0), 1e-9)
    for column, estimates in zip(
        np.sort(values.T), statistics.estimate_quantiles(RANKS).T, strict=True
    ):
        actual_ranks = np.searchsorted(column, estimates) / len(values)
        np.testing.assert_allclose(actual_ranks, RANKS, atol=0.005)


@given(st.lists(st.integers(1, len(VALUES) - 1), max_size=6, unique=True))
def test_merged_partitions_summarize_all_values(boundaries):
    total = Statistics(4)
    for partition in np.split(VALUES, sorted(boundaries)):
        total.merge(copy_through_json(compute_statistics(partition)))
    assert_statistics_match(total, VALUES)


def test_many_small_batches_stay_accurate():
    assert_statistics_match(compute_statistics(*np.split(VALUES, 1000)), VALUES)


@given(st.lists(st.floats(-1e30, 1e30), min_size=1, max_size=30), st.integers(1, 50))
def test_quantiles_ascend_from_the_minimum_to_the_maximum(values, repeat_count):
    estimates = compute_statistics(np.tile(values, repeat_count)[:, None]).estimate_quantiles(
        RANKS
    )[:, 0]
    assert (estimates[0], estimates[-1]) == (min(values), max(values))
    assert (np.diff(estimates) >= -1e-12 * np.abs(estimates[1:])).all()


def test_quantiles_are_exact_for_small_input():
    expected = np.quantile(VALUES[:50], RANKS, 0, method="hazen")
    np.testing.assert_allclose(
        compute_statistics(VALUES[:50]).estimate_quantiles(RANKS[2:-2]), expected[2:-2], 1e-9
    )


def test_constant_and_binary_dimensions_keep_their_values():
    values = np.column_stack([np.full(9000, 0.1), np.arange(9000) % 3 == 0])
    assert compute_statistics(values).estimate_quantiles([0.01, 0.6, 0.7]).tolist() == [
        [0.1, 0],
        [0.1, 0],
        [0.1, 1],
    ]


def test_serialization_preserves_quantiles():
    statistics = compute_statistics(VALUES)
    for statistics_copy in (copy_through_json(statistics), pickle.loads(pickle.dumps(statistics))):
        np.testing.assert_array_equal(
            statistics_copy.estimate_quantiles(RANKS), statistics.estimate_quantiles(RANKS)
        )


def test_stored_size_is_bounded():
    statistics = compute_statistics(*RNG.normal(size=(10, 100_000, 1)))
    assert len(json.dumps(statistics.to_json())) < 10_000


@pytest.mark.parametrize(
    "change",
    [
        {"centroids": ["not base64"]},
        {"centroids": [base64.b64encode(bytes(24)).decode()]},
        {"centroids": [""]},
        {"centroids": []},
        {"sketches": [base64.b64encode(bytes(32)).decode()]},
        {"min": [0, 0]},
        {"mean": [None]},
        {"max": [float("nan")]},
        {"std": ["n/a"]},
    ],
)
def test_corrupt_entry_is_rejected_by_name(change):
    preprocessor = Normalize(lambda _: {"x": ExtendedTensorSpec(1)}, method="quantile")
    entry = compute_statistics(VALUES[:9, :1]).to_json()
    assert fit_statistics(preprocessor, None, {"Normalize/features/x": entry})
    with pytest.raises(T2RError, match="'Normalize/features/x'"):
        fit_statistics(preprocessor, None, {"Normalize/features/x": entry | change})


@pytest.mark.parametrize("version", [fitting.FORMAT_VERSION + 1, str(fitting.FORMAT_VERSION + 1)])
def test_newer_format_is_rejected(tmp_path, version):
    path = tmp_path / "statistics.json"
    path.write_text(json.dumps({"format_version": version, "statistics": {}}))
    with pytest.raises(T2RError, match="version"):
        fitting.read_statistics(path)
