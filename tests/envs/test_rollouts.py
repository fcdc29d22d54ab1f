"""What rollouts and collectors send to an environment, and what they read from it."""

import itertools
import types
from unittest import mock

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from t2r import T2RError
from t2r.cli.main import parse_command_line
from t2r.data import open_episodes
from t2r.envs import RolloutHook, collect_episodes, run_rollouts
from t2r.policies import Policy, RegressionPolicy
from t2r.specs import ExtendedTensorSpec as Spec
from tests.fixtures.predictors import create_predictor


class ProbeEnv(gymnasium.Env):
    """Runs `step_count(seed)` steps. Its last observation is NaN. It logs seeds and actions."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)

    def __init__(
        self, call_log=None, action_space=None, info=None, reward=0, step_count=lambda _: 1
    ):
        self.action_space = action_space or spaces.Box(-np.inf, np.inf, (1,))
        self._call_log = call_log or create_call_log()
        self._info = info or {}
        self._reward = reward
        self._get_step_count = step_count

    def reset(self, *, seed=None, options=None):
        self._call_log.add_seed(seed)
        self._remaining_steps = self._get_step_count(seed)
        return np.random.RandomState(seed).rand(1), {}

    def step(self, action):
        self._call_log.add_action(np.copy(action))
        action *= 0  # Environments rescale actions in place.
        self._remaining_steps -= 1
        observation = np.float64([0 if self._remaining_steps else np.nan])
        return observation, self._reward, not self._remaining_steps, False, self._info


class UnseededEnv(ProbeEnv):
    def __init__(self, kind):
        super().__init__()
        self._draw_value = {
            "entropy": np.random.default_rng().random,
            "own_stream": np.random.default_rng(0).random,
            "cycle": itertools.cycle([0.0, 1.0, 2.0]).__next__,
            "constant": lambda: 0.0,
        }[kind]

    def reset(self, *, seed=None, options=None):
        self._remaining_steps = 1
        return np.float64([self._draw_value()]), {}


gymnasium.register("Probe-v0", ProbeEnv, disable_env_checker=True)
gymnasium.register("Unseeded-v0", UnseededEnv, disable_env_checker=True)


class FixedPolicy(Policy):
    def __init__(self, *actions):
        self._actions = np.array(actions)

    def select_action(self, observation):
        return self._actions[np.arange(len(observation)) % len(self._actions)]


def create_call_log():
    """Gymnasium deep-copies arguments, but not the built-in methods among them."""
    seeds, actions = [], []
    return types.SimpleNamespace(
        seeds=seeds, actions=actions, add_seed=seeds.append, add_action=actions.append
    )


def create_echo_predictor(policy=None):
    specs = {"x": Spec([1])}, {"action": Spec([1])}
    return create_predictor(lambda batch: {"action": batch["x"]}, *specs, policy=policy)


@pytest.mark.parametrize(
    ("space", "valid_action", "invalid_action"),
    [
        (spaces.Box(-1, 1, (1,)), [0], [np.nan]),
        (spaces.Box(-1, 1, (1,)), [0], [np.inf]),
        (spaces.Box(-np.inf, np.inf, (1,)), [0], [1e300]),
        (spaces.Box(0, 5, (1,), np.int32), [0], [np.nan]),
        (spaces.Discrete(3), 0, np.nan),
        (spaces.Discrete(3), 0, 3),
    ],
)
def test_invalid_action_is_rejected_before_any_environment_step(
    space, valid_action, invalid_action
):
    call_log, policy = create_call_log(), FixedPolicy(valid_action, invalid_action)
    with pytest.raises(T2RError, match="The action"):
        run_rollouts(
            policy, "Probe-v0", 2, env_kwargs={"call_log": call_log, "action_space": space}
        )
    assert call_log.actions == []


@pytest.mark.parametrize(
    ("space", "action", "expected"),
    [
        (spaces.Box(-3, 3, (3,), np.int32), [0.999, -1.6, 9], [1, -2, 3]),
        (spaces.Discrete(3, start=-1), 0.999, 1),
        (spaces.Discrete(3, start=-1), -1.7, -1),
        (spaces.MultiDiscrete([2, 5]), [1.7, 2.999], [1, 3]),
        (spaces.MultiBinary(2), [0.999, 0.2], [1, 0]),
    ],
)
def test_integer_action_is_rounded(space, action, expected):
    call_log = create_call_log()
    run_rollouts(
        FixedPolicy(action), "Probe-v0", 1, env_kwargs={"call_log": call_log, "action_space": space}
    )
    np.testing.assert_array_equal(call_log.actions[0], np.array(expected, space.dtype), strict=True)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"task": False}, 0),
        ({"task": False, "grasp": True}, 0),
        ({"task": np.True_, "grasp": False}, 1),
        ({"lift": True, "grasp": False}, 0),
        ([False], 0),
        (np.array([True, True]), 1),
        (np.float32(1), 1),
        (None, None),
    ],
)
def test_success_flag_is_parsed(value, expected):
    options = {"info": {"is_success": value}}
    assert run_rollouts(FixedPolicy([0]), "Probe-v0", 1, env_kwargs=options)["success"] == expected


@pytest.mark.parametrize("value", ["False", 0.3, np.nan, {}])
def test_ambiguous_success_flag_is_rejected(value):
    with pytest.raises(T2RError, match=r"info\['success'\] must be a bool"):
        run_rollouts(FixedPolicy([0]), "Probe-v0", 1, env_kwargs={"info": {"success": value}})


def test_non_finite_reward_is_rejected():
    with pytest.raises(T2RError, match="the reward nan"):
        run_rollouts(FixedPolicy([0]), "Probe-v0", 1, env_kwargs={"reward": np.nan})


def test_policy_never_gets_terminal_observation():
    options = {"step_count": lambda seed: seed + 1, "reward": 1}
    policy = RegressionPolicy(create_echo_predictor())
    assert run_rollouts(policy, "Probe-v0", 3, 0, env_kwargs=options)["return"] == 2


def test_collector_records_action_that_environment_received(tmp_path):
    call_log = create_call_log()
    collect_episodes("Probe-v0", tmp_path, episodes=1, env_kwargs={"call_log": call_log}, seed=0)
    (episode,) = open_episodes(tmp_path).episodes()
    assert episode.read("action")[0] == call_log.actions[0] != 0


def run_rollout_command(predictor, call_log, monkeypatch, *flags):
    monkeypatch.setattr("t2r.predictors.exported_predictors.load", lambda _: predictor)
    arguments = parse_command_line(["rollout", "--export_dir=run", "--env=Probe-v0", *flags])
    arguments.env_kwargs = {"call_log": call_log}
    arguments.command.run(arguments)


def test_default_seeds_are_disjoint_and_fit_32_bits(tmp_path, monkeypatch):
    selection, command, function, collection = call_logs = [create_call_log() for _ in range(4)]
    run = mock.MagicMock(predictor=create_echo_predictor, evaluations={})
    monkeypatch.setattr("t2r.envs.rollouts.describe_row", str)
    RolloutHook("Probe-v0", 100, env_kwargs={"call_log": selection})(run)
    run_rollout_command(create_echo_predictor(), command, monkeypatch)
    run_rollouts(FixedPolicy([0]), "Probe-v0", env_kwargs={"call_log": function})
    collect_episodes(
        "Probe-v0", tmp_path, episodes=20, num_envs=20, env_kwargs={"call_log": collection}
    )

    assert command.seeds == function.seeds
    assert len(set(selection.seeds)) == 100
    assert max(selection.seeds) < min(command.seeds) <= max(command.seeds) < min(collection.seeds)
    assert max(seed for call_log in call_logs for seed in call_log.seeds) < 2**31


@pytest.mark.parametrize(("flags", "expected"), [([], 1.9), (["--action_margin=0.5"], 1.5)])
def test_rollout_command_bounds_actions(monkeypatch, flags, expected):
    call_log = create_call_log()
    predictor = create_echo_predictor({"action_range": {"low": [2], "high": [3]}})
    run_rollout_command(predictor, call_log, monkeypatch, "--episodes=1", *flags)
    assert call_log.actions[0] == pytest.approx(expected)


@pytest.mark.parametrize("kind", ["entropy", "own_stream", "cycle", "constant"])
def test_ignored_seed_is_detected(kind, tmp_path):
    policy, options = FixedPolicy([0]), {"env_kwargs": {"kind": kind}}
    message = r"'Unseeded-v0' ignores reset\(seed=\)"
    with pytest.raises(T2RError, match=message):
        run_rollouts(policy, "Unseeded-v0", 2, **options)
    with pytest.raises(T2RError, match=message):
        RolloutHook("Unseeded-v0", **options)
    if kind != "constant":
        with pytest.raises(T2RError, match=message):
            collect_episodes("Unseeded-v0", tmp_path, episodes=1, **options)
    assert run_rollouts(policy, "Unseeded-v0", 2, check_seeding=False, **options)["episodes"] == 2
