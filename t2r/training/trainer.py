"""The outer training loop, which runs in Python between compiled calls."""

import contextlib
import dataclasses
import signal
import time
from collections.abc import Sequence

import tensorflow as tf
from absl import logging

from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.progress import create_progress_bar
from t2r.training.allocator import disable_malloc_trim, release_freed_memory
from t2r.training.checkpoint_evaluation import evaluate_checkpoint, refresh_best_checkpoint
from t2r.training.checkpoint_manager import CheckpointManager
from t2r.training.criterion import Criterion
from t2r.training.devices import Devices
from t2r.training.executors import StepError
from t2r.training.initialization import RunMetadata
from t2r.training.learning_rate import get_learning_rate
from t2r.training.loss_feedback import LossFeedback
from t2r.training.metric_plots import plot_metrics
from t2r.training.metrics_log import Row
from t2r.training.run import Hook, Run
from t2r.training.schedule import Schedule
from t2r.training.signals import defer_signals
from t2r.training.train_loop import NonFiniteError, TrainLoop
from t2r.training.train_step import TrainStep

# Short enough for the progress bar and Ctrl-C, and long enough that call overhead is negligible.
_TARGET_CALL_SECONDS = 0.5
_MAX_UNSAVED_SECONDS = 600
_PLOT_INTERVAL_SECONDS = 60


