"""Recognizes tables whose arrays are (episodes, steps, ...), and finds each episode's length."""

import re

import numpy as np

from t2r.episodes.boundaries import BoundaryRule, classify_key, normalize_name
from t2r.episodes.limits import MAX_EPISODES, MAX_STEPS, validate_count
from t2r.episodes.step_arrays import ACTION_KEYS, infer_episode_length
from t2r.episodes.table import Table

_MASK_NAME = re.compile("(is_)?valids?|((valid|step|attention)_)?masks?")
_PADDING_NAME = re.compile("is_pad(ded|ding)?")
_REWARD_NAME = re.compile("rewards?|rews")


def find_axis_lengths(table: Table, rule: BoundaryRule) -> np.ndarray | None:
    """Returns the episode lengths if the first axis of `table` is the episodes, and else None.

    Raises:
        ValueError: The second axis could be either the steps or an action chunk, or a mask
            is invalid.
    """
    if rule not in (None, "axis"):
        return None
    shapes = {key: shape for key, shape in table.shapes.items() if len(shape) > 1}
    max_length = infer_episode_length({key: shape[1] for key, shape in shapes.items()})
    sequence_shapes = {
        key: shape for key, shape in shapes.items() if shape[1] - max_length in (0, 1)
    }
    if rule is None and not _has_axis_shapes(table, sequence_shapes, max_length):
        return None
    if not sequence_shapes:
        raise ValueError("boundaries is 'axis', but no array has two axes")
    episode_count = next(iter(sequence_shapes.values()))[0]
    validate_count(episode_count, MAX_EPISODES, "episodes")
    validate_count(episode_count * max_length, MAX_STEPS, "steps")
    if (lengths := _read_lengths(table, (episode_count, max_length))) is not None:
        return lengths
    if rule is None:
        raise ValueError(
            f"its arrays start with the axes ({episode_count}, {max_length}). Set "
            "boundaries='axis' if those are (episodes, steps), or boundaries='file' if the first "
            "axis is the steps of one episode"
        )
    return np.full(episode_count, max_length)


def _has_axis_shapes(
    table: Table, sequence_shapes: dict[str, tuple[int, ...]], max_length: int
) -> bool:
    """Returns whether several arrays share two axes, and one has more axes than a step needs."""
    if len(sequence_shapes) < 2 or max_length < 2:
        return False
    is_marker = {key: bool(classify_key(key) - {"lengths"}) for key in table.shapes}
    if any(is_marker[key] and len(shape) == 1 for key, shape in table.shapes.items()):
        return False
    for key, shape in sequence_shapes.items():
        name = normalize_name(key)
        is_scalar_step = bool(is_marker[key] or _REWARD_NAME.fullmatch(name))
        if is_scalar_step or (name in ACTION_KEYS and len(shape) > 2):
            return True
    # Without actions, the arrays could also be images of one size.
    arrays = [shape for shape in table.shapes.values() if shape]
    return all(len(shape) == 3 for shape in arrays) and len(set(arrays)) > 1


def _read_lengths(table: Table, shape: tuple[int, int]) -> np.ndarray | None:
    """Returns the lengths according to a vector of lengths, a mask or terminal flags, or None."""
    episode_count, max_length = shape
    for key, key_shape in table.shapes.items():
        if key_shape == (episode_count,) and "lengths" in classify_key(key):
            lengths = table.read_column(key).astype(np.int64)
            if ((lengths < 0) | (lengths > max_length)).any():
                raise ValueError(f"'{key}' must be in [0, {max_length}], not {lengths}")
            return lengths
    flag_keys = [key for key in table.shapes if table.shapes[key] in (shape, (*shape, 1))]
    for key in flag_keys:
        is_padding = _PADDING_NAME.fullmatch(normalize_name(key))
        if is_padding or _MASK_NAME.fullmatch(normalize_name(key)):
            mask = (table.read_column(key).reshape(shape) != 0) != bool(is_padding)
            if (mask[:, 1:] > mask[:, :-1]).any():
                raise ValueError(f"'{key}' marks a valid step after padding")
            return mask.sum(1)
    end_keys = [key for key in flag_keys if "last" in classify_key(key)]
    if not end_keys:
        return None
    is_last = np.logical_or.reduce([table.read_column(key).reshape(shape) for key in end_keys])
    is_last[:, -1] = True
    if (is_last[:, :-1] > is_last[:, 1:]).sum(1).max(initial=0) > 1:
        raise ValueError(
            f"'{end_keys[0]}' ends several episodes in one row of the first axis. Reshape the "
            "arrays to (steps, ...)"
        )
    return is_last.argmax(1) + 1
