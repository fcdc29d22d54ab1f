"""Divides episodes into segments, and loads only the keys and steps that their windows need."""

import functools
import itertools
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import tensorflow as tf
from absl import logging

from t2r.episodes.columns import Column, UnknownKeyError
from t2r.episodes.limits import MAX_STEPS
from t2r.episodes.reader import Episode
from t2r.episodes.segments import Segment, SegmentList
from t2r.episodes.selection import Selection
from t2r.episodes.windows import LoadedSegment, Track, WindowPlan
from t2r.errors import T2RError

_BYTES_PER_WINDOW = 24  # Its entries in the StepTable and in the shuffled order.
_BYTES_PER_STRING = 128
_SCAN_SEGMENT_BYTES = 2**26


class SegmentLoader:
    """Validates one dataset against a plan, and loads its segments.

    Args:
        selection: The episodes.
        plan: The tracks and offsets to load.
        spec_owner: The class that declares the specs, for error messages.
        stride: The number of steps between consecutive windows.
        pad_edges: Whether to include windows that extend past an episode's edge.

    Attributes:
        columns: The column of each track, except optional tracks that the dataset lacks.
        encoded_tracks: The image tracks that stay JPEG or PNG bytes until a batch needs them.

    Raises:
        T2RError: A required track is missing, or a column does not match its spec.
    """

    def __init__(
        self,
        selection: Selection,
        plan: WindowPlan,
        spec_owner: str,
        stride: int = 1,
        pad_edges: bool = True,
    ) -> None:
        self.selection = selection
        self.plan = plan
        self._stride = stride
        self._pad_edges = pad_edges
        self.columns: dict[Track, Column] = {}
        for path, track in plan.tracks.items():
            try:
                column = self.columns[track] = selection.create_column(track.name)
            except UnknownKeyError as error:
                if not plan.specs[path].is_optional:
                    raise T2RError(f"{error} {spec_owner} declares it as {path}.") from None
                logging.warning(f"{error} The optional {path} will be marked as absent.")
                continue
            if not column.is_compatible_with(track.spec):
                has_extra_axis = track.spec.shape[1:] == column.spec.shape
                hint = " To read several steps, set the spec's `window`." if has_extra_axis else ""
                raise T2RError(
                    f"{selection.reader.path}: a step of '{column.name}' is {column}, but "
                    f"{spec_owner} declares {track.spec.dtype.name} {track.spec.shape} for "
                    f"{path}.{hint}"
                )
        # A model that reads `is_terminal` of the next step never trains on an episode's last step.
        self._skips_last_step = any(
            track.name == "is_terminal" and max_offset
            for track, (_, max_offset) in plan.offset_ranges.items()
        )
        self.encoded_tracks = {
            track
            for track, column in self.columns.items()
            if column.is_encoded and track.spec.dtype != tf.string
        }

    @property
    def has_known_sizes(self) -> bool:
        """Whether `compute_size` is exact without loading the segment."""
        return not self.selection.reader.file_bytes and not self._list_file_tracks()

    def create_segment(self, episode: Episode) -> Segment:
        """Returns all windows of `episode`, which may be none."""
        short_tracks = self._list_short_tracks(episode)
        steps = self.plan.get_window_steps(
            episode.length, self._stride, self._pad_edges, short_tracks
        )
        return Segment(episode, steps)

    def split_episodes(self, episodes: Iterable[Episode], max_bytes: int) -> Iterable[Segment]:
        """Returns segments of about `max_bytes` or less; a SegmentList if `episodes` is a list."""
        window_bytes = self.step_bytes * self._stride + _BYTES_PER_WINDOW
        max_windows = max(max_bytes // window_bytes, 1)
        segments = map(self.create_segment, episodes)
        if isinstance(episodes, Sequence):
            return SegmentList(list(segments), max_windows)
        # An episode with `bytes_read` is entirely in memory, whichever steps are loaded.
        return itertools.chain.from_iterable(
            SegmentList([segment], MAX_STEPS if segment.episode.bytes_read else max_windows)
            for segment in segments
        )

    def load_segment(self, segment: Segment, decode_images: bool = False) -> LoadedSegment:
        """Reads a segment. `encoded_tracks` stay encoded unless `decode_images` is set."""
        episode = segment.episode
        rows = {}
        for track, column in self.columns.items():
            start, stop = self.plan.get_row_range(track, segment)
            values = column.read(episode, start, stop, track.spec)
            if self._skips_last_step and stop == episode.length > 1 and column.is_short(episode):
                # The model masks this step, but statistics must not see its placeholder.
                previous_row = column.read(episode, stop - 2, stop - 1, track.spec)
                values = np.concatenate([values[:-1], previous_row])
            is_image = column.is_encoded and track.spec.dtype != tf.string
            # Decoding rejects an empty file, which would later be mistaken for padding.
            if is_image and (decode_images or track not in self.encoded_tracks or not all(values)):
                values = column.decode_images(values, track.spec, episode.location)
            if self._skips_last_step and track.name == "reward":
                _reject_final_reward(column, segment)
            rows[track] = start, values
        return LoadedSegment(segment.steps, episode.length, rows, self._list_short_tracks(episode))

    def compute_size(self, segment: Segment, loaded_segment: LoadedSegment | None = None) -> int:
        """Returns the bytes of a segment. Without `loaded_segment`, images count as decoded."""
        size = len(segment.steps) * _BYTES_PER_WINDOW
        file_tracks = self._list_file_tracks() if loaded_segment else ()
        for track in self.columns:
            start, stop = self.plan.get_row_range(track, segment)
            if loaded_segment and track in file_tracks:
                _, files = loaded_segment.rows[track]
                size += sum(map(len, files)) + (stop - start) * _BYTES_PER_STRING
            else:
                size += (stop - start) * _get_step_bytes(track)
        return size

    def find_non_finite(self) -> str | None:
        """Returns a message that locates the first NaN or infinity, or None if there is none."""
        float_tracks = [track for track in self.columns if track.spec.dtype.is_floating]
        for segment in self.split_episodes(self.selection.episodes(), _SCAN_SEGMENT_BYTES):
            start, stop = segment.steps[0], segment.steps[-1] + 1
            for track in float_tracks:
                column = self.columns[track]
                values = column.read(segment.episode, start, stop, track.spec)
                if len(indices := np.argwhere(~np.isfinite(values))):
                    location = f"{segment.episode.location}, step {start + indices[0, 0]}"
                    return f"{location}: '{column.name}' is not finite."
        return None

    @functools.cached_property
    def step_bytes(self) -> int:
        """The size of one loaded step, in which image files have the size of the first file."""
        file_tracks = self._list_file_tracks()
        return sum(
            column.encoded_bytes + _BYTES_PER_STRING
            if track in file_tracks
            else _get_step_bytes(track)
            for track, column in self.columns.items()
        )

    def _list_short_tracks(self, episode: Episode) -> Collection[Track]:
        if self._skips_last_step or not episode.invalid_last_keys:
            return ()
        return {track for track, column in self.columns.items() if column.is_short(episode)}

    def _list_file_tracks(self) -> Collection[Track]:
        """Returns the tracks whose loaded values are image files, including string specs."""
        return [
            track
            for track, column in self.columns.items()
            if column.is_encoded and (track in self.encoded_tracks or track.spec.dtype == tf.string)
        ]


def _reject_final_reward(column: Column, segment: Segment) -> None:
    """A reward that the format declares invalid is ignored, unless it is the episode's only one."""
    episode = segment.episode
    is_short = column.is_short(episode)
    if segment.steps[-1] + segment.steps.step < episode.length - is_short:
        return
    [reward] = column.read(episode, episode.length - 1, episode.length)
    if reward.any() and not (is_short and column.read(episode, 0, episode.length - 1).any()):
        raise T2RError(
            f"{episode.location}: the reward {reward} of the last step would be ignored, because "
            "the step has no next state. Store the final observation as an extra step with "
            "reward 0."
        )


def _get_step_bytes(track: Track) -> int:
    spec = track.spec
    element_bytes = _BYTES_PER_STRING if spec.dtype == tf.string else spec.dtype.size
    return spec.shape.num_elements() * element_bytes
