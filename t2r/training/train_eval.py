"""The entry point of training."""

import contextlib
import os
import random
import signal
from collections.abc import Callable, Sequence
from typing import Any

import gin
from absl import logging

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError, require_positive
from t2r.export import Exporter
from t2r.export.saved_model_writer import SavedModelWriter
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.precision import resolve_precision
from t2r.onednn import warn_if_onednn_is_disabled
from t2r.training import evaluation, run_directory
from t2r.training.checkpoint_manager import CheckpointManager
from t2r.training.cluster import read_cluster
from t2r.training.criterion import Criterion
from t2r.training.devices import Devices, find_devices
from t2r.training.executors import create_executor
from t2r.training.executors.cpu_tuning import limit_threads_per_op
from t2r.training.initialization import initialize_run
from t2r.training.input_pipeline import InputPipeline, validate_batch_size
from t2r.training.loss_feedback import LossFeedback
from t2r.training.metrics_log import MetricsLog
from t2r.training.run import Hook, Run
from t2r.training.schedule import create_schedule
from t2r.training.standalone_eval import eval_model
from t2r.training.train_loop import TrainLoop
from t2r.training.train_step import TrainStep
from t2r.training.trainer import Trainer


@gin.configurable(denylist=["on_ready"])
def train_eval_model(
    t2r_model: AbstractT2RModel = gin.REQUIRED,
    input_generator_train: AbstractInputGenerator = gin.REQUIRED,
    input_generator_eval: evaluation.EvalSets = None,
    max_train_steps: int = 1000,
    eval_steps: int | None = None,
    model_dir: str | os.PathLike[str] = gin.REQUIRED,
    device_type: str | None = None,
    iterations_per_loop: int | None = None,
    save_checkpoints_steps: int | None = None,
    seed: int | None = 0,
    *,
    precision: str | None = None,
    jit_compile: bool | None = None,
    num_replicas: int | None = None,
    tpu: str | None = None,
    executor: str | None = None,
    fsdp: bool = False,
    gradient_accumulation_steps: int = 1,
    data_service: str | None = None,
    statistics_file: str | os.PathLike[str] | None = None,
    log_every_steps: int | None = None,
    keep_checkpoints: int | None = 5,
    export: bool = True,
    keep_exports: int = 3,
    best: str = "min loss",
    hooks: Sequence[Hook] | None = (),
    warm_start_statistics: str | None = None,
    on_ready: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Trains a model, and evaluates and exports each checkpoint.

    If `model_dir` contains a checkpoint, training resumes from it.

    Args:
        t2r_model: The model to train.
        input_generator_train: The training data. Its batch size is the total over all devices.
        input_generator_eval: The evaluation data, or a mapping from set name to evaluation data.
        max_train_steps: The step at which training ends.
        eval_steps: The maximum number of batches per evaluation. None reads one full pass.
        model_dir: The local or mounted output directory of the run.
        device_type: 'cpu', 'gpu' or 'tpu'. None selects the local GPUs, or else the CPU.
        iterations_per_loop: The number of steps per compiled call. None adapts it so that a call
            takes about half a second.
        save_checkpoints_steps: The number of steps between checkpoints. The default is a tenth of
            `max_train_steps`, and at least 1,000.
        seed: Seeds the initial weights, data order, augmentation and dropout. None selects a
            random seed for a new run, and the stored seed for a resumed run.
        precision: 'float32' or 'bfloat16'. The default is bfloat16 on a TPU, and else float32.
        jit_compile: Whether the TensorFlow executor uses XLA. None decides from the step's ops.
        num_replicas: The number of devices, over all hosts, among which each batch is sharded. The
            default is all GPUs or TPU cores, or one CPU device per host.
        tpu: 'local' or None. Both select the TPU of this machine.
        executor: 'tensorflow' or 'jax'. The default is TensorFlow for one CPU device, and else JAX.
        fsdp: Whether the devices shard the weights and optimizer state instead of replicating them.
        gradient_accumulation_steps: The number of microbatches per batch. A higher value reduces
            peak activation memory.
        data_service: The address of a tf.data service that reads and preprocesses training data.
        statistics_file: The output of `t2r stats`. A new run then skips its pass over the data.
        log_every_steps: The number of steps between rows of metrics.jsonl, and between hook calls.
        keep_checkpoints: The number of newest checkpoints to keep besides the best. None keeps all.
        export: Whether to export each evaluated checkpoint in the background.
        keep_exports: The number of exports to keep in each of `export/latest` and `export/best`.
        best: The criterion for the best checkpoint and export, such as 'max accuracy'.
        hooks: Callables that take a `Run`. The chief calls them after each training row.
        warm_start_statistics: Whether a warm start uses the source run's statistics ('keep') or
            computes new statistics ('recompute'). None keeps them, and raises if they do not match
            the training data.
        on_ready: A callback that runs after the model, the input pipeline and the evaluators are
            constructed, and before the run trains or writes any output.

    Returns:
        The last `step`, the last `train` row, the last row of each set under `eval`, the path of
        the last `export` (None if it failed), and the entries that hooks added to `Run.results`.

    Raises:
        T2RError: An argument or the data is invalid, or inconsistent with the checkpoint.
        KeyboardInterrupt: The process received SIGINT, and the run has been saved.
        SystemExit: The process received SIGTERM, and the run has been saved.
    """
    require_positive(
        max_train_steps=max_train_steps,
        eval_steps=eval_steps,
        iterations_per_loop=iterations_per_loop,
        save_checkpoints_steps=save_checkpoints_steps,
        gradient_accumulation_steps=gradient_accumulation_steps,
        log_every_steps=log_every_steps,
        keep_checkpoints=keep_checkpoints,
        keep_exports=keep_exports,
    )
    hooks = hooks or ()
    _validate_hooks(hooks)
    criterion = Criterion(best)
    model_dir = run_directory.resolve_model_directory(model_dir)
    generator = evaluation.require_input_generator(input_generator_train)
    if read_cluster().is_evaluator:
        return {"train": {}} | eval_model(
            t2r_model,
            input_generator_eval,
            model_dir,
            follow=True,
            max_train_steps=max_train_steps,
            eval_steps=eval_steps,
            device_type=device_type,
            tpu=tpu,
            executor=executor,
            precision=precision,
            seed=seed,
        )
    devices = find_devices(device_type, num_replicas, tpu, executor)
    validate_batch_size(generator.batch_size, devices.num_replicas, gradient_accumulation_steps)
    _configure_cpu(devices, t2r_model, generator.batch_size // gradient_accumulation_steps)
    eval_sets = evaluation.get_named_eval_sets(input_generator_eval)
    schedule = create_schedule(
        max_train_steps, log_every_steps, save_checkpoints_steps, iterations_per_loop, hooks
    )
    lock = run_directory.lock_model_directory(model_dir)

    with devices.skip_shutdown_on_error(), lock if devices.is_chief else contextlib.nullcontext():
        manager = CheckpointManager(model_dir, keep_checkpoints)
        checkpoint = manager.read_newest_checkpoint()
        if not checkpoint and devices.is_chief:
            run_directory.require_no_unrelated_files(model_dir, statistics_file)
        step, seed = _resolve_step_and_seed(devices, checkpoint, seed)

        model = _build_model(t2r_model, devices, precision, seed)
        feedback = LossFeedback(generator, schedule.log_interval)
        train_step = TrainStep(model, gradient_accumulation_steps, on_losses=feedback.record_losses)
        metadata = initialize_run(
            train_step,
            checkpoint,
            generator,
            eval_sets,
            max_train_steps,
            statistics_file,
            warm_start_statistics,
        )
        del checkpoint  # Frees its arrays.

        pipeline = InputPipeline(generator, model, devices, step, schedule, data_service)
        step_executor = create_executor(
            devices,
            model,
            train_step.get_state() | feedback.variables,
            jit_compile=jit_compile,
            fsdp=fsdp,
            cache_directory=model_dir / run_directory.COMPILATION_CACHE_DIRECTORY,
        )
        step_executor.prepare_training(train_step, pipeline, schedule)
        evaluators = {
            name: evaluation.Evaluator(step_executor, data, eval_steps, seed, devices.host_count)
            for name, data in eval_sets.items()
        }
        writer = _create_export_writer(model, generator) if export and devices.is_chief else None
        if on_ready:
            on_ready()

        log = MetricsLog(model_dir, is_writable=devices.is_chief)
        log.discard_rows_after(step)
        if devices.is_chief:
            manager.rename_corrupt_checkpoints()
            run_directory.write_run_files(model_dir, step, max_train_steps, metadata["statistics"])
        run = Run(model, model_dir, log, evaluators, step_executor, step, split=metadata["split"])
        run.exporter = Exporter(model, writer, model_dir, keep_exports) if writer else None
        loop = TrainLoop(step_executor, pipeline)
        stop_signal = Trainer(
            run, loop, manager, devices, schedule, hooks, criterion, train_step, metadata, feedback
        ).train()
        devices.reduce_max(0)  # A barrier: no host returns or resumes while the chief is writing.
    if stop_signal:
        raise KeyboardInterrupt if stop_signal == signal.SIGINT else SystemExit(128 + stop_signal)
    return {"step": run.step, "train": run.train, "eval": run.evaluations, **run.results}


def _validate_hooks(hooks: Sequence[Hook]) -> None:
    for hook in hooks:
        if isinstance(hook, type) or not callable(hook):
            raise T2RError(
                f"hooks must contain functions or callable instances, got {hook!r}. In gin, "
                "instantiate a class with parentheses: @EarlyStopping()."
            )


def _configure_cpu(devices: Devices, model: AbstractT2RModel, microbatch_size: int) -> None:
    if devices.kind == "cpu" and not devices.jax_devices:
        warn_if_onednn_is_disabled()
        limit_threads_per_op(model, microbatch_size)


def _resolve_step_and_seed(
    devices: Devices, checkpoint: Checkpoint | None, seed: int | None
) -> tuple[int, int]:
    """Returns the start step and the seed, which are equal on all hosts."""
    step = checkpoint.step if checkpoint else 0
    if seed is None:
        seed = checkpoint.metadata["seed"] if checkpoint else random.SystemRandom().getrandbits(31)
    max_step, negated_min_step, shared_seed = devices.reduce_max(step, -step, seed)
    if max_step != -negated_min_step:
        raise T2RError(
            f"The hosts would resume from different steps, {-negated_min_step} and {max_step}. "
            "model_dir must be a shared directory."
        )
    return step, shared_seed


def _build_model(
    model: AbstractT2RModel, devices: Devices, precision: str | None, seed: int
) -> BuiltModel:
    built_model = BuiltModel(model, resolve_precision(devices.kind, precision), seed)
    logging.info(
        f"Training {type(model).__name__} ({built_model.count_weights():,} weights) on {devices} "
        f"in {built_model.precision}, with the seed {seed}."
    )
    return built_model


def _create_export_writer(
    built_model: BuiltModel, generator: AbstractInputGenerator
) -> SavedModelWriter | None:
    """Returns None for a model that can be trained but not exported, and warns before training."""
    try:
        return SavedModelWriter(built_model, generator)
    except Exception as error:
        logging.warning(f"This run will write no exports. {str(error).splitlines()[0]}")
        return None
