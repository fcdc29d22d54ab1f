"""Runs the same checks on every shipped config and model."""

import sys
from pathlib import Path

import pytest

from t2r import ModeKeys
from t2r.checking import check_config
from t2r.cli.config import Config
from t2r.models import AbstractT2RModel
from t2r.models.core.precision import create_model_preprocessor
from t2r.testing import check_model
from tests.fixtures.shared_data import SHARED

CONFIG_PATHS = sorted((Path(__file__).parents[2] / "configs").glob("*.gin"))
DATA_PATHS = {
    "bcz": "rlds_bridge",
    "behavior_cloning": "pusht",
    "digit_strings": "tfx/mnist.tfrecord",
    "lerobot": "lerobot_v2",
    "pusht": "pusht",
    "pusht_pixels": "pusht",
}
# These bindings keep the ops of a config, and reduce its run time.
SIZE_BINDINGS = {
    "bcz": ["FilmResNet.width = 8", "eval/EpisodeInputGenerator.allow_training_data = True"],
    "maml_sinusoid": ["train/FunctionTaskInputGenerator.batch_size = 4"],
    "qtopt": ["play_at_random.episodes = 32"],
    "qtopt_grasping_tpu": [
        "DefaultRandomInputGenerator.batch_size = 2",
        *("GraspingCritic.image_size = 240", "RandomCrop.size = 240"),
        *("CrossEntropyMethod.samples = 2", "CrossEntropyMethod.elites = 1"),
    ],
}


@pytest.fixture(params=CONFIG_PATHS, ids=lambda path: path.name)
def config(request, tmp_path, monkeypatch):
    path = request.param
    monkeypatch.setattr(sys, "path", [*sys.path])
    bindings = SIZE_BINDINGS.get(path.stem, [])
    if path.stem in DATA_PATHS:
        if not SHARED.is_dir():
            pytest.skip("../shared is absent")
        bindings = [*bindings, f"DATA = '{SHARED / 'data' / DATA_PATHS[path.stem]}'"]
    return Config([str(path)], bindings, str(tmp_path))


def test_config_creates_model_without_unused_bindings(config):
    model = config.get_trainer_argument("t2r_model")
    assert create_model_preprocessor(model, "bfloat16").get_out_specs(ModeKeys.TRAIN)
    config.reject_unused_bindings()


@pytest.mark.exhaustive
def test_config_passes_checks_for_tpu(config):
    arguments = config.get_trainer_arguments(check_config) | {
        "device_type": "tpu",
        "num_replicas": 2,
    }
    assert check_config(**arguments).problems == []
    config.get_trainer_argument("hooks")
    config.reject_unused_bindings()
    check_model(config.get_trainer_argument("t2r_model"), steps=15)


@pytest.mark.parametrize("path", CONFIG_PATHS, ids=lambda path: path.name)
def test_config_starts_with_its_command(path):
    assert path.read_text().startswith("# t2r ")


def test_configs_cover_all_models_except_base_classes():
    """The base classes have their own tests."""
    model_names = set()
    classes = [AbstractT2RModel]
    while classes:
        model_names |= {cls.__name__ for cls in classes if cls.__module__.startswith("t2r.")}
        classes = [subclass for cls in classes for subclass in cls.__subclasses__()]
    config_text = "".join(path.read_text() for path in CONFIG_PATHS)
    assert {name for name in model_names if f"@{name}()" not in config_text} == {
        *("AbstractT2RModel", "SupervisedModel", "RegressionModel", "ClassificationModel"),
        *("CriticModel", "CTCModel"),
    }
