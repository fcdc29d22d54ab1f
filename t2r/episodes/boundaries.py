"""Finds the episode boundaries in a table, from its marker columns or an explicit rule."""

import functools
import math
import re
from typing import NamedTuple

import numpy as np

from t2r.episodes.limits import MAX_EPISODES, validate_count
from t2r.episodes.table import Table
from t2r.episodes.text_times import parse_times
from t2r.errors import T2RError, format_suggestion

type BoundaryRule = str | int | None

# The patterns apply to the result of `normalize_name`.
_EPISODE = "(ep|(episode|traj|trajectory|demo|demonstration|trial|rollout)s?)"
_INDEX = "(index|indices|idxs?|ids?|number|num|no|nr|name|count|counter)"
_GROUP = "(run|session|sequence|seq|take|recording)"
_PATTERNS = {
    "ends": f"{_EPISODE}_?ends?(_?{_INDEX})?",
    "starts": f"{_EPISODE}_?(starts?|begins?|offsets|boundaries)(_?{_INDEX})?|cuts|cut_{_INDEX}",
    "lengths": f"({_EPISODE}_?)?(lengths|lens)|{_EPISODE}_?(length|len)",
    "id": f"{_EPISODE}(_?{_INDEX})?|(n|num|id)_{_EPISODE}",
    "group": f"run|session|{_GROUP}_?(index|idx|id|name)|run_?{_INDEX}",
    "first": f"is_?(first|start)(_step)?|first_step|new_{_EPISODE}|(is_)?{_EPISODE}_?starts?",
    "last": (
        "(is_?)?(dones?|terminals?|terminated|terminations?|truncated|truncations?|truncs?)"
        f"|is_?(last|end)(_step)?|last_step|timeouts|end_of_{_EPISODE}"
        f"|(is_)?{_EPISODE}_?(ends?|done|over)"
    ),
    "ambiguous first": "first|start|reset|is_reset",
    "ambiguous last": "last|end|(is_)?timeout|timed_out",
    "counter": f"({_EPISODE}_?)?(step|time_?step|frame)(_?{_INDEX})?|step_in_{_EPISODE}",
    "time": "(t|ts|(elapsed_|sim_)?time|time_?stamps?|stamp|datetime)(_(s|secs?|seconds|[mun]s))?",
}
_EXPLICIT_KINDS = ("id", "first", "last", "starts", "ends", "lengths", "time")
_MAX_GAP_PERIODS = 100
_MAX_COMPARED_VALUES = 1024


class Boundaries(NamedTuple):
    """The index one past each episode's last row, the rule, and a key that has no steps."""

    ends: np.ndarray
    rule: str
    index_key: str | None = None


