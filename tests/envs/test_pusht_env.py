"""The simulator agrees with the benchmark's recorded demonstrations and with its geometry."""

import gymnasium
import numpy as np
import pytest
import zarr
from gymnasium.utils.env_checker import check_env

from t2r import T2RError
from t2r.envs.pusht_env import PushTEnv
from tests.fixtures.shared_data import SHARED, needs_shared

OBSERVATION_TYPES = ["state", "pixels", "pixels_agent_pos", "environment_state_agent_pos"]
FAR_CORNER = np.float32([30, 30])


def reset_to_pose(env, state):
    """Unlike `reset_to_state`, it sets the angle first, so that the position is the given one."""
    env.reset(seed=0)
    env.agent.position, env.block.angle = tuple(state[:2]), state[4]
    env.block.position = tuple(state[2:4])


@pytest.fixture(scope="module")
def demonstrations():
    return zarr.open_group(next((SHARED / "data/pusht").glob("*.zarr")), mode="r")


@pytest.mark.parametrize("obs_type", OBSERVATION_TYPES)
@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
def test_follows_the_gymnasium_api(obs_type):
    env = gymnasium.make("gym_pusht/PushT-v0", obs_type=obs_type)
    assert env.spec.max_episode_steps == 300
    check_env(env.unwrapped)
    assert env.unwrapped.render().shape == (680, 680, 3)


def test_seed_gives_the_initial_state_and_trajectory_of_the_benchmark():
    """The expected values are those of gym-pusht 0.1.8 with pymunk 6.11."""
    env = PushTEnv()
    state, _ = env.reset(seed=100_000)
    np.testing.assert_allclose(state, [113, 100, 219.6984951, 329.9945786, 3.1260699], 0, 1e-6)
    for action in np.repeat([[220, 330], [256, 256], [20, 250], [400, 250], [250, 300]], 10, 0):
        state, *_ = env.step(action)
    expected = [250.1518906, 299.9493041, 291.0885821, 372.5494634, 3.8566061]
    np.testing.assert_allclose(state, expected, 0, 1e-6)


# Of the block's 6,300 square units, a shift by d <= 30 along the bar uncovers (30 + 90) * d.
@pytest.mark.parametrize(("shift", "is_success"), [(0, True), (2, True), (3, False), (30, False)])
def test_reward_is_the_scaled_coverage(shift, is_success):
    env, offset = PushTEnv(), shift / np.sqrt(2)
    reset_to_pose(env, [*FAR_CORNER, 256 + offset, 256 + offset, np.pi / 4])
    _, reward, terminated, truncated, info = env.step(FAR_CORNER)
    coverage = 1 - 120 * shift / 6300
    assert (info["coverage"], reward) == pytest.approx((coverage, min(coverage / 0.95, 1)))
    assert (terminated, info["is_success"], truncated) == (is_success, is_success, False)


def test_keypoints_are_the_corners_of_the_bar_and_the_stem():
    env = PushTEnv("environment_state_agent_pos")
    observation, _ = env.reset(options={"reset_to_state": [*FAR_CORNER, 200, 300, 0]})
    bar, stem = [-60, 0, 60, 0, 60, 30, -60, 30], [-15, 30, 15, 30, 15, 120, -15, 120]
    np.testing.assert_allclose(observation["environment_state"], np.add(bar + stem, [200, 300] * 8))


def test_unknown_observation_type_is_rejected():
    with pytest.raises(T2RError, match="obs_type must be one of .*got 'image'"):
        PushTEnv("image")


@needs_shared
def test_recorded_actions_reproduce_recorded_states(demonstrations):
    states, actions = np.float64(demonstrations["data/state"][:]), demonstrations["data/action"][:]
    env, errors, displacements = PushTEnv(), [], []
    for start in demonstrations["meta/episode_ends"][:20]:
        reset_to_pose(env, states[start])
        for action in actions[start : start + 40]:
            state, *_ = env.step(action)
        errors.append(np.abs(state[:4] - states[start + 40, :4]).max())
        displacements.append(np.abs(states[start + 40, 2:4] - states[start, 2:4]).max())
    assert np.median(displacements) > 20
    assert np.median(errors) < 0.1


@needs_shared
def test_rendering_matches_recorded_images(demonstrations):
    env = PushTEnv("pixels")
    states, images = (demonstrations[f"data/{key}"][:160:20] for key in ("state", "img"))
    for state, expected in zip(np.float64(states), images, strict=True):
        reset_to_pose(env, state)
        assert np.abs(env._get_observation() - expected).mean() < 0.3
