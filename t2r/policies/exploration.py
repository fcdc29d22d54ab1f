"""Policy wrappers that add exploration. They do not clip actions."""

import numpy as np
from numpy.typing import ArrayLike

from t2r.errors import T2RError
from t2r.policies.policy import Policy
from t2r.schema.finite import require_finite


class _PolicyWrapper(Policy):
    def __init__(self, policy: Policy, seed: int | None) -> None:
        self.policy = policy
        self._rng = np.random.default_rng(seed)

    def reset(self, batch_size: int | None = None) -> None:
        """Resets the wrapped policy."""
        self.policy.reset(batch_size)


class GaussianExploration(_PolicyWrapper):
    """Adds independent Gaussian noise to each action.

    Args:
        policy: The policy to wrap.
        stddev: The standard deviation in action units, as a scalar or per dimension.
        seed: Seeds the noise.
    """

    def __init__(self, policy: Policy, stddev: ArrayLike = 0.1, seed: int | None = None) -> None:
        super().__init__(policy, seed)
        self._stddev = np.asarray(stddev)

    def select_action(self, observation: object) -> np.ndarray:
        """Returns the wrapped policy's action plus noise."""
        action = self.policy.select_action(observation)
        noise = self._rng.normal(0, self._stddev, action.shape).astype(np.float32)
        return _validate_action(action + noise)


class OrnsteinUhlenbeckExploration(_PolicyWrapper):
    """Adds temporally correlated noise: `noise = (1 - theta) * noise + normal(0, stddev)`.

    Args:
        policy: The policy to wrap.
        stddev: The standard deviation of each increment in action units, as a scalar or per
            dimension.
        theta: The fraction by which the noise decays per step, in [0, 2].
        seed: Seeds the noise.
    """

    def __init__(
        self, policy: Policy, stddev: ArrayLike = 0.2, theta: float = 0.15, seed: int | None = None
    ) -> None:
        if not 0 <= theta <= 2:  # Outside this interval the noise grows exponentially.
            raise T2RError(f"theta must be in [0, 2], not {theta}.")
        super().__init__(policy, seed)
        self._stddev = np.asarray(stddev)
        self._theta = theta
        self._noise: np.ndarray | float = 0

    def reset(self, batch_size: int | None = None) -> None:
        """Resets the wrapped policy, and sets the noise to zero."""
        super().reset(batch_size)
        self._noise = 0

    def select_action(self, observation: object) -> np.ndarray:
        """Advances the noise by one step, and adds it to the wrapped policy's action."""
        action = self.policy.select_action(observation)
        noise = (1 - self._theta) * self._noise + self._rng.normal(0, self._stddev, action.shape)
        action = _validate_action(action + np.float32(noise))
        self._noise = noise
        return action


class PerEpisodeExploration(_PolicyWrapper):
    """Randomly selects one of two policies for each entire episode.

    Args:
        policy: The default policy.
        explore_policy: The policy for exploration episodes.
        probability: The probability that an episode uses `explore_policy`.
        seed: Seeds the selection.
    """

    def __init__(
        self, policy: Policy, explore_policy: Policy, probability: float, seed: int | None = None
    ) -> None:
        if not 0 <= probability <= 1:
            raise T2RError(f"probability must be in [0, 1], not {probability}.")
        super().__init__(policy, seed)
        self.explore_policy = explore_policy
        self._probability = probability
        self._is_exploring = np.asarray(self._rng.random() < probability)

    def reset(self, batch_size: int | None = None) -> None:
        """Resets both policies, and selects the policy of each new episode."""
        super().reset(batch_size)
        self.explore_policy.reset(batch_size)
        self._is_exploring = np.asarray(self._rng.random(batch_size) < self._probability)

    def select_action(self, observation: object) -> np.ndarray:
        """Returns the action of the policy that each episode uses."""
        if self._is_exploring.all():
            return _validate_action(self.explore_policy.select_action(observation))
        action = self.policy.select_action(observation)
        if self._is_exploring.any():
            explore_action = self.explore_policy.select_action(observation)
            action = np.where(self._is_exploring, explore_action.T, action.T).T
        return _validate_action(action)


def _validate_action(action: np.ndarray) -> np.ndarray:
    require_finite(np.asarray(action), "The action")
    return action
