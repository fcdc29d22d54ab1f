import functools
import subprocess
import sys

import numpy as np
import pytest

from t2r import ModeKeys, T2RError, predictors
from t2r.data import DefaultRandomInputGenerator, EpisodeInputGenerator
from t2r.layers import FilmResNet, FlowMatchingHead, ResidualMLP
from t2r.models import BehaviorCloningModel
from t2r.policies import RegressionPolicy
from t2r.preprocessors import Tokenizer
from t2r.preprocessors.image_steps import RandomCrop
from t2r.preprocessors.relative_state import RelativeState
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.episode_files import create_episodes, write_lerobot_v2, write_zarr

SmallMLP = functools.partial(ResidualMLP, 32, 1)
STEP_SPECS = {"state": Spec(5), "action": Spec(3)}
# In the last step the robot is at (1, 2), and its heading is along the y axis.
STATE = np.float32([[[9, 9, 1, 4, 0], [1, 2, 0, 2, np.pi / 2]]])
ACTION = np.float32([[1, 5, 7]])
SAMPLING_BATCH = {"state": [[[2, 4, 0.5], [2, 5, 0.5]]] * 3, "sampling_seed": [1, 2, 1]}
POLICY_SCRIPT = """
import sys, numpy
from t2r.policies import RegressionPolicy
policy = RegressionPolicy(sys.argv[1])
for task in ("Push", "zieh schön"):
    print(*policy.select_action(dict(image=numpy.zeros((16, 16, 3), "uint8"), task=task)).round())
print("tensorflow" in sys.modules)
"""


@pytest.fixture(scope="module")
def relative_state_step():
    model = BehaviorCloningModel(
        STEP_SPECS,
        ["state"],
        history=2,
        relative_to="state[:2]",
        heading="state[4]",
        positions=["state[2:4]", (0, 0)],
        angles=["state[4]"],
    )
    return next(step for step in model.preprocessor.get_steps() if isinstance(step, RelativeState))


@pytest.fixture(scope="module")
def sampling_run(tmp_path_factory):
    """The run directory and the result of training a flow matching policy."""
    directory = tmp_path_factory.mktemp("sampling")
    path = write_zarr(directory / "data", create_episodes([12] * 3))
    model = BehaviorCloningModel(
        path,
        ["state"],
        history=2,
        horizon=4,
        relative_to="state[:2]",
        encoder_cls=None,
        head_cls=functools.partial(FlowMatchingHead, network_cls=SmallMLP, steps=4),
    )
    generator = EpisodeInputGenerator(path, 64, allow_training_data=True)
    result = train_eval_model(model, generator, generator, 1500, model_dir=directory / "run")
    return directory / "run", result


@pytest.fixture(scope="module")
def sampling_predictor(sampling_run):
    model_dir, _ = sampling_run
    return predictors.load(model_dir)


@pytest.fixture(scope="module")
def language_policy_output(tmp_path_factory):
    """The output lines of POLICY_SCRIPT, which runs after the vocabulary file is deleted."""
    directory = tmp_path_factory.mktemp("language")
    episodes = create_episodes([8] * 2)
    for episode, action in zip(episodes, (3.0, -3.0), strict=True):
        episode["image"] = episodes[0]["image"]
        episode["action"] = np.full((8, 2), action)
    path = write_lerobot_v2(directory / "data", episodes)
    vocabulary_path = directory / "words.txt"
    vocabulary_path.write_text("push\nzieh\n")
    model = BehaviorCloningModel(
        path,
        ["image"],
        language_key="task",
        tokenizer=Tokenizer("words", vocabulary_path),
        max_tokens=4,
        image_steps=[RandomCrop(12)],
        image_encoder_cls=functools.partial(FilmResNet, width=4),
        encoder_cls=SmallMLP,
    )
    train_eval_model(model, EpisodeInputGenerator(path, 16), None, 120, model_dir=directory / "run")
    vocabulary_path.unlink()
    command = [sys.executable, "-c", POLICY_SCRIPT, directory / "run"]
    return subprocess.check_output(command, text=True).splitlines()


def test_preprocessor_converts_state_and_action_to_robot_frame(relative_state_step):
    features, labels = relative_state_step.preprocess(
        {"state": STATE}, {"action": ACTION}, ModeKeys.TRAIN
    )
    expected = [[9, 9, 1, 4, 1, 0, 2, 0, -2, 1], [1, 2, 0, 2, 0, 1, 0, 1, -2, 1]]
    np.testing.assert_allclose(features.state[0], expected, atol=1e-6)
    np.testing.assert_allclose(labels.action, [[3, 0, 7]], atol=1e-6)


