"""A user's project with a model, a config and records, and functions that run commands."""

import contextlib
import dataclasses
import io
import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import gin

from t2r.cli import console, main
from tests.fixtures.models import create_linear_data, serialize_example, write_records

CONFIG_FLAG = "--gin_configs=project/line.gin"
RUN_FLAGS = (CONFIG_FLAG, "--model_dir=run")
RECORD_COUNT = 50

_MODEL = """
import gin, keras, tensorflow as tf
from t2r.models import RegressionModel
from t2r.specs import ExtendedTensorSpec

@gin.configurable
class NAME(RegressionModel):
    def __init__(self, key="x", size=3, **kwargs):
        specs = {key: ExtendedTensorSpec([size])}, {"y": ExtendedTensorSpec([1])}
        super().__init__(keras.layers.Dense(1), *specs, **kwargs)

    def a_func(self, features, mode):
        return self.network(features.x)

@gin.configurable
def print_NAME(run, text=gin.REQUIRED):
    print(text)
"""
_CONFIG = """import NAME_module
DATA = "data"
NAME.create_optimizer_fn = @Adam
Adam.learning_rate = 0.1
DefaultRecordInputGenerator.file_patterns = %DATA
train/DefaultRecordInputGenerator.batch_size = 8
eval/DefaultRecordInputGenerator.batch_size = 7
train_eval_model.t2r_model = @NAME()
train_eval_model.input_generator_train = @train/DefaultRecordInputGenerator()
train_eval_model.input_generator_eval = @eval/DefaultRecordInputGenerator()
train_eval_model.max_train_steps = 200
train_eval_model.export = False
"""
_project_indices = itertools.count()


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str

    def parse_json(self):
        assert self.status == 0, self.stderr
        return json.loads(self.stdout)


@dataclasses.dataclass(frozen=True)
class Project:
    directory: Path
    model_name: str

    def create_binding_flags(self, bindings):
        """Returns a flag for each binding, in which NAME denotes the project's model."""
        return [f"--gin_bindings={text.replace('NAME', self.model_name)}" for text in bindings]

    def train_model(self, *words, bindings=()):
        return run_t2r("train", *RUN_FLAGS, *words, *self.create_binding_flags(bindings))


def create_project(directory):
    model_name = f"Line{next(_project_indices)}"  # gin rejects a second registration of a name.
    (directory / "project").mkdir()
    (directory / f"project/{model_name}_module.py").write_text(_MODEL.replace("NAME", model_name))
    (directory / "project/line.gin").write_text(_CONFIG.replace("NAME", model_name))
    pairs = zip(*(array.tolist() for array in create_linear_data(RECORD_COUNT)), strict=True)
    write_records(directory / "data", [serialize_example(x=x, y=y) for x, y in pairs])
    return Project(directory, model_name)


def run_t2r(*words):
    """Runs a command line in this process, without changing its logging or signal handlers."""
    gin.clear_config()
    with (
        mock.patch.object(console, "configure_logging"),
        mock.patch.object(console, "import_tensorflow"),
        mock.patch.object(signal, "signal"),
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        try:
            status = main.run_command(main.parse_command_line(words))
        except SystemExit as error:
            status = error.code
    gin.clear_config()
    return CommandResult(status, stdout.getvalue(), stderr.getvalue())


def run_t2r_subprocess(*words, python_flags=()):
    command = [sys.executable, *python_flags, "-m", "t2r", *words]
    process = subprocess.run(command, capture_output=True, text=True)
    return CommandResult(process.returncode, process.stdout, process.stderr)
