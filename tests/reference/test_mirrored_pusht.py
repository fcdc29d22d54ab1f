import gymnasium
import numpy as np

from t2r.reference import MirroredPushT
from tests.fixtures.shared_data import SHARED, needs_shared


@needs_shared
def test_mirrored_episode_matches_simulator():
    env = gymnasium.make("gym_pusht/PushT-v0").unwrapped
    episode = MirroredPushT(SHARED / "data/pusht").episodes()[0]
    states = np.float64(episode.read("state"))
    env.reset()
    env.agent.position = tuple(states[0, :2])
    env.block.angle = states[0, 4]
    env.block.position = tuple(states[0, 2:4])
    for action in episode.read("action")[:70]:
        observation, *_ = env.step(action)
    assert np.abs(states[70, 2:4] - states[0, 2:4]).max() > 20
    np.testing.assert_allclose(observation[:4], states[70, :4], atol=3)
