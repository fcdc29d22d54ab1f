"""Metrics of entire runs: the time to the first step, peak memory, and checkpoint overhead."""

import itertools
import os
import subprocess
import sys
import tempfile
import time

from benchmarks.subjects import report_metric
from benchmarks.tasks import BATCH_SIZE, TASKS, get_record_path

_FIRST_STEP_SCRIPT = """
import os, gin
@gin.configurable
def exit_process(run):
    os._exit(0)
from t2r.cli.main import main
main()
"""


def measure_tensorflow_import(_: str) -> None:
    while True:
        report_metric(_time_script("import os, tensorflow; os._exit(0)"))


def measure_first_step(directory: str, records_first: bool) -> None:
    """Times the demo's command from its start to the end of its first step."""
    bindings = ["train_eval_model.hooks = [@exit_process]", "train_eval_model.log_every_steps = 1"]
    arguments = ["train", "--gin_configs=configs/pose_regression.gin"]
    arguments += [f"--gin_bindings={binding}" for binding in bindings]
    reused_model_dir = tempfile.mkdtemp(dir=directory)  # The warmup records the dataset in it.
    while True:
        model_dir = tempfile.mkdtemp(dir=directory) if records_first else reused_model_dir
        report_metric(_time_script(_FIRST_STEP_SCRIPT, *arguments, f"--model_dir={model_dir}"))


def write_two_sizes(directory: str) -> None:
    from benchmarks.input_pipelines import write_camera

    for scale in (1, 10):  # The smaller dataset already fills the default shuffle buffer.
        write_camera(directory, 3200 * scale, f"data{scale}")


def measure_peak_memory(directory: str, scale: int) -> None:
    report_metric(0)
    while True:
        code = f"import {__name__} as job; job.train_streamed({directory!r}, {scale})"
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code]).pid, 0)
        assert status == 0
        report_metric(usage.ru_maxrss / 1024)


def train_streamed(directory: str, scale: int) -> None:
    """Trains for one and a quarter epochs on camera records, with the default memory settings."""
    import functools

    import keras

    from benchmarks.input_pipelines import CAMERA_SIZE, CROP_SIZE
    from t2r.data import DefaultRecordInputGenerator
    from t2r.models import RegressionModel
    from t2r.preprocessors import ImagePreprocessor, image_steps
    from t2r.specs import ExtendedTensorSpec
    from t2r.training import train_eval_model

    class BrightnessModel(RegressionModel):
        def model_train_fn(self, features, labels, inference_outputs, mode):
            return keras.ops.square(inference_outputs["y"] - 1)

        def model_eval_fn(self, features, labels, inference_outputs, mode):
            return {}

        def inference_network_fn(self, features, labels, mode):
            return {"y": self.a_func(features, mode)}

    steps = [image_steps.RandomCrop(CROP_SIZE), image_steps.Resize(96), image_steps.RandomHue()]
    model = BrightnessModel(
        keras.Sequential([keras.layers.Conv2D(1, 8, 8), keras.layers.GlobalAveragePooling2D()]),
        {"image": ExtendedTensorSpec((96, 96, 3))},
        {},
        preprocessor_cls=functools.partial(ImagePreprocessor, steps=steps, source_size=CAMERA_SIZE),
    )
    generator = DefaultRecordInputGenerator(f"{directory}/data{scale}", 32)
    train_eval_model(model, generator, None, 125 * scale, model_dir=tempfile.mkdtemp(dir=directory))


def measure_overhead(directory: str, name: str, step_count: int, export: bool) -> None:
    """Reports the percentage of the time between the first and last row that is outside steps."""
    from benchmarks.train_data import create_specs
    from benchmarks.train_keras import create_network
    from t2r.data import DefaultRecordInputGenerator
    from t2r.layers import SpatialSoftmaxTower
    from t2r.models import RegressionModel
    from t2r.training import train_eval_model

    report_metric(0)
    while True:
        rows: list[tuple] = []
        train_eval_model(
            RegressionModel(create_network(name, SpatialSoftmaxTower), *create_specs(TASKS[name])),
            DefaultRecordInputGenerator(get_record_path(directory), BATCH_SIZE),
            max_train_steps=step_count,
            export=export,
            model_dir=tempfile.mkdtemp(dir=directory),
            hooks=[lambda run, rows=rows: rows.append((time.perf_counter(), run.train))],
        )
        step_seconds = sum(
            (row["step"] - previous_row["step"]) / row["steps_per_sec"]
            for (_, previous_row), (_, row) in itertools.pairwise(rows)
        )
        report_metric(100 * (1 - step_seconds / (rows[-1][0] - rows[0][0])))


def _time_script(code: str, *arguments: str) -> float:
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    return time.perf_counter() - start_time
