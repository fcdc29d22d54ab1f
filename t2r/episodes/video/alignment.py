"""Matches the steps of an episode to the frames of its video."""

import numpy as np

_HALF_INTERVAL = 0.501  # With a margin for rounded timestamps.


def match_frames(frame_times: np.ndarray, step_times: np.ndarray) -> np.ndarray:
    """Returns the index of each step's frame, at a constant or a variable frame rate.

    It is the nearest frame. Where the video has a gap, it is the frame before the gap, unless the
    next one is within half of the median frame interval.

    Args:
        frame_times: The sorted times of the episode's own frames, in seconds.
        step_times: The times of its steps, on the same clock.

    Raises:
        ValueError: `step_times` decrease, or the frames do not cover them.
    """
    if not (np.diff(step_times) >= 0).all() or not np.isfinite(step_times).all():
        raise ValueError("the timestamps of the steps decrease or are not finite")
    if not len(frame_times):
        raise ValueError(f"it has no frame at {step_times[0]:.3f} s")
    intervals = np.diff(frame_times) if len(frame_times) > 1 else np.zeros(1)
    margin = _HALF_INTERVAL * intervals.max() + 1e-4
    if step_times[0] < frame_times[0] - margin or step_times[-1] > frame_times[-1] + margin:
        raise ValueError(
            f"the episode has {len(frame_times)} frames from {frame_times[0]:.3f} to "
            f"{frame_times[-1]:.3f} s, but {len(step_times)} steps from {step_times[0]:.3f} to "
            f"{step_times[-1]:.3f} s"
        )
    lead_times = np.minimum(intervals, np.median(intervals)) / 2
    return (frame_times[1:] - lead_times).searchsorted(step_times)