def test_postprocess_restores_absolute_action(relative_state_step):
    features, labels = relative_state_step.preprocess(
        {"state": STATE}, {"action": ACTION}, ModeKeys.TRAIN
    )
    outputs = relative_state_step.postprocess(labels | {"action_origin": features.action_origin})
    assert list(outputs) == ["action"]
    np.testing.assert_allclose(outputs["action"], ACTION, atol=1e-6)


@pytest.mark.exports
def test_evaluation_covers_each_step(sampling_run):
    _, result = sampling_run
    assert result["eval"]["eval"]["examples"] == 36


@pytest.mark.exports
def test_litert_samples_match_saved_model_samples(sampling_run, sampling_predictor):
    model_dir, _ = sampling_run
    assert isinstance(sampling_predictor, predictors.LiteRTPredictor)
    expected = predictors.ExportedSavedModelPredictor(model_dir).predict(SAMPLING_BATCH)["action"]
    actual = sampling_predictor.predict(SAMPLING_BATCH)["action"]
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.exports
def test_sampling_seed_determines_sample(sampling_predictor):
    actions = sampling_predictor.predict(SAMPLING_BATCH)["action"]
    np.testing.assert_allclose(actions[0], actions[2], atol=1e-4)
    assert np.abs(actions[0] - actions[1]).max() > 1e-3


@pytest.mark.exports
def test_samples_approximate_demonstrated_actions(sampling_predictor):
    actions = sampling_predictor.predict(SAMPLING_BATCH)["action"]
    np.testing.assert_allclose(actions.mean(0), [[20, -step] for step in range(5, 9)], atol=2)


@pytest.mark.exports
def test_policy_seed_determines_action(sampling_predictor):
    action, same_seed_action, other_seed_action = (
        RegressionPolicy(sampling_predictor, seed=seed).select_action([1, 0, 0.5]).tolist()
        for seed in (0, 0, 1)
    )
    assert action == same_seed_action != other_seed_action


@pytest.mark.exports
def test_action_depends_on_instruction_without_vocabulary_file(language_policy_output):
    assert language_policy_output[:-1] == ["3.0 3.0", "-3.0 -3.0"]


@pytest.mark.exports
def test_language_policy_does_not_import_tensorflow(language_policy_output):
    assert language_policy_output[-1] == "False"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"relative_to": "stat[:2]"}, "Did you mean 'state'"),
        ({"relative_to": "state"}, "more values than an action"),
        ({"angles": ["state[5]"]}, "5 values"),
        ({"positions": ["state[:2]"]}, "relative_to"),
        ({"history": {"image": 2}}, "not observed"),
        ({"horizon": 4, "execute_steps": 5}, "a chunk has 4"),
        ({"action_key": "state"}, "not the action"),
        ({"observation_keys": ["state", "state"]}, "must be unique"),
        ({"encoder_cls": SmallMLP()}, "omit the parentheses"),
    ],
)
def test_constructor_rejects_invalid_argument(options, message):
    with pytest.raises(T2RError, match=message):
        BehaviorCloningModel(STEP_SPECS, **{"observation_keys": ["state"]} | options)


def test_constructor_reads_step_specs_from_custom_generator():
    class CustomGenerator(DefaultRandomInputGenerator):
        def get_step_spec(self, name):
            return STEP_SPECS[name]

    model = BehaviorCloningModel(CustomGenerator(1), ["state"])
    assert model.get_label_specification(ModeKeys.TRAIN)["action"].shape == [3]


def test_policy_accepts_matrix_and_scalar_observations(tmp_path):
    path = tmp_path / "episode.npz"
    np.savez(path, points=np.ones((9, 4, 2)), angle=np.arange(9.0), action=np.ones((9, 2)))
    model = BehaviorCloningModel(
        path, ["points", "angle"], history=2, angles=["angle"], encoder_cls=None
    )
    train_eval_model(model, EpisodeInputGenerator(path), None, 1, model_dir=tmp_path / "run")
    policy = RegressionPolicy(predictors.CheckpointPredictor(model, tmp_path / "run"))
    assert policy.select_action({"points": np.ones((4, 2)), "angle": 0.5}).shape == (2,)
