import av
import gymnasium
import keras
import numpy as np
import pytest
from PIL import Image

from t2r.data import ArrayInputGenerator
from t2r.envs import RolloutHook, run_rollouts
from t2r.errors import T2RError
from t2r.models import RegressionModel
from t2r.policies import (
    RegressionPolicy,
)
from t2r.specs import ExtendedTensorSpec as Spec
from t2r.training import train_eval_model
from tests.fixtures.models import create_sgd_fn, read_metrics
from tests.policies.fakes import ConstantPolicy


class CountdownEnv(gymnasium.Env):
    """Runs 1, 2 or 3 steps, by seed. The reward is the action.

    Only a 3-step episode with an action above 0.5 succeeds.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    observation_space = gymnasium.spaces.Dict({"clock/remaining": gymnasium.spaces.Box(0, 3, (1,))})
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = self.length = seed % 3 + 1
        return {"clock/remaining": np.float32([self.remaining_steps])}, {}

    def step(self, action):
        self.remaining_steps -= 1
        info = {"is_success": self.length == 3 and self.remaining_steps == 1 and action[0] > 0.5}
        return (
            {"clock/remaining": np.float32([self.remaining_steps])},
            float(action[0]),
            not self.remaining_steps,
            False,
            info,
        )

    def render(self):
        return np.full((33, 32, 3), 20 * self.length + 50 * self.remaining_steps, np.uint8)


gymnasium.register("Countdown-v0", CountdownEnv)


def test_run_rollouts_batches_episodes():
    policy = ConstantPolicy()
    run_rollouts(policy, "Countdown-v0", episodes=60)
    assert policy.batch_sizes == {32, 28}


def test_run_rollouts_summarizes_rewards_of_clipped_actions():
    summary = run_rollouts(ConstantPolicy(7), "Countdown-v0", episodes=60, first_seed=3)
    assert (summary["return"], summary["mean_max_reward"], summary["success"]) == (2, 1, 1 / 3)
    half_width = 1.96 * np.std([1, 2, 3]) / 60**0.5
    assert summary["return_interval"] == pytest.approx([2 - half_width, 2 + half_width], abs=0.03)
    assert summary["success_interval"] == pytest.approx([0.2273, 0.4594], abs=1e-4)


def test_run_rollouts_stops_at_max_steps():
    assert run_rollouts(ConstantPolicy(7), "Countdown-v0", 3, max_steps=1)["return"] == 1


def test_run_rollouts_writes_all_frames_to_gif(tmp_path):
    run_rollouts(ConstantPolicy(), "Countdown-v0", 3, video=tmp_path / "a.gif")
    assert Image.open(tmp_path / "a.gif").n_frames == 2 + 3 + 4


def test_run_rollouts_writes_all_frames_to_mp4(tmp_path):
    run_rollouts(ConstantPolicy(), "Countdown-v0", 3, video=tmp_path / "a.mp4")
    with av.open(str(tmp_path / "a.mp4")) as video:
        assert len(list(video.decode())) == 2 + 3 + 4


def test_run_rollouts_suggests_name_for_unknown_environment():
    with pytest.raises(T2RError, match="'Countdwn-v0'.*Countdown"):
        run_rollouts(ConstantPolicy(), "Countdwn-v0")


def test_run_rollouts_rejects_unsupported_video_format():
    with pytest.raises(T2RError, match=".gif or .mp4"):
        run_rollouts(ConstantPolicy(), "Countdown-v0", video="a.avi")


@pytest.mark.exports
def test_rollout_hook_selects_best_export(tmp_path):
    """Training decreases the action, so the first checkpoint has the highest return."""
    layer = keras.layers.Dense(1, kernel_initializer="zeros")
    specs = {"remaining": Spec([1], name="clock/remaining")}, {"action": Spec([1])}
    model = RegressionModel(layer, *specs, create_optimizer_fn=create_sgd_fn(0.1))
    generator = ArrayInputGenerator({"remaining": [[0]]}, {"action": [[-1]]}, 1)
    options = {"best": "max rollout/return", "hooks": [RolloutHook("Countdown-v0", 3)]}
    train_eval_model(
        model, generator, generator, 3, model_dir=tmp_path, save_checkpoints_steps=1, **options
    )
    returns = [row["return"] for row in read_metrics(tmp_path, "rollout")]
    assert returns == pytest.approx([-2 * (1 - 0.8**step) for step in (1, 2, 3)])
    best_policy = RegressionPolicy(tmp_path / "export/best")
    assert run_rollouts(best_policy, "Countdown-v0", 3)["return"] == pytest.approx(returns[0])
