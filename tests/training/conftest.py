"""Finished runs that several test modules share. A test must not modify a session fixture."""

import shutil

import pytest

from t2r.preprocessors import Normalize
from tests.training.helpers import create_sgd_model, run_constant_training, run_dropout_training


@pytest.fixture(scope="session")
def uninterrupted_run(tmp_path_factory):
    """The directory of `run_dropout_training`, and its result."""
    model_dir = tmp_path_factory.mktemp("uninterrupted")
    return model_dir, run_dropout_training(model_dir, export=False)


@pytest.fixture(scope="session")
def exported_run_template(tmp_path_factory):
    model_dir = tmp_path_factory.mktemp("exported")
    run_constant_training(model_dir, 3, eval_label=1.5, save_checkpoints_steps=1, export=True)
    return model_dir


@pytest.fixture
def exported_run(exported_run_template, tmp_path):
    """A private copy of a run that predicts 1, 1.5 and 1.75 at steps 1 to 3. Step 2 is the best."""
    return shutil.copytree(exported_run_template, tmp_path / "run")


@pytest.fixture(scope="session")
def normalized_run(tmp_path_factory):
    """The directory of a one-step run with feature statistics."""
    model_dir = tmp_path_factory.mktemp("normalized")
    run_constant_training(model_dir, 1, create_sgd_model(preprocessor_cls=Normalize), export=False)
    return model_dir
