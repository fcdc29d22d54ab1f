"""The conventions of RLDS for steps and episodes, which record files may also follow."""

import re
from collections.abc import Iterable
from types import MappingProxyType

from absl import logging

INVALID_EPISODE_KEYS = ("invalid", "episode_metadata/invalid")
INVALID_EPISODE_OMISSIONS = MappingProxyType(
    {"invalid episodes": "Any episode flagged 'invalid' is skipped, unless include_failed is set."}
)
_TRANSITION_KEY = re.compile(r"actions?([_/.].*)?|(rewards?|discounts?)([/.].*)?")
_MAX_LOGGED_EPISODES = 10


def find_transition_keys(step_keys: Iterable[str]) -> frozenset[str]:
    """Returns the action, reward and discount keys, which are invalid in an `is_last` step."""
    return frozenset(filter(_TRANSITION_KEY.fullmatch, step_keys))


def log_invalid_episode(location: str) -> None:
    """Logs that the episode at `location` is skipped."""
    message = "Skipping %s, which is flagged 'invalid'. Set include_failed to read it."
    logging.log_first_n(logging.WARNING, message, _MAX_LOGGED_EPISODES, location)
