"""Tests each format, head and kind of model with bfloat16, replicas, resuming and exports.

Each pair is compared with a baseline run of the same subject: float32, one replica, uninterrupted.
"""

import dataclasses
import functools
from pathlib import Path

import keras
import numpy as np
import pytest

from t2r import predictors
from t2r.data import (
    EpisodeInputGenerator,
    FunctionTaskInputGenerator,
    ReplayInputGenerator,
)
from t2r.envs import collect_episodes
from t2r.layers import (
    CrossEntropyMethod,
    DiscreteHead,
    FlowMatchingHead,
    GaussianMixtureHead,
    RegressionHead,
    ResidualMLP,
)
from t2r.models import BehaviorCloningModel, BuiltModel, MAMLModel
from t2r.reference import ReachCritic, SinusoidModel, sample_sinusoids
from t2r.specs import ExtendedTensorSpec, make_random_numpy
from t2r.training import train_eval_model
from tests.fixtures import episode_files
from tests.fixtures.models import (
    assert_same_state,
    create_sgd_fn,
    read_checkpoint_arrays,
    read_metrics,
)

STEP_COUNT = 6
BATCH_SIZE = 8
STOCHASTIC_BATCH_SIZE = 1024  # It reduces the variance of the subjects that draw random numbers.
create_small_mlp = functools.partial(ResidualMLP, 8, 1)
HEADS = {
    "regression": RegressionHead,
    "mixture": functools.partial(GaussianMixtureHead, components=2),
    "bins": functools.partial(DiscreteHead, bins=8),
    "flow": functools.partial(FlowMatchingHead, network_cls=create_small_mlp, steps=2),
}
FORMATS = ["rlds", "lerobot_v2.1", "lerobot_v3.0", "hdf5", "zarr_2", "npz", "csv", "records"]


def create_cloning_subject(directory, format_name, head):
    path = next(directory.glob("data*"), None)
    path = path or episode_files.WRITERS[format_name](
        directory / "data", episode_files.create_episodes((20, 9, 14))
    )
    has_camera = format_name in ("rlds", "lerobot_v2.1")  # Encoded images and video.
    model = BehaviorCloningModel(
        path,
        ["state", "image"] if has_camera else ["state"],
        history=2,
        horizon=3,
        relative_to="state[:2]",
        head_cls=HEADS[head],
        encoder_cls=None,
        image_encoder_cls=lambda: keras.Sequential([keras.layers.GlobalAvgPool2D()]),
        create_optimizer_fn=create_sgd_fn(0.01),
    )
    batch_size = STOCHASTIC_BATCH_SIZE if head == "flow" else BATCH_SIZE
    return model, EpisodeInputGenerator(
        path, batch_size, memory_budget_bytes=32_000 if has_camera else 2000
    )


def create_maml_subject(directory):
    model = MAMLModel(SinusoidModel(8, create_optimizer_fn=create_sgd_fn(0.01)))
    return model, FunctionTaskInputGenerator(sample_sinusoids, BATCH_SIZE, 16)


def create_critic_subject(directory, generator_cls):
    if not (directory / "data").exists():
        collect_episodes("t2r/Reach-v0", directory / "data", episodes=3, seed=0)
    model = ReachCritic(8, cem=CrossEntropyMethod(8, 2, 2), create_optimizer_fn=create_sgd_fn(0.01))
    return model, generator_cls(directory / "data", STOCHASTIC_BATCH_SIZE)


SUBJECTS = {
    **{
        format_name: functools.partial(
            create_cloning_subject, format_name=format_name, head="regression"
        )
        for format_name in FORMATS
    },
    **{
        head: functools.partial(create_cloning_subject, format_name="npz", head=head)
        for head in list(HEADS)[1:]
    },
    "maml": create_maml_subject,
    "critic": functools.partial(create_critic_subject, generator_cls=EpisodeInputGenerator),
    "replay": functools.partial(create_critic_subject, generator_cls=ReplayInputGenerator),
}


class SimulatedCrashError(BaseException):
    """Unlike an ordinary exception, it does not make the trainer save a checkpoint."""


