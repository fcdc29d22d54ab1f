"""Meta-training with MAMLModel."""

import numpy as np
import pytest
from keras import layers

from t2r.cli.config import Config
from t2r.models import MAMLModel
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    assert_same_state,
    create_mlp,
    create_sgd_fn,
    normalize_all,
    read_checkpoint_arrays,
)
from tests.fixtures.tasks import create_task_generator
from tests.training.helpers import run_training


def run_meta_training(model_dir, step_count, model, **options):
    options = {"jit_compile": False} | options
    return run_training(model_dir, step_count, model, create_task_generator(), **options)["train"]


def create_maml_model(middle_layer):
    options = {"create_optimizer_fn": create_sgd_fn(0.02), "preprocessor_cls": normalize_all}
    base_model = LinearModel(create_mlp(middle_layer), **options)
    return MAMLModel(base_model, 3, 2, inner_learning_rate=0.05, learn_inner_rates=True)


def run_batch_norm_training(model_dir, **options):
    model = create_maml_model(layers.BatchNormalization())
    return run_meta_training(model_dir, 4, model, **options)["loss"]


@pytest.fixture(scope="module")
def single_device_run(tmp_path_factory):
    """The directory and the final loss of `run_batch_norm_training`."""
    model_dir = tmp_path_factory.mktemp("single_device")
    return model_dir, run_batch_norm_training(model_dir)


@pytest.mark.exhaustive
def test_maml_training_is_invariant_to_replica_count(tmp_path, single_device_run):
    model_dir, expected_loss = single_device_run
    assert run_batch_norm_training(tmp_path, num_replicas=2) == pytest.approx(expected_loss, 1e-4)
    assert_same_state(model_dir, tmp_path, 1e-4)


@pytest.mark.exhaustive
def test_maml_training_in_bfloat16_approximates_float32(tmp_path, single_device_run):
    loss = run_batch_norm_training(tmp_path, precision="bfloat16")
    assert 0 < abs(loss / single_device_run[1] - 1) < 0.1


def test_maml_training_resumes_exactly_with_dropout(tmp_path):
    for name, step_count in [("uninterrupted", 5), ("resumed", 2), ("resumed", 5)]:
        run_meta_training(tmp_path / name, step_count, create_maml_model(layers.Dropout(0.3)))
    assert_same_state(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_maml_training_warm_starts_from_base_model_run(tmp_path):
    run_training(tmp_path / "base", 3, jit_compile=False)
    model = MAMLModel(
        LinearModel(), warm_start_from=tmp_path / "base", create_optimizer_fn=create_sgd_fn(0.0)
    )
    run_meta_training(tmp_path / "meta", 1, model)
    expected, actual = (
        read_checkpoint_arrays(tmp_path / name)["model/net/kernel"] for name in ("base", "meta")
    )
    assert expected.all()
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "bindings", "min_loss_ratio"),
    [
        ("sinusoid", ["STEPS = 2000", "MAMLModel.num_eval_inner_steps = 2"], 3),
        ("pose", ["STEPS = 120", "record_pose_tasks.tasks = 40"], 5),
    ],
)
def test_maml_config_learns_to_adapt(tmp_path, name, bindings, min_loss_ratio):
    Config([f"configs/maml_{name}.gin"], bindings, str(tmp_path))
    row = train_eval_model()["eval"]["eval"]
    assert min_loss_ratio * row["loss"] < row["loss_after_0"]