@dataclasses.dataclass
class Trainer:
    """Trains, logs, saves, evaluates and calls hooks. With several hosts, only the chief writes."""

    run: Run
    loop: TrainLoop
    manager: CheckpointManager
    devices: Devices
    schedule: Schedule
    hooks: Sequence[Hook]
    criterion: Criterion
    train_step: TrainStep
    metadata: RunMetadata
    feedback: LossFeedback

    def __post_init__(self) -> None:
        self._executor = self.run.executor
        self._state = self.train_step.get_state()
        self._saved_step = self._logged_step = self.run.step
        self._save_time = self._plot_time = time.monotonic()
        self.manager.allow_initial_infinities(self._state)
        self.feedback.restore_state(self.run)
        self.run.train = self.run.log.get_last_train_row()

    def train(self) -> int | None:
        """Trains until the last step, or until a hook or a signal stops the run.

        Returns:
            The number of the signal that stopped the run, or None.
        """
        disable_malloc_trim()
        try:
            with defer_signals() as signals:
                self._run_outer_loop(signals)
                self.manager.wait_for_writes()
        except NonFiniteError as error:
            self.manager.wait_for_writes()
            hint = self.loop.describe_non_finite_batch() or (
                "Lower the learning rate, clip gradients, or look for a label that is out of range."
            )
            last_checkpoint = self.manager.describe_newest_checkpoint()
            raise NonFiniteError(f"{error} {last_checkpoint} {hint}") from None
        except tf.errors.OpError, StepError:
            raise  # It may have interrupted an update, so the variables must not be saved.
        except Exception:
            with contextlib.suppress(T2RError):  # A failed save must not mask the original error.
                self._save_completed_steps()
            raise
        finally:
            self._executor.close_input()
            self.run.log.close()
        self._plot_metrics()
        if not self.run.is_last:
            logging.info(f"Stopped and saved at step {self.run.step}. Run again to resume.")
            return signals[0] if signals else signal.SIGTERM  # Another host received the signal.
        if self.run.exporter:
            export_path = self.run.exporter.wait_for_export()
            self.run.results["export"] = export_path and str(export_path)
        self.loop.log_input_wait()
        return None

    def _run_outer_loop(self, signals: list[int]) -> None:
        run, schedule = self.run, self.schedule
        if run.step:  # The previous process may have exited between saving and evaluating.
            with self._executor.expose_variables():
                evaluations = refresh_best_checkpoint(run, self.manager, self.criterion)
            self._run_scheduled_tasks(schedule.is_checkpoint(run.step), evaluations)
        step_count = schedule.steps_per_call or 1
        options = {"total": schedule.last_step, "initial": run.step, "disable": run.is_last}
        with create_progress_bar("Training", "steps", keep=True, **options) as bar:
            while not run.is_last:
                next_task_step = schedule.get_next_task_step(run.step)
                step_count = self._run_steps(step_count, next_task_step)
                bar.set_postfix_str(f"loss={self.loop.recent_loss:.4g}", refresh=False)
                bar.update(run.step - bar.n)
                if run.step == schedule.last_step:
                    bar.close()

                step_count, is_interrupted, is_save_due = self._sync_hosts(step_count, signals)
                if is_interrupted:
                    with self._executor.expose_variables():  # The caller may use the model.
                        self._log_train_metrics()
                        self._save_checkpoint()
                    return
                if run.step == next_task_step:
                    self._run_scheduled_tasks(schedule.is_checkpoint(run.step))
                if is_save_due:
                    self._save_checkpoint()
                    self._prune_checkpoints()

    def _run_steps(self, step_count: int, max_step: int) -> int:
        """Runs about `step_count` steps, up to `max_step`. Returns the count for the next call."""
        start, multiple = self.run.step, self._executor.step_multiple
        aligned_end = max((start + step_count) // multiple, start // multiple + 1) * multiple
        step_count = min(aligned_end, max_step) - start
        seconds = self.loop.run_steps(start, step_count)
        self.run.step += step_count
        self.manager.raise_write_error()
        adaptive_count = max(int(_TARGET_CALL_SECONDS * step_count / seconds), 1)
        return self.schedule.steps_per_call or adaptive_count

    def _sync_hosts(self, step_count: int, signals: list[int]) -> tuple[int, ...]:
        """Returns the hosts' minimum `step_count`, and whether any must stop or must save."""
        is_save_due = time.monotonic() - self._save_time > _MAX_UNSAVED_SECONDS
        negated_min_count, *flags = self.devices.reduce_max(-step_count, len(signals), is_save_due)
        return -negated_min_count, *flags

    def _run_scheduled_tasks(
        self, is_checkpoint: bool, evaluations: dict[str, Row] | None = None
    ) -> None:
        """Logs and calls hooks. At a checkpoint, also saves, evaluates, prunes and exports.

        Args:
            is_checkpoint: Whether to save this step even if it is not the last.
            evaluations: The rows of this step, if it has just been evaluated.
        """
        run = self.run
        run.is_last = run.step >= self.schedule.last_step or run.should_stop
        run.is_checkpoint = is_checkpoint or run.is_last
        run.evaluations = {}
        if run.is_last:  # Frees memory for the export worker process.
            self._executor.close_input()
            release_freed_memory()
        hooks_use_variables = any(getattr(hook, "uses_variables", True) for hook in self.hooks)
        uses_variables = run.is_checkpoint or hooks_use_variables
        with self._executor.expose_variables() if uses_variables else contextlib.nullcontext():
            self._log_train_metrics()
            if run.is_checkpoint:
                self._save_checkpoint()
                run.evaluations = evaluations or evaluate_checkpoint(run, run.step)
            self.feedback.flush_losses(run, self.devices.is_chief)
            if self.devices.is_chief:
                for hook in self.hooks:
                    hook(run)
            if run.is_checkpoint:
                self._prune_checkpoints()
            if run.is_checkpoint and run.exporter:
                is_best = self.criterion.find_best_step(run.log.rows) == run.step
                run.exporter.submit_export(run.step, is_best)
        run.should_stop = bool(self.devices.reduce_max(run.should_stop)[0])
        if run.should_stop and not run.is_last:
            self._run_scheduled_tasks(is_checkpoint=True)
        elif time.monotonic() - self._plot_time > _PLOT_INTERVAL_SECONDS:
            self._plot_metrics()

    def _log_train_metrics(self) -> None:
        run = self.run
        if self._logged_step < run.step:
            self._logged_step = run.step
            metrics = self.loop.flush_metrics()
            learning_rate = get_learning_rate(self.train_step.optimizer, run.step)
            metrics.setdefault("learning_rate", learning_rate)
            run.train = run.log.add_row(run.step, ModeKeys.TRAIN, metrics)

    def _save_checkpoint(self) -> None:
        if self._saved_step < self.run.step:
            arrays = self._executor.read_state(list(self._state))
            if self.devices.is_chief:
                self.manager.save_checkpoint(self.run.step, arrays, self.metadata)
        self._saved_step = self.run.step
        self._save_time = time.monotonic()

    def _save_completed_steps(self) -> None:
        """Saves a checkpoint after an error in a hook or in the input pipeline."""
        previous_step = self._saved_step
        if self.devices.host_count == 1:  # Otherwise, reading the state may need the other hosts.
            with self._executor.expose_variables():
                self.run.step = int(self.train_step.optimizer.iterations.numpy())
            self._save_checkpoint()
        self.manager.wait_for_writes()
        if self._saved_step > previous_step:
            logging.info(f"Saved step {self.run.step} before stopping. Run again to resume.")

    def _prune_checkpoints(self) -> None:
        if self.devices.is_chief:
            self.manager.prune_checkpoints(self.criterion.find_best_step(self.run.log.rows))

    def _plot_metrics(self) -> None:
        if self.devices.is_chief:
            plot_metrics(self.run.log.rows, self.run.model_dir / "curves.png")
        self._plot_time = time.monotonic()
