import gin
import keras
import pytest

from t2r import T2RError
from t2r.preprocessors import Normalize
from tests.fixtures.models import LinearModel, read_checkpoint_arrays
from tests.training.helpers import (
    create_constant_generator,
    create_sgd_model,
    run_constant_training,
    run_dropout_training,
)


@pytest.mark.parametrize(
    ("create_options", "change"),
    [
        (lambda: {"model": create_sgd_model(0.5)}, "learning_rate: 0.25 -> 0.5"),
        (lambda: {"generator": create_constant_generator(3)}, "data differs"),
    ],
)
def test_finished_run_rejects_changes_without_effect(exported_run, create_options, change):
    config = "train_eval_model.seed = 0  # Original."
    (exported_run / "operative_config.gin").write_text(config)
    with pytest.raises(T2RError, match=f"(?s)finished at step 3.*raise max_train_steps.*{change}"):
        run_constant_training(exported_run, 3, **create_options())
    assert (exported_run / "operative_config.gin").read_text() == config


@pytest.mark.parametrize("x_scale", [1000, 0.001])
def test_resume_rejects_data_in_other_units(normalized_run, x_scale):
    model = create_sgd_model(preprocessor_cls=Normalize)
    with pytest.raises(T2RError, match="statistics do not match"):
        run_constant_training(normalized_run, 2, model, create_constant_generator(x_scale=x_scale))


def test_resume_logs_and_applies_changed_learning_rate(tmp_path, caplog):
    for step_count, learning_rate in ((4, 0.1), (8, 0.0)):
        gin.bind_parameter("Adam.learning_rate", learning_rate)
        run_dropout_training(tmp_path, step_count, LinearModel())
    assert "Adam.learning_rate: 0.1 -> 0.0" in caplog.text
    old_bias, new_bias = (
        read_checkpoint_arrays(tmp_path / f"checkpoints/ckpt-{step}")["model/net/bias"]
        for step in (4, 8)
    )
    assert old_bias == new_bias != 0


def test_resume_accepts_schedule_without_config(tmp_path):
    class ConstantSchedule(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return keras.ops.convert_to_tensor(0.25)

    for step_count in (1, 2):
        run_constant_training(tmp_path, step_count, create_sgd_model(ConstantSchedule()))
    assert read_checkpoint_arrays(tmp_path)["model/net/bias"] == pytest.approx(1.5)
