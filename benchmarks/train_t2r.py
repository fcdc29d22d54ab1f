"""t2r, through `train_eval_model`, timed from outside by a hook."""

import tempfile

from benchmarks import train_keras
from benchmarks.subjects import end_round
from benchmarks.tasks import BATCH_SIZE, TASKS, get_record_path
from benchmarks.train_data import create_specs
from t2r.data import DefaultRecordInputGenerator
from t2r.layers import SpatialSoftmaxTower
from t2r.models import RegressionModel
from t2r.training import Run, train_eval_model


def train(
    directory: str, name: str, options: dict | None = None, stock_layers: bool = False
) -> None:
    task = TASKS[name]
    options = options or {}
    steps_per_round = task.steps_per_round
    if task.has_images and options.get("jit_compile"):
        steps_per_round //= 10  # XLA convolutions are very slow on a CPU.
    pose_tower = None if stock_layers else SpatialSoftmaxTower
    model = RegressionModel(train_keras.create_network(name, pose_tower), *create_specs(task))

    def report_round(run: Run) -> None:
        if run.step % steps_per_round == 0:
            end_round(steps_per_round)

    report_round.steps = range(0, 100 * steps_per_round, steps_per_round)
    train_eval_model(
        model,
        DefaultRecordInputGenerator(get_record_path(directory), BATCH_SIZE),
        max_train_steps=100 * steps_per_round,
        model_dir=tempfile.mkdtemp(dir=directory),
        hooks=[report_round],
        export=False,  # No peer exports, and the export worker would run during their rounds.
        **options,
    )
