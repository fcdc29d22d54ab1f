"""The entry point of evaluation without training."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from time import monotonic, sleep
from typing import Any

import keras
from absl import logging

from t2r.data.splits import apply_stored_split
from t2r.errors import T2RError, require_positive
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core import checkpoints
from t2r.models.core.precision import resolve_precision
from t2r.modes import ModeKeys
from t2r.training.devices import find_devices
from t2r.training.evaluation import EvalSets, Evaluator, get_named_eval_sets
from t2r.training.executors import create_executor
from t2r.training.metrics_log import MetricsLog, describe_row
from t2r.training.run_directory import resolve_model_directory

_POLL_INTERVAL_SECONDS = 1.0


def eval_model(
    t2r_model: AbstractT2RModel,
    input_generator_eval: EvalSets,
    model_dir: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str] | None = None,
    follow: bool = False,
    timeout: float = 3600,
    max_train_steps: int | None = None,
    eval_steps: int | None = None,
    device_type: str | None = None,
    num_replicas: int | None = None,
    tpu: str | None = None,
    precision: str | None = None,
    seed: int | None = 0,
    on_ready: Callable[[], None] | None = None,
    *,
    executor: str | None = None,
    fsdp: bool = False,
) -> dict[str, Any]:
    """Evaluates one checkpoint, or each checkpoint that a running trainer saves.

    Args:
        t2r_model: The model, with the settings that it was trained with.
        input_generator_eval: The evaluation data, or a mapping from set name to evaluation data.
        model_dir: The run's directory.
        checkpoint: The path of the checkpoint. The default is the newest in `model_dir`.
        follow: Whether to evaluate checkpoints as they appear, and append to the run's metrics.
        timeout: With `follow`, the maximum number of seconds to wait for a new checkpoint.
        max_train_steps: With `follow`, the step after which to return.
        eval_steps: The maximum number of batches per evaluation. None reads one full pass.
        device_type: 'cpu', 'gpu' or 'tpu'. None selects the local GPUs, or else the CPU.
        num_replicas: The number of devices, over all hosts, among which each batch is sharded.
        tpu: 'local' or None. Both select the TPU of this machine.
        precision: 'float32' or 'bfloat16'. The default is bfloat16 on a TPU, and else float32.
        seed: Seeds the model and the preprocessor. None means 0.
        on_ready: A callback that runs after the model and the evaluators are constructed, and
            before the first evaluation.
        executor: 'tensorflow' or 'jax'. The default is TensorFlow for one CPU device, and else JAX.
        fsdp: Whether the devices shard the weights instead of replicating them.

    Returns:
        The last evaluated `step`, and its row for each set under `eval`.

    Raises:
        T2RError: An argument is invalid, or there is no checkpoint that matches the model.
    """
    require_positive(eval_steps=eval_steps)
    eval_sets = get_named_eval_sets(input_generator_eval)
    if not eval_sets:
        raise T2RError("There is no evaluation data. Bind input_generator_eval.")
    if follow and checkpoint:
        raise T2RError(f"checkpoint={checkpoint} cannot be combined with follow=True.")
    model_dir = resolve_model_directory(model_dir)
    path = None if follow else checkpoints.find_checkpoint(checkpoint or model_dir)
    devices = find_devices(device_type, num_replicas, tpu, executor)
    seed = seed or 0
    keras.utils.set_random_seed(seed)  # For preprocessors that use a global random generator.
    model = BuiltModel(t2r_model, resolve_precision(devices.kind, precision), seed)
    step_executor = create_executor(devices, model, fsdp=fsdp)
    # A single evaluation may use other data than the run did, so it is not written to the log.
    log = MetricsLog(model_dir, is_writable=follow and devices.is_chief)

    evaluators: dict[str, Evaluator] = {}
    new_checkpoints = _poll_checkpoints(model_dir, timeout, max_train_steps)
    for snapshot in [checkpoints.read_checkpoint(path)] if path else new_checkpoints:
        with devices.skip_shutdown_on_error(), step_executor.expose_variables():
            model.restore(snapshot)
            if not evaluators:  # The datasets need the statistics that `restore` has loaded.
                if split := snapshot.metadata.get("split"):
                    apply_stored_split(split, eval_sets, model.preprocessor)
                evaluators = {
                    name: Evaluator(step_executor, generator, eval_steps, seed)
                    for name, generator in eval_sets.items()
                }
                if on_ready:
                    on_ready()
            rows = {
                name: log.add_row(snapshot.step, ModeKeys.EVAL, evaluator(), name)
                for name, evaluator in evaluators.items()
            }
        if follow:
            for row in rows.values():
                logging.info(describe_row(row))
    log.close()
    if not evaluators:
        raise T2RError(f"No checkpoint appeared in {model_dir} within {timeout:g} seconds.")
    return {"step": snapshot.step, "eval": rows}


def _poll_checkpoints(
    model_dir: Path, timeout: float, last_step: int | None
) -> Iterator[checkpoints.Checkpoint]:
    """Yields each checkpoint in order, until `last_step` or `timeout` seconds without a new one."""
    directory = model_dir / checkpoints.CHECKPOINT_DIRECTORY
    logging.info(f"Waiting for checkpoints in {directory}.")
    step = 0
    deadline = monotonic() + timeout
    while monotonic() < deadline and (last_step is None or step < last_step):
        saved_steps = checkpoints.list_checkpoint_steps(directory)
        new_steps = [saved_step for saved_step in saved_steps if saved_step > step]
        if not new_steps:
            sleep(_POLL_INTERVAL_SECONDS)
            continue
        step = new_steps[0]
        try:
            yield checkpoints.read_checkpoint(checkpoints.get_checkpoint_path(directory, step))
        except checkpoints.CorruptCheckpointError as error:
            logging.warning(f"Skipping a checkpoint that was pruned or is corrupt. {error}")
        deadline = monotonic() + timeout
