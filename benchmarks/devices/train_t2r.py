"""t2r's JAX runtime, on the step that the trainer lowers. `train` needs no TensorFlow."""

import itertools
import os
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np

from benchmarks.devices import tasks
from benchmarks.subjects import run_rounds
from t2r.jax_runtime.hosts import request_cpu_devices
from t2r.jax_runtime.input_queue import InputQueue
from t2r.jax_runtime.programs import LoweredStep
from t2r.jax_runtime.runner import StepRunner
from t2r.jax_runtime.scan_length import choose_scan_length
from t2r.jax_runtime.sharding import Layout


def get_step_path(directory: str, task: tasks.Task) -> Path:
    return Path(directory) / f"{task.name}_{task.platform}.pickle"


def prepare_task(directory: str, task_name: str, platform: str) -> None:
    task = tasks.get_task(task_name, platform)
    if source := os.environ.get("T2R_LOWERED_STEPS"):
        shutil.copy(get_step_path(source, task), directory)
    else:
        from benchmarks.devices.lowering import write_step

        write_step(directory, task)


def load_step(directory: str, task: tasks.Task, layout: Layout) -> tuple[LoweredStep, StepRunner]:
    """Returns the step, and a runner with its initial state."""
    step, state = pickle.loads(get_step_path(directory, task).read_bytes())
    runner = StepRunner(layout)
    rng = np.random.default_rng(0)
    for key, (shape, dtype) in step.state_specs.items():
        if isinstance(state[key], float):
            state[key] = rng.normal(0, state[key], shape).astype(dtype)
    runner.write_state(state)
    return step, runner


def train(
    directory: str, task_name: str, platform: str, device_count: int, has_host_input: bool = False
) -> None:
    """With `has_host_input`, each batch is transferred as in training. The peers transfer none."""
    task = tasks.get_task(task_name, platform)
    request_cpu_devices(device_count)
    layout = Layout.create(jax.devices(platform)[:device_count])
    step, runner = load_step(directory, task, layout)
    pool = tasks.create_batch_pool(task)
    pool = [x.astype(spec.dtype) for x, spec in zip(pool, step.batch_specs, strict=True)]
    scan_length = choose_scan_length(step, layout, task.batch_count)
    queue = InputQueue(itertools.repeat(pool), layout)
    resident_stacks = itertools.cycle(
        [queue.dequeue_stack(scan_length) for _ in range(task.batch_count // scan_length)]
    )

    def run_round() -> None:
        outputs = []
        for _ in range(task.steps_per_round // scan_length):
            stack = queue.dequeue_stack(scan_length) if has_host_input else next(resident_stacks)
            outputs.append(runner.run_stack(step, stack))
            queue.prefetch_stack(scan_length)
        losses = np.concatenate(jax.device_get(outputs))[:, step.output_names.index("loss")]
        tasks.require_finite_loss(losses.mean())

    run_rounds(run_round, task.steps_per_round)
