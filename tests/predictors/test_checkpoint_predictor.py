import shutil

import keras
import numpy as np
import pytest

from t2r.data import ArrayInputGenerator
from t2r.predictors import CheckpointPredictor
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_sgd_fn,
    normalize_all,
    read_checkpoint_arrays,
)

X, Y = create_linear_data()
DATASETS = {"first": (X, Y), "second": (10 * X + 5, -100 * Y)}


def create_model():
    return LinearModel(preprocessor_cls=normalize_all, create_optimizer_fn=create_sgd_fn())


def train_model(model, name, step_count, model_dir, **options):
    x, y = DATASETS[name]
    generator = ArrayInputGenerator({"x": x}, {"y": y}, 16)
    train_eval_model(model, generator, None, step_count, model_dir=model_dir, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs with different weights and statistics. The second has the lower step."""
    directory = tmp_path_factory.mktemp("runs")
    train_model(create_model(), "first", 5, directory / "first")
    train_model(create_model(), "second", 3, directory / "second")
    return directory


def assert_predicts_like_run(predictor, runs, name):
    x, y = DATASETS[name]
    arrays = read_checkpoint_arrays(runs / name)
    normalized_output = (X - x.mean(0)) / x.std(0) @ arrays["model/net/kernel"] + arrays[
        "model/net/bias"
    ]
    expected = normalized_output * y.std() + y.mean()
    np.testing.assert_allclose(predictor.predict({"x": X})["y"], expected, 1e-4, 1e-3)


def test_predictors_on_one_model_are_independent(runs):
    model = create_model()
    predictors = {name: CheckpointPredictor(model, runs / name) for name in DATASETS}
    for name, predictor in predictors.items():
        assert_predicts_like_run(predictor, runs, name)


@pytest.mark.parametrize("replica_count", [1, pytest.param(2, marks=pytest.mark.exhaustive)])
def test_predictor_and_trainer_on_one_model_are_independent(runs, tmp_path, replica_count):
    model = create_model()
    train_model(model, "first", 2, tmp_path, num_replicas=replica_count)
    predictor = CheckpointPredictor(model, runs / "second")
    np.testing.assert_array_equal(
        model.net.kernel, read_checkpoint_arrays(tmp_path)["model/net/kernel"]
    )
    statistics = model.preprocessor.statistics["features/x"]
    np.testing.assert_allclose(statistics.mean, X.mean(0), atol=1e-5)
    model.net.kernel.assign(keras.ops.zeros((3, 1)))
    assert_predicts_like_run(predictor, runs, "second")


def test_restore_follows_changed_symlink(runs, tmp_path):
    link = tmp_path / "current"
    link.symlink_to(runs / "first")
    predictor = CheckpointPredictor(create_model(), link)
    link.unlink()
    link.symlink_to(runs / "second")
    assert (predictor.restore(), predictor.restore(), predictor.global_step) == (True, False, 3)
    assert_predicts_like_run(predictor, runs, "second")


def test_restore_detects_checkpoint_overwritten_in_place(runs, tmp_path):
    shutil.copytree(runs / "second", tmp_path / "copy")
    predictor = CheckpointPredictor(create_model(), tmp_path / "copy")
    for path in runs.glob("first/checkpoints/ckpt-5.*"):
        shutil.copy2(path, tmp_path / f"copy/checkpoints/ckpt-3{path.suffix}")
    assert predictor.restore()
    assert_predicts_like_run(predictor, runs, "first")


def test_predictor_leaves_unbuilt_model_without_checkpoint_state(runs):
    model = create_model()
    CheckpointPredictor(model, runs / "first")
    assert not model.net.kernel.numpy().any()
    assert model.preprocessor.statistics == {}
