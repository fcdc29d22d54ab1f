"""Logs the evaluation of a run's checkpoints, and keeps the best step valid across restarts."""

import contextlib
import math
from collections.abc import Iterator

from absl import logging

from t2r.models import BuiltModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.modes import ModeKeys
from t2r.training.checkpoint_manager import CheckpointManager
from t2r.training.criterion import Criterion
from t2r.training.metrics_log import NEW_BASELINE, Row, describe_row
from t2r.training.run import Run


def evaluate_checkpoint(run: Run, step: int) -> dict[str, Row]:
    """Evaluates the model, which must hold the variables of `step`. Returns the rows by set.

    A step that is already in the log is evaluated again, since the data or the metrics may have
    changed. If the result differs, a new row is logged as the new baseline of its set.
    """
    rows = {row["set"]: row for row in run.log.rows if row["step"] == step and "set" in row}
    for name, evaluator in run.evaluators.items():
        metrics = evaluator(on_all_hosts=True)
        if name not in rows:
            rows[name] = run.log.add_row(step, ModeKeys.EVAL, metrics, name)
        elif not _is_same_result(rows[name], metrics):
            logging.warning(
                f"The metrics of '{name}' changed. Steps before {step} are excluded from the "
                "selection of the best checkpoint."
            )
            rows[name] = run.log.add_row(step, ModeKeys.EVAL, metrics | {NEW_BASELINE: True}, name)
        if not math.isfinite(metrics["loss"]):
            logging.warning(f"The loss on '{name}' is not finite. Run `t2r check` on the data.")
        logging.info(describe_row(rows[name]))
    return {name: rows[name] for name in run.evaluators}


def refresh_best_checkpoint(
    run: Run, manager: CheckpointManager, criterion: Criterion
) -> dict[str, Row]:
    """Updates the best step of a resumed run, and its export, for the current evaluation data.

    Returns:
        The rows of `run.step` by set if it was evaluated here, and otherwise an empty dict.
    """
    evaluated_steps = {row["step"] for row in run.log.rows if row.get("set") in run.evaluators}
    step = max(evaluated_steps.intersection(manager.list_steps()), default=run.step)
    rows = {}
    if step < run.step and (checkpoint := manager.read_checkpoint(step)):
        with _use_checkpoint(run.model, checkpoint):
            evaluate_checkpoint(run, step)
    elif run.step in evaluated_steps:
        rows = evaluate_checkpoint(run, run.step)
    best_step = criterion.find_best_step(run.log.rows) if run.exporter else None
    if run.exporter and best_step and (checkpoint := manager.read_checkpoint(best_step)):
        with _use_checkpoint(run.model, checkpoint):
            run.exporter.submit_export(best_step, is_best=True, newest_step=run.step)
    return rows


def _is_same_result(row: Row, metrics: Row) -> bool:
    """Returns whether `row` contains `metrics`, within the rounding error of another device."""
    if not metrics.keys() <= row.keys() or row["examples"] != metrics["examples"]:
        return False
    return row["loss"] is None or math.isclose(row["loss"], metrics["loss"], rel_tol=1e-3)


@contextlib.contextmanager
def _use_checkpoint(built_model: BuiltModel, checkpoint: Checkpoint) -> Iterator[None]:
    """Loads an earlier checkpoint of the same run, and restores the current values on exit."""
    state = built_model.get_state()
    current_values = {key: variable.numpy() for key, variable in state.items()}
    try:
        checkpoint.restore(state, ("model", "average"))
        built_model.finalize_layer_state()
        yield
    finally:
        for key, value in current_values.items():
            state[key].assign(value)
        built_model.finalize_layer_state()
