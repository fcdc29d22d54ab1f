"""Lists the frames of a video without decoding them."""

import dataclasses
import functools
from typing import TYPE_CHECKING

import numpy as np

from t2r.episodes.limits import MAX_STEPS, validate_count, validate_step_shape

if TYPE_CHECKING:
    from av import VideoStream
    from av.container import InputContainer

_MAX_REORDERED_FRAMES = 16  # The limit of H.264 and HEVC.
_MIN_TIME_TOLERANCE = 1e-4  # LeRobot's default, in seconds.


@dataclasses.dataclass(frozen=True)
class FrameIndex:
    """The frames of a video. A frame's position is its index in presentation order.

    Attributes:
        pts: The sorted presentation timestamps, in units of `time_base`.
        key_positions: The sorted positions from which decoding can start. The first is 0.
        time_base: The duration of one timestamp unit, in seconds.
        size: The height and the width of a frame.
        bit_depth: The number of bits in each value of the first plane.
    """

    pts: np.ndarray
    key_positions: np.ndarray
    time_base: float
    size: tuple[int, int]
    bit_depth: int

    @property
    def nbytes(self) -> int:
        """The memory use, including `times`."""
        return 2 * self.pts.nbytes + self.key_positions.nbytes

    @functools.cached_property
    def times(self) -> np.ndarray:
        """The presentation time of each frame, in seconds."""
        return self.pts * self.time_base

    def find_range(self, start_time: float, stop_time: float) -> range:
        """Returns the positions in [start_time, stop_time), allowing for rounded times."""
        bounds = np.array([start_time, stop_time]) - self._time_tolerance
        return range(*self.times.searchsorted(bounds).tolist())

    def find_key_position(self, position: int) -> int:
        """Returns the last of `key_positions` at or before `position`."""
        return int(self.key_positions[self.key_positions.searchsorted(position, "right") - 1])

    @functools.cached_property
    def _time_tolerance(self) -> float:
        intervals = np.diff(self.times)
        return max(intervals.min() / 2 if len(intervals) else 0, _MIN_TIME_TOLERANCE)


def read_frame_index(container: InputContainer, stream: VideoStream) -> FrameIndex:
    """Returns the index from the header if that is sufficient, and otherwise from all packets.

    Raises:
        ValueError: The video has no frames, or exceeds a limit.
    """
    codec = stream.codec_context
    validate_count(stream.frames, MAX_STEPS, "frames")
    validate_step_shape((codec.height, codec.width, 3))
    pts, is_key = _read_header(container, stream) or _read_packets(container, stream, 0)
    if not len(pts) or codec.format is None or stream.time_base is None:
        raise ValueError("it has no decodable frames")
    key_positions = np.union1d(0, np.flatnonzero(is_key))
    bit_depth = codec.format.components[0].bits
    size = (codec.height, codec.width)
    return FrameIndex(pts, key_positions, float(stream.time_base), size, bit_depth)


def _read_header(
    container: InputContainer, stream: VideoStream
) -> tuple[np.ndarray, np.ndarray] | None:
    """Derives the result of `_read_packets` from an MP4 sample table, or returns None.

    The table has decoding timestamps. They differ from the sorted presentation timestamps by a
    constant if the frames are not reordered, or if the frame rate is constant.
    """
    entries = stream.index_entries
    if not stream.frames or len(entries) != stream.frames:
        return None
    rows = [(entry.timestamp, entry.is_keyframe, entry.is_discard) for entry in entries]
    dts, is_key, is_discarded = np.array(rows, np.int64).T
    is_variable_rate = np.diff(dts, 2).any()
    if is_discarded.any() or (stream.codec_context.has_b_frames and is_variable_rate):
        return None
    pts = dts - dts[0] + (stream.start_time or 0)
    # The last packets reveal a truncated file, and a rate change that reordering hides.
    tail_pts = pts[-_MAX_REORDERED_FRAMES:]
    actual_pts, _ = _read_packets(container, stream, int(tail_pts[0]))
    count = min(len(tail_pts), max(len(actual_pts) // 2, 1))  # An open GOP starts with gaps.
    return (pts, is_key) if np.array_equal(actual_pts[-count:], pts[-count:]) else None


def _read_packets(
    container: InputContainer, stream: VideoStream, start_pts: int
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted timestamps and key frame flags, from the key frame before `start_pts`."""
    container.seek(start_pts, stream=stream)
    rows = [
        (packet.pts, packet.is_keyframe)
        for packet in container.demux(stream)
        if packet.pts is not None and not (packet.is_discard or packet.is_corrupt)
    ]
    pts, is_key = np.array(sorted(rows), np.int64).reshape(-1, 2).T
    return pts.copy(), is_key
