"""The constants of the MAML benchmark. It imports no framework."""

TASK_COUNT = 25
SHOT_COUNT = 5
INNER_LEARNING_RATE = 0.01
KERNEL_SHAPES = [(1, 40), (40, 40), (40, 1)]
STEPS_PER_ROUND = 500


def prepare_task(directory: str) -> None:
    """Does nothing: each subject samples its own tasks, as part of the timed work."""
