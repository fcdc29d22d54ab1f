"""Data augmentation for the PushT task."""

import dataclasses
import functools
from collections.abc import Callable

import gin
import numpy as np

from t2r.episodes import IndexedReader, open_episodes
from t2r.io.filesystem import PathLike

_ARENA_SIZE = 512  # The goal is at the center of the square arena, rotated by 45 degrees.


@gin.configurable
class MirroredPushT(IndexedReader):
    """Reads the PushT demonstrations, reflected across the goal's diagonal axis.

    The arena, the block and the goal are symmetric about that axis, so the results are valid.

    Args:
        path: The PushT dataset.
    """

    format = "mirrored PushT"

    def __init__(self, path: PathLike = gin.REQUIRED) -> None:
        source = open_episodes(path)
        episodes = [
            dataclasses.replace(episode, fetch=functools.partial(_read_mirrored, episode.fetch))
            for episode in source.episodes()
        ]
        super().__init__(f"{source.path}, mirrored", ["state", "action"], episodes)


def _read_mirrored(fetch: Callable[[str, slice], np.ndarray], key: str, steps: slice) -> np.ndarray:
    values = fetch(key, steps)
    if key == "action":
        return _ARENA_SIZE - values[:, ::-1]
    angle = (np.pi / 2 - values[:, 4:]) % (2 * np.pi)
    return np.concatenate([_ARENA_SIZE - values[:, [1, 0, 3, 2]], angle], 1)
