"""Tests the defaults that a generator inherits if it implements only `_create_batches`."""

import numpy as np
import pytest
import tensorflow as tf

from t2r import ModeKeys, T2RError
from t2r.batch.statistics import compute_training_statistics
from t2r.checking.check import check_config
from t2r.data import AbstractInputGenerator, Batches, fit_statistics
from t2r.data.splits import separate_train_and_eval_sets
from tests.fixtures.models import LinearModel, normalize_all

X = np.arange(30, dtype=np.float32).reshape(10, 3)  # Its column means are 13.5, 14.5 and 15.5.


class MinimalGenerator(AbstractInputGenerator):
    def __init__(self, x=X):
        super().__init__(batch_size=4)
        self._x = x

    def _create_batches(self, request):
        examples = tf.data.Dataset.from_tensor_slices(({"x": self._x}, {"y": X[:, :1]}))
        if request.is_endless:
            examples = examples.repeat().skip(request.start)
        return Batches(examples.batch(request.batch_size, drop_remainder=request.is_endless))


def replace_value(row_index, value):
    x = X.copy()
    x[row_index, 0] = value
    return x


@pytest.mark.parametrize(("host_index", "expected_rows"), [(0, [4, 5, 8, 9]), (1, [6, 7, 0, 1])])
def test_custom_generator_is_sharded_among_hosts(host_index, expected_rows):
    dataset = MinimalGenerator().create_dataset(
        LinearModel().preprocessor, ModeKeys.TRAIN, start_step=1, shard=(host_index, 2)
    )
    actual = np.concatenate([features.x for features, _ in dataset.take(2)])
    np.testing.assert_array_equal(actual, X[expected_rows])


@pytest.mark.parametrize(
    ("shard", "message"), [((2, 2), "host_index < host_count"), ((0, 3), "not divisible")]
)
def test_create_dataset_rejects_invalid_shard(shard, message):
    with pytest.raises(T2RError, match=message):
        MinimalGenerator().create_dataset(LinearModel().preprocessor, ModeKeys.TRAIN, shard=shard)


def test_custom_generator_provides_training_statistics():
    preprocessor = LinearModel(preprocessor_cls=normalize_all).preprocessor
    statistics = fit_statistics(preprocessor, MinimalGenerator())
    assert statistics["Normalize/features/x"]["mean"] == [13.5, 14.5, 15.5]


def test_custom_generator_supports_stats_command():
    statistics = compute_training_statistics(
        lambda: (LinearModel().preprocessor, MinimalGenerator())
    )
    assert statistics["features/x"]["mean"] == [13.5, 14.5, 15.5]


def test_check_reports_non_finite_example_of_custom_generator():
    report = check_config(LinearModel(), MinimalGenerator(replace_value(9, np.nan)))
    assert report.data == {"train": {"records": 10, "bad": 1}}
    assert report.problems == ["MinimalGenerator, example 9: features/x is not finite."]


def test_validate_data_stops_after_max_records():
    generator = MinimalGenerator(replace_value(9, np.nan))
    report = generator.validate_data(
        LinearModel().preprocessor, ModeKeys.TRAIN, 5, require_finite=True
    )
    assert (report.record_count, report.problems) == (8, [])


def test_validate_data_terminates_on_infinite_dataset():
    class InfiniteGenerator(MinimalGenerator):
        def _create_batches(self, request):
            batch = (
                {"x": np.zeros((50_000, 3), np.float32)},
                {"y": np.zeros((50_000, 1), np.float32)},
            )
            return Batches(tf.data.Dataset.from_tensors(batch).repeat())

    report = InfiniteGenerator().validate_data(LinearModel().preprocessor, ModeKeys.EVAL)
    assert (report.record_count, report.problems) == (100_000, [])


def test_validate_data_reports_spec_mismatch():
    report = MinimalGenerator(X[:, :2]).validate_data(LinearModel().preprocessor, ModeKeys.TRAIN)
    [problem] = report.problems
    assert "MinimalGenerator" in problem
    assert "features/x" in problem


def test_validate_data_returns_none_without_data_scan():
    generator = MinimalGenerator()
    generator.allows_data_scan = False
    assert generator.validate_data(LinearModel().preprocessor, ModeKeys.TRAIN) is None


@pytest.mark.parametrize(("offset", "is_duplicate"), [(0, True), (100, False)])
def test_split_check_detects_training_examples_of_custom_generator(caplog, offset, is_duplicate):
    eval_sets = {"validation": MinimalGenerator(X + offset)}
    separate_train_and_eval_sets(MinimalGenerator(), eval_sets, LinearModel().preprocessor)
    assert ("allow_training_data" in caplog.text) == is_duplicate


def test_get_step_spec_names_required_override():
    with pytest.raises(T2RError, match="MinimalGenerator .* 'x'. Override get_step_spec"):
        MinimalGenerator().get_step_spec("x")
