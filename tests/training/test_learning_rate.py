import keras
import numpy as np
import pytest

from t2r import T2RError
from tests.fixtures.models import read_metrics
from tests.training.helpers import create_sgd_model, run_constant_training


def create_cosine_decay_model():
    return create_sgd_model(keras.optimizers.schedules.CosineDecay(0.2, 4))


@pytest.fixture(scope="module")
def decayed_run(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("decayed")
    run_constant_training(model_dir, 4, create_cosine_decay_model())
    return model_dir


def test_learning_rate_of_each_update_is_logged(decayed_run):
    expected = 0.1 * (1 + np.cos(np.pi * np.arange(4) / 4))
    actual = [row["learning_rate"] for row in read_metrics(decayed_run, "train")]
    assert actual == pytest.approx(expected)


def test_schedule_that_reaches_zero_early_is_rejected(decayed_run):
    with pytest.raises(T2RError, match="decays to 0 before max_train_steps=8"):
        run_constant_training(decayed_run, 8, create_cosine_decay_model())
