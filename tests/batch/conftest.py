"""Fixtures for the tests of batch jobs."""

import gin
import keras
import numpy as np
import pytest

from t2r.batch import conversion, statistics
from t2r.preprocessors import Normalize
from t2r.training import train_eval_model
from tests.batch.fakes import LINEAR_WEIGHTS, CountingRunner
from tests.fixtures.models import LinearModel, create_linear_generator, create_sgd_fn


@pytest.fixture(scope="session")
def linear_run(tmp_path_factory):
    """A run whose export computes `normalize_inputs(x) @ LINEAR_WEIGHTS`."""
    model_dir = tmp_path_factory.mktemp("linear")
    kernel = keras.initializers.Constant(np.float32(LINEAR_WEIGHTS))
    model = LinearModel(
        keras.layers.Dense(1, kernel_initializer=kernel),
        preprocessor_cls=Normalize,
        create_optimizer_fn=create_sgd_fn(0.0),
    )
    train_eval_model(model, create_linear_generator(), None, 1, model_dir=model_dir, export=True)
    gin.clear_config()
    return model_dir


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def small_partitions(monkeypatch):
    """Makes each file, and each 200 steps of episodes, a partition."""
    monkeypatch.setattr(statistics, "_MIN_PARTITION_BYTES", 1)
    monkeypatch.setattr(statistics, "_MIN_PARTITION_STEPS", 200)
    monkeypatch.setattr(conversion, "_MIN_PARTITION_STEPS", 200)


@pytest.fixture
def counting_runner():
    return CountingRunner()
