import itertools

import numpy as np
import pytest

from t2r import T2RError
from t2r.data import ArrayInputGenerator
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_linear_generator,
    read_metrics,
)
from tests.training.helpers import (
    create_sgd_model,
    list_saved_steps,
    read_linear_weights,
    run_training,
    simulate_gradient_descent,
)


@pytest.fixture(scope="module", params=itertools.product([False, True], [None, 5, 100]), ids=str)
def full_batch_run(request, tmp_path_factory):
    """The directory and the result of 13 steps, for each (jit_compile, iterations_per_loop)."""
    model_dir = tmp_path_factory.mktemp("full_batch")
    options = dict(zip(("jit_compile", "iterations_per_loop"), request.param, strict=True))
    generator = create_linear_generator(64, 64)
    return model_dir, run_training(model_dir, 13, create_sgd_model(0.02), generator, **options)


def test_train_loop_runs_exact_step_count(full_batch_run):
    model_dir, result = full_batch_run
    weights_by_step, _ = simulate_gradient_descent([0.02] * 13)
    np.testing.assert_allclose(read_linear_weights(model_dir), weights_by_step[-1], 1e-5)
    assert result["step"] == read_metrics(model_dir, "train")[-1]["step"] == 13


def test_train_loop_averages_loss_since_previous_row(full_batch_run):
    _, losses = simulate_gradient_descent([0.02] * 13)
    previous_step = 0
    for row in read_metrics(full_batch_run[0], "train"):
        assert row["loss"] == pytest.approx(np.mean(losses[previous_step : row["step"]]), 1e-5)
        previous_step = row["step"]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_non_finite_loss_error_names_step_and_last_checkpoint(tmp_path, jit_compile):
    x, y = create_linear_data(12)
    y[5] = np.nan
    generator = ArrayInputGenerator({"x": x}, {"y": y}, 1)
    batches = generator.create_dataset(LinearModel().preprocessor, "train", 1).take(12)
    failed_step = 1 + int(np.argmax([np.isnan(labels.y[0, 0]) for _, labels in batches]))
    assert failed_step > 3
    saved_step = (failed_step - 1) // 3 * 3
    options = {"jit_compile": jit_compile, "save_checkpoints_steps": 3, "iterations_per_loop": 3}
    with pytest.raises(
        T2RError, match=rf"not finite at step {failed_step}\. .*ckpt-{saved_step}\."
    ):
        run_training(tmp_path, 12, generator=generator, seed=1, **options)
    assert list_saved_steps(tmp_path)[-1] == saved_step