@dataclasses.dataclass
class Subject:
    """A model and its data, with the runs that have been trained from them."""

    name: str
    directory: Path

    def create_model(self):
        return SUBJECTS[self.name](self.directory)[0]

    def train_run(self, run_name, steps=STEP_COUNT, evaluates=True, **options):
        """Returns the evaluation loss."""
        model, generator = SUBJECTS[self.name](self.directory)
        eval_generator = SUBJECTS[self.name](self.directory)[1] if evaluates else None
        if eval_generator:  # The runs are compared with each other, so they need no holdout.
            eval_generator.allow_training_data = True
        options = {"save_checkpoints_steps": 3, "log_every_steps": 1, "export": False, **options}
        model_dir = self.directory / run_name
        result = train_eval_model(model, generator, eval_generator, steps, 1, model_dir, **options)
        return result["eval"]["eval"]["loss"] if evaluates else None

    @functools.cached_property
    def initial_weights(self):
        trainable = BuiltModel(self.create_model()).trainable_variables
        return {f"model/{key}": variable.numpy() for key, variable in trainable.items()}

    def get_updates(self, run_name):
        """Returns the change of each trainable variable, after checking that each has changed."""
        weights = read_checkpoint_arrays(self.directory / run_name)
        updates = {key: weights[key] - initial for key, initial in self.initial_weights.items()}
        assert [key for key, update in updates.items() if not update.any()] == []
        return np.concatenate([update.ravel() for update in updates.values()])

    def get_update_error(self, run_name):
        """Returns the distance from the baseline's weights, relative to the baseline's update."""
        actual, expected = self.get_updates(run_name), self.get_updates("baseline")
        return np.linalg.norm(actual - expected) / np.linalg.norm(expected)

    def get_losses(self, run_name, mode):
        return [row["loss"] for row in read_metrics(self.directory / run_name, mode)]

    def assert_close_losses(self, run_name, mode, tolerance):
        expected = self.get_losses("baseline", mode)
        assert self.get_losses(run_name, mode) == pytest.approx(expected, tolerance)


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=[] if name == "npz" else pytest.mark.exhaustive)
        for name in SUBJECTS
    ],
)
def subject(request, tmp_path_factory):
    subject = Subject(request.param, tmp_path_factory.mktemp("pairs"))
    subject.train_run("baseline", export=True)
    return subject


def test_bfloat16_gives_nearly_the_same_update(subject):
    subject.train_run("bfloat16", precision="bfloat16")
    assert 0 < subject.get_update_error("bfloat16") < 0.05
    subject.assert_close_losses("bfloat16", "train", 0.03)
    subject.assert_close_losses("bfloat16", "eval", 0.05)


def test_four_replicas_give_the_same_update(subject):
    subject.train_run("replicas", num_replicas=4)
    assert subject.get_update_error("replicas") < 1e-4
    subject.assert_close_losses("replicas", "eval", 1e-4)


def test_resuming_after_a_crash_is_exact(subject):
    def simulate_crash(run):
        if run.step == 5:
            raise SimulatedCrashError

    with pytest.raises(SimulatedCrashError):
        subject.train_run("resumed", evaluates=False, hooks=[simulate_crash])
    subject.train_run("resumed")
    expected_run = "baseline"
    if subject.name == "replay":  # Its sampling is seeded by the step at which the process starts.
        expected_run = "stopped"
        for steps in (3, STEP_COUNT):
            subject.train_run(expected_run, steps, evaluates=False)
    assert subject.get_updates("resumed").any()
    assert subject.get_losses("resumed", "train") == subject.get_losses(expected_run, "train")
    assert_same_state(subject.directory / expected_run, subject.directory / "resumed")


def test_exports_agree_with_the_checkpoint(subject):
    model_dir = subject.directory / "baseline"
    checkpoint_predictor = predictors.CheckpointPredictor(subject.create_model(), model_dir)
    specs = {
        key: ExtendedTensorSpec(**s)
        for key, s in checkpoint_predictor.get_feature_specification().items()
    }
    features = make_random_numpy(specs, 3, seed=0)
    expected = checkpoint_predictor.predict(features)
    for predictor_class in (predictors.ExportedSavedModelPredictor, predictors.LiteRTPredictor):
        actual = predictor_class(model_dir).predict(features)
        assert actual.keys() == expected.keys()
        for key, output in actual.items():
            np.testing.assert_allclose(output, expected[key], 1e-4, 1e-4, err_msg=key)
