"""The steps at which the trainer logs, calls hooks and saves checkpoints."""

import dataclasses
import math
from collections.abc import Collection, Iterable

_MIN_DEFAULT_CHECKPOINT_INTERVAL = 1000


@dataclasses.dataclass(frozen=True)
class Schedule:
    """Intervals count from step 0, so a resumed run uses the same steps as an uninterrupted run.

    Attributes:
        last_step: The step at which training ends.
        log_interval: The number of steps between training rows.
        checkpoint_interval: The number of steps between checkpoints.
        hook_steps: Additional steps at which hooks must run.
        steps_per_call: The number of steps per executor call. None adapts it to the speed.
    """

    last_step: int
    log_interval: int
    checkpoint_interval: int
    hook_steps: Collection[int] = ()
    steps_per_call: int | None = None

    def get_next_task_step(self, step: int) -> int:
        """Returns the first step after `step` at which the trainer logs, saves or calls hooks."""
        intervals = (self.log_interval, self.checkpoint_interval)
        multiples = ((step // interval + 1) * interval for interval in intervals)
        pending_hook_steps = (hook_step for hook_step in self.hook_steps if hook_step > step)
        return min(self.last_step, *multiples, *pending_hook_steps)

    def is_checkpoint(self, step: int) -> bool:
        """Returns whether a checkpoint is due at `step`."""
        return step % self.checkpoint_interval == 0 or step >= self.last_step


def create_schedule(
    last_step: int,
    log_interval: int | None = None,
    checkpoint_interval: int | None = None,
    steps_per_call: int | None = None,
    hooks: Iterable[object] = (),
) -> Schedule:
    """Returns a schedule that includes the `steps` attribute of each hook.

    By default, a run has 10 to 100 rows, but at least one per 1,000 steps, and up to 10
    checkpoints.
    """
    default_log_interval = min(max(min(last_step // 10, 100), last_step // 100, 1), 1000)
    return Schedule(
        last_step,
        log_interval or steps_per_call or default_log_interval,
        checkpoint_interval or max(math.ceil(last_step / 10), _MIN_DEFAULT_CHECKPOINT_INTERVAL),
        [step for hook in hooks for step in getattr(hook, "steps", ())],
        steps_per_call,
    )
