import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from t2r.episodes.video import match_frames

FRAME_TIMES = np.arange(10) / 10


def test_step_takes_the_nearest_frame():
    assert match_frames(FRAME_TIMES, np.array([-0.04, 0.14, 0.16, 0.94])).tolist() == [0, 1, 2, 9]


def test_step_in_a_gap_takes_the_frame_before_it():
    frame_times = np.array([0, 0.1, 0.2, 0.7, 0.8])
    assert match_frames(frame_times, np.arange(9) / 10).tolist() == [0, 1, 2, 2, 2, 2, 2, 3, 4]


@given(st.lists(st.integers(1, 500), min_size=1, max_size=30), st.integers(1, 4))
def test_step_at_the_time_of_a_frame_takes_that_frame(intervals, stride):
    frame_times = np.cumsum(intervals) / 1000
    actual = match_frames(frame_times, frame_times[::stride].astype(np.float32))
    assert actual.tolist() == list(range(0, len(intervals), stride))


@pytest.mark.parametrize(
    ("step_times", "message"),
    [
        ([0, 1.0], "10 frames from 0.000 to 0.900 s, but 2 steps from 0.000 to 1.000 s"),
        ([-0.1, 0.5], "steps from -0.100"),
        ([0.2, 0.1], "decrease"),
        ([np.nan], "not finite"),
    ],
)
def test_steps_without_a_frame_are_rejected(step_times, message):
    with pytest.raises(ValueError, match=message):
        match_frames(FRAME_TIMES, np.array(step_times))
