import numpy as np
import pytest

from t2r.data import ArrayInputGenerator
from t2r.models import BuiltModel
from t2r.training.bfloat16_rounding import find_rounding_errors
from tests.fixtures.models import LinearModel


def find_errors(x, y):
    preprocessor = BuiltModel(LinearModel(), "bfloat16").preprocessor
    return find_rounding_errors(preprocessor, ArrayInputGenerator({"x": x}, {"y": y}, 16))


@pytest.fixture
def idle_sensor_values():
    return np.random.default_rng(0).normal(0.65, 5e-4, (400, 3)).astype(np.float32)


def test_find_rounding_errors_reports_nearly_constant_feature(idle_sensor_values):
    errors = find_errors(idle_sensor_values, idle_sensor_values[:, :1] - 0.65)
    assert list(errors) == ["features/x"]


def test_find_rounding_errors_accepts_feature_that_varies_after_first_batches(idle_sensor_values):
    idle_sensor_values[300:] = -1.5
    assert find_errors(idle_sensor_values, idle_sensor_values[:, :1] - 0.65) == {}


def test_find_rounding_errors_requires_exact_integer_labels():
    errors = find_errors(np.zeros((2, 3)), [[0], [257]])
    assert "257 becomes 256" in errors["labels/y"]
