import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from t2r.data import DefaultRecordInputGenerator, read_specs
from t2r.envs import PoseEnv, record_pose_scenes
from tests.fixtures.models import read_features


def test_pose_env_follows_gymnasium_api():
    check_env(gymnasium.make("t2r/Pose-v0").unwrapped)


def test_reward_is_negative_distance():
    env = PoseEnv()
    target = env.reset(seed=0)[1]["target_pose"]
    _, reward, terminated, _, info = env.step(target + np.array([0.03, 0.04]))
    assert (reward, terminated, info["is_success"]) == (pytest.approx(-0.05, 1e-4), True, True)


def test_recorded_block_pixels_predict_target_pose(tmp_path):
    path = record_pose_scenes(tmp_path, scenes=50)
    scenes = read_features(DefaultRecordInputGenerator(path), read_specs(path))
    assert list(scenes) == ["state/image", "pose", "target_pose", "reward"]
    is_red = scenes.state.image[..., 0] > 1.9 * scenes.state.image[..., 1]
    centroids = [[*np.argwhere(mask).mean(0), 1] for mask in is_red]
    assert np.linalg.lstsq(centroids, scenes.target_pose, rcond=None)[1].max() / 50 < 0.01


def test_offset_shifts_target_but_not_image():
    default_env, offset_env = PoseEnv(), PoseEnv(offset=(0.5, -0.25))
    (image, info), (same_image, shifted_info) = default_env.reset(seed=3), offset_env.reset(seed=3)
    np.testing.assert_array_equal(image["state/image"], same_image["state/image"])
    np.testing.assert_allclose(
        shifted_info["target_pose"] - info["target_pose"], [0.5, -0.25], 1e-5
    )
    assert offset_env.step(shifted_info["target_pose"])[1] == 0
    assert offset_env.action_space.high.tolist() == [1.5, 0.75]
