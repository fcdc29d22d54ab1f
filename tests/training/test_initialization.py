import logging

import keras
import numpy as np
import pytest
from keras import layers

from t2r import T2RError
from t2r.export import export_model
from t2r.training import eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    create_mlp,
    read_checkpoint_arrays,
)
from tests.training.helpers import (
    create_constant_generator,
    create_sgd_model,
    list_saved_steps,
    run_constant_training,
    run_training,
)


@pytest.fixture(scope="module")
def mlp_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("mlp")
    run_training(model_dir, 5, LinearModel(create_mlp()))
    return model_dir


def create_relu_model():
    return create_sgd_model(net=layers.Dense(1, "relu"))


def test_resume_rejects_other_variables_and_keeps_metrics(mlp_run):
    original_metrics = (mlp_run / "metrics.jsonl").read_text()
    with pytest.raises(T2RError) as error_info:
        run_training(mlp_run, 8, LinearModel(keras.Sequential([layers.Dense(1)])))
    error_info.match(r"net/0/kernel: the model has float32 \(3, 1\), .* float32 \(3, 8\)")
    error_info.match("net/1/bias: the model has no")
    assert (mlp_run / "metrics.jsonl").read_text() == original_metrics


def test_resume_rejects_other_settings(exported_run):
    with pytest.raises(T2RError, match="trained with other settings"):
        run_constant_training(exported_run, 9, create_relu_model())
    assert list_saved_steps(exported_run) == [1, 2, 3]


@pytest.mark.parametrize("entry_point", [export_model, eval_model])
def test_restore_rejects_other_settings(exported_run, entry_point):
    with pytest.raises(T2RError, match='activation: "linear" -> "relu"'):
        entry_point(create_relu_model(), create_constant_generator(), exported_run)


def test_warm_start_loads_matching_variables_and_logs_others(tmp_path, caplog, mlp_run):
    network = keras.Sequential([layers.Dense(8), layers.Dense(2), layers.Dense(1)])
    model = create_sgd_model(0.0, net=network, warm_start_from=mlp_run)
    with caplog.at_level(logging.INFO, "absl"):
        assert run_training(tmp_path, 1, model)["step"] == 1
    actual, expected = (
        read_checkpoint_arrays(path)["model/net/0/kernel"] for path in (tmp_path, mlp_run)
    )
    np.testing.assert_array_equal(actual, expected)
    assert "2 of 6 variables match" in caplog.text
    assert "net/1/kernel: float32 (8, 2), was float32 (8, 1)" in caplog.text
    assert "net/2/bias" in caplog.text


def test_warm_start_rejects_checkpoint_without_matching_variables(tmp_path, mlp_run):
    with pytest.raises(T2RError, match="0 of 2 variables match"):
        run_training(tmp_path, 1, LinearModel(warm_start_from=mlp_run))


def test_keras_normalization_layer_uses_restored_statistics(tmp_path):
    def create_model(x_offset, **options):
        normalization = layers.Normalization()
        normalization.adapt(create_linear_data()[0] + x_offset)
        return create_sgd_model(
            0.0, net=keras.Sequential([normalization, layers.Dense(1)]), **options
        )

    generator = create_linear_generator()
    source_dir = tmp_path / "source"
    expected = run_training(source_dir, 1, create_model(0), generator, generator)["eval"]["eval"]
    warm_start_model = create_model(50, warm_start_from=source_dir)
    for result in (
        eval_model(create_model(50), generator, source_dir),
        run_training(source_dir, 2, create_model(50), generator, generator),
        run_training(tmp_path / "target", 1, warm_start_model, generator, generator),
    ):
        assert result["eval"]["eval"]["loss"] == pytest.approx(expected["loss"])
