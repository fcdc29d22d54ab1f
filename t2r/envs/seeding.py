"""The seed ranges of environments, and the check that an environment uses its seed."""

import copy

import gymnasium
import numpy as np

from t2r.errors import T2RError

# Training data, the selection of the best export and the final score each have their own episodes.
# All seeds fit a signed 32-bit integer, which is the limit of many simulators.
FIRST_SELECTION_SEED = 0
FIRST_ROLLOUT_SEED = 500_000_000
COLLECTION_SEEDS = range(1_000_000_000, 2**31)

_PROBE_SEED_COUNT = 3
_EXTERNAL_GENERATOR_SEED = -1  # Gymnasium's `np_random_seed` after an assignment to `np_random`.


def validate_seeding(env: gymnasium.Env, first_seed: int, allow_constant: bool) -> None:
    """Resets `env` twice with each of a few seeds, and compares the observations.

    Args:
        env: The environment.
        first_seed: The first of those seeds.
        allow_constant: Whether an environment that never reads the seed may have a constant
            initial state.

    Raises:
        T2RError: The environment ignores the seed.
    """
    seeds = range(first_seed, first_seed + _PROBE_SEED_COUNT)
    # An environment may reuse its observation arrays.
    observations = {seed: copy.deepcopy(env.reset(seed=seed)[0]) for seed in seeds}
    # The reverse order also exposes an environment that cycles through a list of initial states.
    if not all(_are_equal(env.reset(seed=seed)[0], observations[seed]) for seed in seeds[::-1]):
        reason = "two resets with the same seed returned different observations"
    elif (
        not allow_constant
        and env.unwrapped.np_random_seed not in (first_seed, _EXTERNAL_GENERATOR_SEED)
        and all(_are_equal(observations[first_seed], other) for other in observations.values())
    ):
        reason = "different seeds returned the same observation, and np_random was not seeded"
    else:
        return
    name = env.spec.id if env.spec else type(env.unwrapped).__name__
    raise T2RError(
        f"The environment '{name}' ignores reset(seed=): {reason}. Call super().reset(seed=seed) "
        "and draw from self.np_random. If it cannot be seeded, as with a real robot, pass "
        "check_seeding=False or --nocheck_seeding."
    )


def _are_equal(first_observation: object, second_observation: object) -> bool:
    try:
        np.testing.assert_equal(first_observation, second_observation)
    except AssertionError:
        return False
    return True
