"""Determines which steps a model's specs need, and gathers windows from steps in memory."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t2r.episodes.segments import Segment
from t2r.errors import T2RError
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, collect_auxiliary_specs

Windows = dict[str, np.ndarray]  # By spec path, such as 'labels/action'; one row per window.
_MIN_REFERENCED_ROW_BYTES = 2**12


class Track(NamedTuple):
    """A named time series, with the spec of one step. Specs with any window can share it."""

    name: str
    spec: ExtendedTensorSpec


@dataclasses.dataclass(frozen=True)
class LoadedSegment:
    """The data of a segment.

    Attributes:
        steps: The current step of each window.
        episode_length: The number of steps in the segment's episode.
        rows: For each track, its first loaded step and its values.
        short_tracks: The tracks that end one step early, because their last step is invalid.
    """

    steps: range
    episode_length: int
    rows: dict[Track, tuple[int, np.ndarray]]
    short_tracks: Collection[Track] = ()


class WindowPlan:
    """The tracks and the step offsets that a set of specs needs.

    Attributes:
        specs: The specs by path, without auxiliary tensors.
        tracks: The track of each path.
        offset_ranges: For each track, the minimum and the maximum offset from the current step.
    """

    def __init__(self, specs: TensorSpecStruct) -> None:
        auxiliary_specs = collect_auxiliary_specs(specs)
        self.specs = {path: spec for path, spec in specs.items() if path not in auxiliary_specs}
        self.tracks = {path: _create_track(path, spec) for path, spec in self.specs.items()}
        self.offset_ranges: dict[Track, tuple[int, int]] = {}
        for path, track in self.tracks.items():
            offsets = (*(self.specs[path].window or ()), *self.offset_ranges.get(track, (0,)))
            self.offset_ranges[track] = min(offsets), max(offsets)

    def get_window_steps(
        self,
        episode_length: int,
        stride: int,
        pad_edges: bool,
        short_tracks: Collection[Track] = (),
    ) -> range:
        """Returns the current step of each window of an episode.

        The last step has no window if a spec needs its value from one of `short_tracks`.
        """
        short_offsets = [
            max(self.specs[path].window or (0,))
            for path, track in self.tracks.items()
            if track in short_tracks
        ]
        if pad_edges:
            return range(0, episode_length - any(offset >= 0 for offset in short_offsets), stride)
        min_offsets, max_offsets = zip(*self.offset_ranges.values(), strict=True)
        max_offset = max([*max_offsets, *(offset + 1 for offset in short_offsets)])
        return range(-min(min_offsets), episode_length - max_offset, stride)

    def get_row_range(self, track: Track, segment: Segment) -> tuple[int, int]:
        """Returns the (start, stop) steps that the windows of `segment` read from `track`."""
        min_offset, max_offset = self.offset_ranges[track]
        start = max(segment.steps[0] + min_offset, 0)
        return start, min(segment.steps[-1] + max_offset + 1, segment.episode.length)

    def gather_windows(
        self,
        current_steps: np.ndarray,
        last_steps: np.ndarray,
        take_rows: Callable[[Track, np.ndarray], np.ndarray | None],
        is_short: Mapping[Track, np.ndarray],
    ) -> Windows:
        """Builds windows. Steps outside an episode repeat its edge, and are false in the mask.

        Args:
            current_steps: The current step of each window.
            last_steps: The last step of each window's episode.
            take_rows: Takes a track and steps of shape ([offsets,] windows). Returns the values
                with shape (windows, [offsets,] ...), or None if the dataset lacks the track.
            is_short: For some tracks, whether the last step is invalid in each window's episode.
        """
        windows = {}
        for path, track in self.tracks.items():
            spec = self.specs[path]
            steps = current_steps
            if spec.window:
                # NumPy is faster when the long axis, that of the windows, is last.
                unclipped_steps = np.array(spec.window, np.int32)[:, None] + current_steps
                max_steps = last_steps - is_short[track] if track in is_short else last_steps
                steps = np.maximum(np.minimum(unclipped_steps, max_steps), 0)
                mask = np.ascontiguousarray((steps == unclipped_steps).T)
                windows[Auxiliary.IN_EPISODE.build_key(path)] = mask
            if (rows := take_rows(track, steps)) is not None:
                windows[path] = rows
            if spec.is_optional:
                is_present = np.full(len(current_steps), rows is not None)
                windows[Auxiliary.PRESENT.build_key(path)] = is_present
        return windows


class StepTable:
    """Stores each step of `segments` once, and gathers their windows by index."""

    def __init__(self, plan: WindowPlan, segments: Sequence[LoadedSegment]) -> None:
        self._plan = plan
        ranges = [segment.steps for segment in segments]
        self._segment_indices = np.arange(len(ranges), dtype=np.int32).repeat([*map(len, ranges)])
        self._current_steps = np.concatenate(
            [np.arange(steps.start, steps.stop, steps.step, dtype=np.int32) for steps in ranges]
        )
        self._last_steps = np.array([segment.episode_length - 1 for segment in segments], np.int32)
        self._is_short = {
            track: np.array([track in segment.short_tracks for segment in segments])
            for track in {track for segment in segments for track in segment.short_tracks}
        }
        self._columns = {}
        self._row_offsets = {}  # For each segment, the row index minus the step index.
        for track in segments[0].rows:
            first_steps, arrays = zip(*(segment.rows[track] for segment in segments), strict=True)
            self._columns[track] = _ConcatenatedRows(arrays)
            self._row_offsets[track] = np.cumsum([0, *map(len, arrays[:-1])]) - first_steps

    def __len__(self) -> int:
        return len(self._current_steps)

    def gather_windows(self, indices: np.ndarray) -> Windows:
        """Returns the windows at `indices`, each of which is in [0, len(self))."""
        segment_indices = self._segment_indices[indices]

        def take_rows(track: Track, steps: np.ndarray) -> np.ndarray | None:
            if track not in self._columns:
                return None
            row_indices = steps + self._row_offsets[track][segment_indices]
            return self._columns[track].take_rows(row_indices.T)

        last_steps = self._last_steps[segment_indices]
        is_short = {track: flags[segment_indices] for track, flags in self._is_short.items()}
        current_steps = self._current_steps[indices]
        return self._plan.gather_windows(current_steps, last_steps, take_rows, is_short)


class _ConcatenatedRows:
    """Indexes several arrays as one. Large rows are referenced, so that joining copies nothing."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._row_shape = arrays[0].shape[1:]
        self._has_references = arrays[0][:1].nbytes >= _MIN_REFERENCED_ROW_BYTES
        if self._has_references:
            self._rows = np.fromiter((row for array in arrays for row in array), object)
        else:
            self._rows = np.concatenate(arrays)

    def take_rows(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows.take(indices, 0)
        if not self._has_references:
            return rows
        return np.concatenate(rows.ravel()).reshape(*indices.shape, *self._row_shape)


def concatenate_windows(chunks: Sequence[Mapping[str, np.ndarray]]) -> Windows:
    """Concatenates chunks of windows, without copying a single chunk."""
    if len(chunks) == 1:
        return dict(chunks[0])
    return {path: np.concatenate([chunk[path] for chunk in chunks]) for path in chunks[0]}


def _create_track(path: str, spec: ExtendedTensorSpec) -> Track:
    if spec.is_sequence or spec.is_varlen or not spec.shape.is_fully_defined():
        raise T2RError(
            f"{path} must have a fixed shape to be read from episodes. To read several steps, set "
            "the spec's `window`."
        )
    if spec.window and spec.shape[:1] != [len(spec.window)]:
        raise T2RError(
            f"{path} has a window of {len(spec.window)} steps, so its shape must start with "
            f"{len(spec.window)}, but it is {spec.shape}."
        )
    step_shape = spec.shape[1:] if spec.window else spec.shape
    return Track(spec.name or path.partition("/")[2], ExtendedTensorSpec(step_shape, spec.dtype))
