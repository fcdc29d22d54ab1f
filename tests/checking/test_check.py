import functools

import keras
import pytest

from t2r.checking import check_config
from t2r.data import ArrayInputGenerator, DefaultRandomInputGenerator
from t2r.preprocessors import TPUPreprocessorWrapper
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    normalize_all,
)


@pytest.fixture(scope="module")
def tpu_report():
    model = LinearModel(create_mlp(keras.layers.BatchNormalization(), keras.layers.Dropout(0.1)))
    generator = DefaultRandomInputGenerator(16)
    return check_config(model, generator, generator, "tpu")


def test_check_config_accepts_valid_model(tpu_report):
    assert tpu_report.problems == []


def test_check_config_counts_parameters(tpu_report):
    assert tpu_report.parameters == 32 + 16 + 9  # Dense, batch norm and output layer.


def test_check_config_counts_bytes_per_step(tpu_report):
    assert tpu_report.bytes_per_step == 16 * (3 * 2 + 4)  # bfloat16 features, float32 labels.


def test_check_config_lists_specs_of_each_stage(tpu_report):
    assert "float32" in tpu_report.specs["as read"]["features/x"]
    assert "bfloat16" in tpu_report.specs["after step 2, TPUPreprocessorWrapper"]["features/x"]


def test_check_config_reports_indivisible_batch_size():
    (problem,) = check_config(
        LinearModel(), create_linear_generator(64, 12), device_type="tpu"
    ).problems
    assert "12" in problem
    assert "8" in problem


class Bfloat16LabelModel(LinearModel):
    """Has its own TPUPreprocessorWrapper, which also casts the labels."""

    @functools.cached_property
    def preprocessor(self):
        return TPUPreprocessorWrapper(super().preprocessor)


def find_problems_with_large_labels(model):
    x, y = create_linear_data()
    generator = ArrayInputGenerator({"x": x}, {"y": y + 1000}, 16)
    return check_config(model, generator, precision="bfloat16").problems


def test_check_config_reports_labels_rounded_by_custom_wrapper():
    (problem,) = find_problems_with_large_labels(Bfloat16LabelModel())
    assert "round" in problem
    assert "labels/y" in problem


def test_check_config_accepts_large_labels_if_normalized():
    assert find_problems_with_large_labels(Bfloat16LabelModel(preprocessor_cls=normalize_all)) == []


def test_check_config_accepts_large_labels_with_default_wrapper():
    assert find_problems_with_large_labels(LinearModel()) == []
