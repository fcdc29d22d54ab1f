"""Divides a table into episodes, and maps each of its arrays to their steps."""

import functools
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np

from t2r.episodes.boundaries import Boundaries, BoundaryRule, classify_key, find_boundaries
from t2r.episodes.episode_axis import find_axis_lengths
from t2r.episodes.limits import (
    MAX_EPISODES,
    MAX_KEYS,
    MAX_STEPS,
    validate_count,
    validate_step_shape,
)
from t2r.episodes.reader import Episode
from t2r.episodes.step_arrays import convert_image_rows, infer_episode_length, repeat_for_steps
from t2r.episodes.table import Table

_CUT_INDEX_KINDS = {"starts", "ends", "lengths"}


class TableEpisodes(NamedTuple):
    """The episodes of a table, the rule that divided them, and a key that has no steps."""

    episodes: list[Episode]
    rule: str
    index_key: str | None


def split_table(table: Table, rule: BoundaryRule = None, first_index: int = 0) -> TableEpisodes:
    """Returns the episodes of `table`.

    An array may have a row per step, an additional final observation per episode, a row per
    episode, or a single value. The last two are repeated at each step.

    Args:
        table: The arrays.
        rule: 'axis' for arrays of (episodes, steps, ...), or as for `find_boundaries`.
        first_index: The `index` of the first episode.

    Raises:
        ValueError: The table exceeds a limit, or its boundaries are invalid or ambiguous.
    """
    if not table.is_one_episode:
        validate_count(len(table.shapes), MAX_KEYS, "keys")
    layout: _ConcatenatedLayout | _AxisLayout
    if not table.is_one_episode and (lengths := find_axis_lengths(table, rule)) is not None:
        layout = _AxisLayout(table, lengths)
    else:
        layout = _ConcatenatedLayout(table, _find_table_boundaries(table, rule))
    episodes = [
        Episode(
            first_index + index,
            f"{table.location}, episode {index}" if len(layout.lengths) > 1 else table.location,
            length,
            functools.partial(layout.fetch_steps, index),
            final_keys=layout.final_keys,
            verify_files=functools.partial(layout.verify_files, index),
        )
        for index, length in enumerate(layout.lengths)
    ]
    return TableEpisodes(episodes, layout.rule, layout.index_key)


def _find_table_boundaries(table: Table, rule: BoundaryRule) -> Boundaries:
    row_count = table.step_count or infer_episode_length(dict(_list_row_counts(table)))
    validate_count(row_count, MAX_STEPS, "steps")
    if table.is_one_episode:
        return Boundaries(np.array([row_count]), "")
    return find_boundaries(table, row_count, rule)


def _list_row_counts(table: Table) -> Iterator[tuple[str, int]]:
    for key, shape in table.shapes.items():
        if shape and not _CUT_INDEX_KINDS & classify_key(key):
            yield key, shape[0]


class _KeysWithRowCount(Collection[str]):
    """Reads shapes on demand, so that opening a dataset does not open each array."""

    def __init__(self, table: Table, row_count: int) -> None:
        self._shapes = table.shapes
        self._row_count = row_count

    def __contains__(self, key: object) -> bool:
        return self._shapes.get(str(key), ())[:1] == (self._row_count,)

    def __iter__(self) -> Iterator[str]:
        return filter(self.__contains__, self._shapes)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _ConcatenatedLayout:
    """Episodes that follow each other along the first axis."""

    def __init__(self, table: Table, boundaries: Boundaries) -> None:
        validate_count(len(boundaries.ends), MAX_EPISODES, "episodes")
        self._table = table
        self._offsets = [0, *boundaries.ends.tolist()]
        self.lengths = np.diff(self._offsets).tolist()
        self.rule = boundaries.rule
        self.index_key = boundaries.index_key
        self.final_keys = _KeysWithRowCount(table, self._offsets[-1] + len(self.lengths))

    def fetch_steps(self, index: int, key: str, steps: slice) -> np.ndarray:
        shape = self._table.shapes[key]
        validate_step_shape(shape[1:])
        row_count = self._offsets[-1]
        if not shape:
            return repeat_for_steps(self._table.read_array(key, ()), steps)
        if shape[0] == row_count or key in self.final_keys:
            offset = self._offsets[index] + (index if key in self.final_keys else 0)
            rows = slice(offset + steps.start, offset + steps.stop)
            return convert_image_rows(self._table.read_array(key, (rows,)))
        if shape[0] == len(self.lengths):
            values = convert_image_rows(self._table.read_array(key, (slice(index, index + 1),)))
            return repeat_for_steps(values[0, ...], steps)
        owner = "episode" if len(self.lengths) == 1 else "file"
        raise ValueError(f"it has {shape[0]} rows, but the {owner} has {row_count} steps")

    def verify_files(self, index: int, key: str) -> None:
        self._table.verify_rows(key, range(*self._offsets[index : index + 2]))


class _AxisLayout:
    """Arrays of (episodes, steps, ...), in which short episodes are padded."""

    rule = "axis"
    index_key = None

    def __init__(self, table: Table, lengths: np.ndarray) -> None:
        self._table = table
        self.lengths = lengths.tolist()
        step_counts = {key: shape[1] for key, shape in table.shapes.items() if len(shape) > 1}
        self._max_length = infer_episode_length(step_counts)
        self.final_keys = {key for key in step_counts if step_counts[key] == self._max_length + 1}

    def fetch_steps(self, index: int, key: str, steps: slice) -> np.ndarray:
        shape = self._table.shapes[key]
        if shape[:1] not in ((), (len(self.lengths),)):
            raise ValueError(f"it has {shape[0]} rows, but there are {len(self.lengths)} episodes")
        if shape[1:2] == (self._max_length,) or key in self.final_keys:
            validate_step_shape(shape[2:])
            return convert_image_rows(self._table.read_array(key, (index, steps)))
        validate_step_shape(shape[1:])
        return repeat_for_steps(self._table.read_array(key, (index,) if shape else ()), steps)

    def verify_files(self, index: int, key: str) -> None:
        """Does nothing, because these arrays refer to no files."""