@functools.lru_cache(2**15)
def normalize_name(key: str) -> str:
    """Returns `key` in snake case, without a unit in brackets or a prefix such as 'meta/'."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.replace("#", " number")).lower()
    name = re.sub(r"^(steps|data|meta|next)[./]|\s*[(\[][^\d)\]]*[)\]]\s*$", "", name)
    return re.sub(r"[\W_]+", "_", name).strip("_")


@functools.lru_cache(2**15)
def classify_key(key: str) -> frozenset[str]:
    """Returns the kinds of boundary marker that the name `key` can denote."""
    name = normalize_name(key)
    return frozenset(kind for kind, pattern in _PATTERNS.items() if re.fullmatch(pattern, name))


def find_boundaries(table: Table, row_count: int, rule: BoundaryRule = None) -> Boundaries:
    """Divides the `row_count` rows of `table` into episodes.

    Args:
        table: The concatenated episodes.
        row_count: The number of steps in the table.
        rule: None to detect the markers, 'file' for one episode, an episode length, or
            'KIND:KEY', where KIND is id, first, last, starts, ends, lengths or time.

    Raises:
        T2RError: `rule` is invalid.
        ValueError: The markers are inconsistent, or the rows are not in temporal order.
    """
    if not row_count or rule == "file":
        return Boundaries(np.array([row_count]), "one episode per file")
    finder = _BoundaryFinder(table, row_count)
    return finder.detect_boundaries() if rule is None else finder.apply_rule(rule)


class _BoundaryFinder:
    def __init__(self, table: Table, row_count: int) -> None:
        self._table = table
        self._row_count = row_count
        self._marker_keys = [key for key in table.shapes if classify_key(key)]

    def apply_rule(self, rule: str | int) -> Boundaries:
        if isinstance(rule, int):
            if rule < 1 or self._row_count % rule:
                raise ValueError(f"its {self._row_count} rows are not episodes of {rule} steps")
            return Boundaries(np.arange(rule, self._row_count + 1, rule), f"every {rule} steps")
        kind, _, key = rule.partition(":")
        if kind not in _EXPLICIT_KINDS or not key:
            raise T2RError(
                "boundaries must be 'file', 'axis', an episode length, or 'KIND:KEY' with a KIND "
                f"of {', '.join(_EXPLICIT_KINDS)}, such as 'id:trial'. Got {rule!r}."
            )
        if key not in self._table.shapes:
            suggestion = format_suggestion(key, self._table.shapes)
            raise T2RError(f"{self._table.location} has no key '{key}'. {suggestion}")
        if kind in ("starts", "ends", "lengths"):
            return self._read_cut_indices(kind, key)
        if kind == "id":
            is_boundary = self._find_id_changes([key])
        elif kind == "time":
            if (times := self._read_times(key)) is None:
                raise ValueError(f"'{key}' must contain numbers or ISO 8601 times")
            is_boundary = (np.diff(times) < 0) | _find_gaps(np.diff(times))
        else:
            flags = self._read_flags(key)
            is_boundary = flags[1:] if kind == "first" else flags[:-1]
        return self._create_boundaries(is_boundary, f"{kind}:{key}")

    def detect_boundaries(self) -> Boundaries:
        for kind in ("ends", "starts", "lengths"):
            for key in self._marker_keys:
                if kind in classify_key(key) and self._has_cut_indices(key):
                    return self._read_cut_indices(kind, key)
        is_boundary, rules = self._read_markers()
        # With ids, a counter that restarts has overflowed.
        counter_keys = [] if self._list_columns("id") else self._list_columns("counter")
        for key in counter_keys + self._list_columns("time"):
            if (times := self._read_times(key)) is None:
                continue
            if (is_reset := _find_resets(times, is_boundary)).any():
                is_boundary |= is_reset
                rules.append(f"resets of '{key}'")
            self._validate_order(key, times, is_boundary, has_markers=bool(rules))
        if not rules:
            self._reject_episode_arrays()
        return self._create_boundaries(is_boundary, ", ".join(rules) or "one episode per file")

    def _read_markers(self) -> tuple[np.ndarray, list[str]]:
        """Returns whether an episode ends after each row but the last, and the rules applied."""
        if id_keys := self._list_columns("id"):
            id_keys += filter(self._is_group_id, self._list_columns("group"))
            if (is_boundary := self._find_id_changes(id_keys)).any():
                return is_boundary, [f"id:{key}" for key in id_keys]
        is_boundary = np.zeros(self._row_count - 1, bool)
        rules = []
        for key in self._list_flag_columns("first", edge_row=0):
            is_boundary |= self._read_flags(key)[1:]
            rules.append(f"first:{key}")
        if not rules:
            for key in self._list_flag_columns("last", edge_row=-1):
                flags = self._read_flags(key)
                # Within one id, a flag that stays set until the last row marks success.
                is_boundary |= flags[:-1] & ~flags[1:] if id_keys else flags[:-1]
                rules.append(f"last:{key}")
            if (is_discontinuous := self._find_discontinuities()) is not None:
                is_boundary |= is_discontinuous
                rules.append("next observations")
        for key in filter(self._is_group_id, self._list_columns("group")):
            is_boundary |= self._find_id_changes([key])
            rules.append(f"id:{key}")
        return is_boundary, [f"id:{key}" for key in id_keys] + rules

    def _list_columns(self, kind: str) -> list[str]:
        """Returns the keys of the marker `kind` that have one value per row."""
        shapes = ((self._row_count,), (self._row_count, 1))
        return [
            key
            for key in self._marker_keys
            if kind in classify_key(key) and self._table.shapes[key] in shapes
        ]

    def _list_flag_columns(self, kind: str, edge_row: int) -> list[str]:
        """A name such as 'start' is a marker only if it is binary, and set in `edge_row`."""
        keys = self._list_columns(kind)
        for key in self._list_columns(f"ambiguous {kind}"):
            values = self._read_vector(key)
            if _is_binary(values) and not values.all() and (keys or values[edge_row]):
                keys.append(key)
        return keys

    def _is_group_id(self, key: str) -> bool:
        """Returns False for a per-row counter, and for a state such as a 0/1 column 'run'."""
        values = self._read_vector(key)
        change_count = int(np.count_nonzero(values[1:] != values[:-1]))
        is_toggle = _is_binary(values) and change_count > 1
        return 0 < change_count < self._row_count // 2 and not is_toggle

    def _has_cut_indices(self, key: str) -> bool:
        shape = self._table.shapes[key]
        if len(shape) != 1 or shape[0] > self._row_count:
            return False
        if shape[0] < self._row_count:
            return True
        is_one_step_each = np.array_equal(self._read_vector(key), np.arange(1, shape[0] + 1))
        return is_one_step_each and "ends" in classify_key(key)

    def _read_cut_indices(self, kind: str, key: str) -> Boundaries:
        validate_count(math.prod(self._table.shapes[key]), MAX_EPISODES, "episodes")
        indices = self._table.read_column(key).ravel()
        if indices.dtype.kind not in "iuf" or (indices % 1).any():
            raise ValueError(f"'{key}' must contain integers, not {indices}")
        ends = indices.astype(np.int64)
        if kind == "lengths":
            ends = ends.cumsum()
        elif kind == "starts":
            ends = np.append(ends[(ends != 0) & (ends != self._row_count)], self._row_count)
        if (np.diff(ends, prepend=0) < 0).any():
            raise ValueError(f"'{key}' must give non-decreasing row indices, not {ends}")
        if (end := ends[-1] if len(ends) else 0) != self._row_count:
            raise ValueError(f"its episodes end at {end}, but it has {self._row_count} steps")
        return Boundaries(ends, f"{kind}:{key}", key)

    def _find_id_changes(self, keys: list[str]) -> np.ndarray:
        columns = list(map(self._read_vector, keys))
        is_boundary = np.logical_or.reduce([column[1:] != column[:-1] for column in columns])
        validate_count(int(is_boundary.sum()), MAX_EPISODES, "episodes")
        previous_ids = set()
        for row in [0, *np.flatnonzero(is_boundary) + 1]:
            if (episode_id := tuple(column[row] for column in columns)) in previous_ids:
                raise ValueError(
                    f"an episode's rows are not contiguous at {self._table.describe_row(row)}. "
                    f"Sort them by '{keys[0]}', or set boundaries"
                )
            previous_ids.add(episode_id)
        return is_boundary

    def _find_discontinuities(self) -> np.ndarray | None:
        """Compares each next observation with the next row. D4RL may store no other timeouts."""
        shapes = self._table.shapes
        for key in ("observations", "obs"):
            shape = shapes.get(key, ())
            is_vector = len(shape) == 2 and shape[1] <= _MAX_COMPARED_VALUES
            if is_vector and shape == shapes.get(f"next_{key}") and "timeouts" not in shapes:
                next_rows = self._table.read_column(f"next_{key}")[:-1]
                rows = self._table.read_column(key)[1:]
                return ~np.isclose(next_rows, rows, atol=1e-5, equal_nan=True).all(1)
        return None

    def _validate_order(
        self, key: str, times: np.ndarray, is_boundary: np.ndarray, has_markers: bool
    ) -> None:
        intervals = np.diff(times)
        problems = {"decreases": intervals < 0}
        if "time" in classify_key(key):
            problems["repeats"] = intervals == 0
            if not has_markers:
                problems[f"jumps by over {_MAX_GAP_PERIODS} periods"] = _find_gaps(intervals)
        for problem, is_affected in problems.items():
            if len(rows := np.flatnonzero(is_affected & ~is_boundary) + 1):
                raise ValueError(
                    f"'{key}' {problem} at {self._table.describe_row(rows[0])}. Correct the rows, "
                    f"or set boundaries: 'time:{key}' starts an episode at each decrease or jump, "
                    "and 'file' or 'id:KEY' accepts the rows in their stored order"
                )

    def _reject_episode_arrays(self) -> None:
        for key, shape in self._table.shapes.items():
            has_episode_rows = bool(shape) and 1 < shape[0] < self._row_count - 1
            if has_episode_rows and re.match(f"{_EPISODE}_", normalize_name(key)):
                raise ValueError(
                    f"'{key}' has {shape[0]} rows, which suggests {shape[0]} episodes, but no key "
                    "marks their boundaries. Set boundaries"
                )

    def _read_vector(self, key: str) -> np.ndarray:
        if (shape := self._table.shapes[key]) not in ((self._row_count,), (self._row_count, 1)):
            raise ValueError(f"'{key}' has the shape {shape}, but expected ({self._row_count},)")
        return self._table.read_column(key).ravel()

    def _read_flags(self, key: str) -> np.ndarray:
        values = self._read_vector(key)
        if values.dtype.kind not in "biuf":
            raise ValueError(f"'{key}' must contain booleans or numbers, not {values[0]!r}")
        return np.nan_to_num(values) != 0

    def _read_times(self, key: str) -> np.ndarray | None:
        """Returns signed numbers, or None if `key` is neither numeric nor in ISO 8601."""
        values = self._read_vector(key)
        if values.dtype.kind in "OSU":
            return parse_times(values)
        if values.dtype.kind == "f":
            return values
        return values.astype(np.int64) if values.dtype.kind in "iuMm" else None

    def _create_boundaries(self, is_boundary: np.ndarray, rule: str) -> Boundaries:
        return Boundaries(np.append(np.flatnonzero(is_boundary) + 1, self._row_count), rule)


def _is_binary(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf" and bool(((values == 0) | (values == 1)).all())


def _find_resets(times: np.ndarray, is_boundary: np.ndarray) -> np.ndarray:
    """Returns where `times` falls to exactly its first value, except at known boundaries."""
    return (times[1:] < times[:-1]) & (times[1:] == times[0]) & ~is_boundary


def _find_gaps(intervals: np.ndarray) -> np.ndarray:
    periods = intervals[intervals > 0]
    if len(periods) and periods.max() <= _MAX_GAP_PERIODS * periods.min():  # Avoids the median.
        return np.zeros(len(intervals), bool)
    return intervals > _MAX_GAP_PERIODS * (np.median(periods) if len(periods) else 0)
