import pytest

from t2r.training import ProfilerTrace
from t2r.training.schedule import create_schedule


@pytest.mark.parametrize(
    ("last_step", "expected"),
    [
        (5, (1, 1000)),
        (300, (30, 1000)),
        (5000, (100, 1000)),
        (50_001, (500, 5001)),
        (10**6, (1000, 10**5)),
    ],
)
def test_create_schedule_derives_default_intervals(last_step, expected):
    schedule = create_schedule(last_step)
    assert (schedule.log_interval, schedule.checkpoint_interval) == expected


def test_get_next_task_step_merges_intervals_hook_steps_and_last_step():
    schedule = create_schedule(11, 4, 6, hooks=[ProfilerTrace(1, 7)])
    steps = {schedule.get_next_task_step(step) for step in range(11)}
    assert steps == {1, 4, 6, 7, 8, 11}


def test_is_checkpoint_includes_last_step():
    assert list(filter(create_schedule(11, 4, 6).is_checkpoint, range(1, 12))) == [6, 11]
