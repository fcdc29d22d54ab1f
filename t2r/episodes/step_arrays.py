"""Maps stored arrays to the steps of episodes, by the same rules in every format."""

import collections
import functools
from collections.abc import Mapping

import numpy as np

from t2r.episodes.limits import MAX_EPISODES, validate_count
from t2r.episodes.reader import Episode, FetchFn
from t2r.errors import T2RError

ACTION_KEYS = ("action", "actions", "acts")
_IMAGE_SIGNATURES = (
    b"\xff\xd8\xff\xe0",
    b"\xff\xd8\xff\xe1",
    b"\xff\xd8\xff\xdb",
    b"\x89PNG\r\n\x1a\n",
)


def repeat_for_steps(value: np.ndarray, steps: slice) -> np.ndarray:
    """Broadcasts a value that an episode stores once to one row per step in `steps`."""
    return np.broadcast_to(value, (steps.stop - steps.start, *value.shape))


def infer_episode_length(row_counts: Mapping[str, int]) -> int:
    """Returns the step count of an episode, given the row count of each of its keys.

    It is the number of actions or, without actions, the row count that covers the most rows. If
    another array is one row shorter, the extra row is a final observation and is not counted.
    """
    action_counts = [count for key, count in row_counts.items() if key.lower() in ACTION_KEYS]
    frequencies = collections.Counter(action_counts or row_counts.values())
    length = max(frequencies, key=lambda count: count * frequencies[count], default=0)
    return length - 1 if length - 1 in frequencies else length


def validate_row_count(row_count: int, episode_length: int) -> None:
    """Raises ValueError unless an array has one row per step, and at most a final observation."""
    if row_count not in (episode_length, episode_length + 1):
        raise ValueError(f"it has {row_count} rows, but the episode has {episode_length} steps")


def split_into_episodes(
    episode_ends: np.ndarray, path: str, fetch_rows: FetchFn, first_index: int = 0
) -> list[Episode]:
    """Divides a table of concatenated episodes.

    Args:
        episode_ends: For each episode, the index one past its last row.
        path: The table's file, which prefixes each episode's location.
        fetch_rows: Takes a key and a slice of the table's rows, and returns their values.
        first_index: The `index` of the first episode.

    Raises:
        T2RError: `episode_ends` is not a non-decreasing vector of integers.
    """
    validate_count(episode_ends.size, MAX_EPISODES, "episodes")
    starts = np.append(0, episode_ends)[:-1]
    if episode_ends.ndim != 1 or episode_ends.dtype.kind not in "iu" or any(episode_ends < starts):
        raise T2RError(f"{path}: episode_ends must be non-decreasing integers, not {episode_ends}.")

    def fetch_steps(first_row: int, key: str, steps: slice) -> np.ndarray:
        return fetch_rows(key, slice(first_row + steps.start, first_row + steps.stop))

    return [
        Episode(
            first_index + index,
            f"{path}, episode {index}" if len(episode_ends) > 1 else path,
            int(end - start),
            functools.partial(fetch_steps, int(start)),
        )
        for index, (start, end) in enumerate(zip(starts, episode_ends, strict=True))
    ]


def convert_image_rows(rows: np.ndarray) -> np.ndarray:
    """Converts uint8 rows that are JPEG or PNG files, zero-padded or ragged, to bytes.

    Any other array is returned unchanged.
    """
    first_row = rows[0] if len(rows) else None
    if not isinstance(first_row, np.ndarray) or first_row.dtype != np.uint8 or first_row.ndim != 1:
        return rows
    # A dropped frame is an empty or all-zero row, so any row can identify the array.
    if not any(row[:8].tobytes().startswith(_IMAGE_SIGNATURES) for row in rows):
        return rows
    return np.array([row.tobytes().rstrip(b"\0") for row in rows], object)
