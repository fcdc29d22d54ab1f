import numpy as np
import pytest

from t2r.errors import T2RError
from t2r.policies import GaussianExploration, OrnsteinUhlenbeckExploration, PerEpisodeExploration
from tests.policies.fakes import ConstantPolicy, create_echo_policy

BATCH_SIZE = 20_000
OBSERVATION = {"clock/remaining": np.zeros((BATCH_SIZE, 1))}


def test_gaussian_exploration_has_expected_mean_and_stddev():
    actions = GaussianExploration(ConstantPolicy(1), 0.3, seed=0).select_action(OBSERVATION)
    assert (actions.mean(), actions.std()) == pytest.approx((1, 0.3), 0.02)


def test_ornstein_uhlenbeck_exploration_reaches_stationary_distribution():
    policy = OrnsteinUhlenbeckExploration(ConstantPolicy(), 0.2, theta=0.25, seed=0)
    actions = [policy.select_action(OBSERVATION)[:, 0] for _ in range(30)]
    assert np.corrcoef(actions[-2], actions[-1])[0, 1] == pytest.approx(0.75, 0.02)
    assert actions[-1].std() == pytest.approx(0.2 / (1 - 0.75**2) ** 0.5, 0.02)


def test_ornstein_uhlenbeck_exploration_clears_noise_on_reset():
    policy = OrnsteinUhlenbeckExploration(ConstantPolicy(), 0.2, theta=0.25, seed=0)
    policy.select_action(OBSERVATION)
    policy.reset(BATCH_SIZE)
    assert policy.select_action(OBSERVATION).std() == pytest.approx(0.2, 0.02)


def test_per_episode_exploration_selects_policy_once_per_episode():
    policy = PerEpisodeExploration(ConstantPolicy(0), ConstantPolicy(1), 0.2, seed=0)
    policy.reset(BATCH_SIZE)
    first_actions = policy.select_action(OBSERVATION)
    assert first_actions.mean() == pytest.approx(0.2, 0.05)
    np.testing.assert_array_equal(policy.select_action(OBSERVATION), first_actions)


@pytest.mark.parametrize("wrapper_class", [GaussianExploration, OrnsteinUhlenbeckExploration])
def test_exploration_rejects_non_finite_action(wrapper_class):
    with pytest.raises(T2RError, match="The action: expected finite"):
        wrapper_class(create_echo_policy(), np.nan).select_action([0, 0, 0])
