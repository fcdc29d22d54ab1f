"""MAMLModel, through `train_eval_model`, timed from outside by a hook."""

import tempfile

from benchmarks.maml_task import INNER_LEARNING_RATE, SHOT_COUNT, STEPS_PER_ROUND, TASK_COUNT
from benchmarks.subjects import end_round
from t2r.data.task_input_generators import FunctionTaskInputGenerator
from t2r.models.maml.model import MAMLModel
from t2r.reference.sinusoid import SinusoidModel, sample_sinusoids
from t2r.training import train_eval_model


def train(directory: str) -> None:
    steps_per_round = 4 * STEPS_PER_ROUND
    train_eval_model(
        MAMLModel(SinusoidModel(), SHOT_COUNT, SHOT_COUNT, inner_learning_rate=INNER_LEARNING_RATE),
        FunctionTaskInputGenerator(sample_sinusoids, TASK_COUNT),
        max_train_steps=1000 * steps_per_round,
        model_dir=tempfile.mkdtemp(dir=directory),
        log_every_steps=steps_per_round,
        hooks=[lambda _: end_round(steps_per_round)],
        export=False,
    )
