"""Trains once without interruption, and once with repeated kills. It forks to save import time.

python -m tests.training.kill_driver OUTPUT_DIRECTORY in_memory|streamed KILL_COUNT
"""

import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import t2r  # noqa: F401  # isort: skip  It enables oneDNN, which must precede TensorFlow.

import tensorflow as tf
from keras import layers

from t2r.data import DefaultRecordInputGenerator
from t2r.preprocessors import NoOpPreprocessor, Normalize
from t2r.training import train_eval_model
from tests.fixtures.models import (
    LinearModel,
    create_linear_data,
    create_mlp,
    serialize_example,
    write_records,
)

STEPS_PER_KILL = 60


class NoisePreprocessor(NoOpPreprocessor):
    def _preprocess_fn(self, features, labels, mode):
        features.x += tf.random.stateless_normal(tf.shape(features.x), self.next_seed(), 0, 0.1)
        return features, labels


def write_data(output_directory):
    x, y = create_linear_data(150)
    for shard in range(3):
        examples = zip(x[shard::3].tolist(), y[shard::3].tolist(), strict=True)
        records = [serialize_example(x=features, y=label) for features, label in examples]
        write_records(output_directory / f"data{shard}", records)


def train_model(model_dir, input_mode, step_count, hooks=()):
    network = create_mlp(layers.BatchNormalization(), layers.Dropout(0.2))
    model = LinearModel(
        network, preprocessor_cls=[NoisePreprocessor, Normalize], weight_average_decay=0.99
    )
    streaming_options = {"memory_budget_bytes": 0, "shuffle_buffer_bytes": 4000}
    generator_options = streaming_options if input_mode == "streamed" else {}
    generator = DefaultRecordInputGenerator(f"{model_dir.parent}/data?", 8, **generator_options)
    options = {"save_checkpoints_steps": 20, "log_every_steps": 10, "export": False}
    train_eval_model(model, generator, generator, step_count, 1, model_dir, hooks=hooks, **options)


def create_kill_hook(rng):
    """Returns a hook that schedules a SIGKILL after a random delay, or before a random rename."""
    delay_seconds = rng.uniform(0, 0.03)
    remaining_renames = rng.randrange(1, 6)
    kills_during_save = rng.random() < 0.4
    hook_steps = []
    replace_file = os.replace

    def kill_process():
        print("killed", hook_steps[0], flush=True)
        os.kill(os.getpid(), signal.SIGKILL)

    def kill_or_replace_file(*paths):
        nonlocal remaining_renames
        remaining_renames -= 1
        if not remaining_renames:
            kill_process()
        replace_file(*paths)

    def schedule_kill(run):
        hook_steps.append(run.step)
        if len(hook_steps) == 2 and kills_during_save:
            os.replace = kill_or_replace_file
        elif len(hook_steps) == 2:
            threading.Timer(delay_seconds, kill_process).start()
        time.sleep(0.004)  # Prevents a fast machine from finishing before the kill.

    return schedule_kill


def run_in_child(function, *arguments):
    """Calls `function` in a forked process, and returns the exit code."""
    child_pid = os.fork()
    if child_pid == 0:
        function(*arguments)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1])


def main(output_directory, input_mode, kill_count):
    rng = random.Random(input_mode)
    arguments = input_mode, STEPS_PER_KILL * kill_count
    assert run_in_child(write_data, output_directory) == 0
    assert run_in_child(train_model, output_directory / "uninterrupted", *arguments) == 0
    for _ in range(kill_count):
        hooks = [create_kill_hook(rng)]
        exit_code = run_in_child(train_model, output_directory / "killed", *arguments, hooks)
        assert exit_code == -signal.SIGKILL
    assert run_in_child(train_model, output_directory / "killed", *arguments) == 0


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
