"""Tests a model on synthetic data that is generated from its specs."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from t2r.data import DefaultRandomInputGenerator, fit_statistics
from t2r.data.statistics_pass import StatisticsByName
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core import checkpoints
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch
from t2r.preprocessors.task_axes import split_task_axis
from t2r.specs import TensorSpecStruct, make_random_numpy
from t2r.specs.tasks import TaskLayout
from t2r.specs.transforms import add_auxiliary_specs
from t2r.training.bfloat16 import find_removed_inputs
from t2r.training.train_step import TrainStep

_DEFAULT_EXAMPLES_PER_GROUP = 2


def check_model(
    model: AbstractT2RModel,
    steps: int = 30,
    batch_size: int = 4,
    learning_rate: float = 3e-4,
    precision: str = "float32",
    sequence_length: int = 8,
) -> None:
    """Trains a model on one random batch, and asserts that it can learn and be restored.

    It checks that the preprocessor and the model run in every mode, that the loss decreases, that
    every trainable variable receives a gradient, and that a checkpoint restores the predictions.

    Args:
        model: The model to test. Training modifies its variables.
        steps: The number of training steps.
        batch_size: The number of examples in the batch, or of tasks for a meta-learning model.
        learning_rate: The learning rate of the Adam optimizer that replaces the model's, whose
            schedule may be too slow for so few steps.
        precision: 'float32' or 'bfloat16'.
        sequence_length: The number of time steps of synthetic sequences.

    Raises:
        AssertionError: A check failed.
    """
    built_model = BuiltModel(model, precision)
    preprocessor = built_model.preprocessor
    if problems := find_removed_inputs(built_model, preprocessor):
        raise AssertionError("\n".join(problems))
    generator = DefaultRandomInputGenerator(batch_size, sequence_length)
    statistics = fit_statistics(preprocessor, generator)
    batches = {}
    for mode in ModeKeys:
        batches[mode] = next(iter(generator.create_dataset(preprocessor, mode)))
        if layout := model.get_task_layout(mode):
            tasks = _create_random_tasks(layout, batch_size, sequence_length)
            batches[mode] = preprocessor.preprocess(*tasks, mode, seed=(0, 0))
    TrainStep(built_model)  # Checks that the model's own optimizer can be built.
    train_step = TrainStep(built_model, optimizer=keras.optimizers.Adam(learning_rate))
    _check_training(train_step, batches[ModeKeys.TRAIN], steps)

    eval_loss = built_model.compute_scores(batches[ModeKeys.EVAL], ModeKeys.EVAL).means["loss"]
    if not np.isfinite(eval_loss):
        raise AssertionError(f"The evaluation loss is {eval_loss}, but must be finite.")
    _check_restore(built_model, batches[ModeKeys.PREDICT][0], statistics)


def _create_random_tasks(layout: TaskLayout, task_count: int, sequence_length: int) -> Batch:
    """Generates each example separately, so that its lengths and masks are consistent."""
    rng = np.random.default_rng(0)
    structs = []
    for group in layout.groups:
        example_count = group.example_count or _DEFAULT_EXAMPLES_PER_GROUP
        for specs in (group.feature_spec, group.label_spec):
            specs = add_auxiliary_specs(specs)
            examples = make_random_numpy(specs, task_count * example_count, sequence_length, rng)
            structs.append(split_task_axis(examples, example_count))
    features, labels = layout.join_groups((structs[0], structs[1]), (structs[2], structs[3]))
    return features, labels or None


def _check_training(train_step: TrainStep, batch: Batch, step_count: int) -> None:
    initial_gradients, _ = train_step.compute_gradients(batch)
    run_step = tf.function(lambda: train_step(batch)["loss"], autograph=False)
    losses = [float(run_step()) for _ in range(step_count)]
    if not np.isfinite(losses).all():
        raise AssertionError(f"The loss is not finite: {losses}")

    # A zero-initialized layer blocks all gradients at first, so the final gradients count too.
    final_gradients, _ = train_step.compute_gradients(batch)
    gradients = [*initial_gradients.items(), *final_gradients.items()]
    updated_keys = {key for key, gradient in gradients if np.any(gradient)}
    # A bias before a normalization or softmax has a zero gradient. Accept it if its layer learns.
    bias_keys = {f"{key.rpartition('/')[0]}/bias" for key in updated_keys}
    updated_keys |= bias_keys & initial_gradients.keys()
    variables = train_step.built_model.trainable_variables
    if keys := [key for key in variables if key not in updated_keys]:
        raise AssertionError(f"These variables receive no gradient: {', '.join(keys)}")

    window_size = max(step_count // 5, 1)
    initial_loss, final_loss = np.mean(losses[:window_size]), np.mean(losses[-window_size:])
    if final_loss >= initial_loss:
        raise AssertionError(f"The loss does not decrease: {initial_loss:.4g} to {final_loss:.4g}.")


def _check_restore(
    model: BuiltModel, features: TensorSpecStruct, statistics: StatisticsByName
) -> None:
    state = model.get_state()
    arrays = {key: variable.numpy() for key, variable in state.items()}
    with tempfile.TemporaryDirectory() as directory:
        checkpoints.write_checkpoint(Path(directory), 1, arrays, statistics=statistics)
        checkpoint = checkpoints.read_checkpoint(checkpoints.find_checkpoint(directory))
    expected_outputs = model.predict(features)
    for variable in state.values():
        variable.assign(tf.zeros_like(variable))
    model.restore(checkpoint)
    for key, output in model.predict(features).items():
        if not np.array_equal(output, expected_outputs[key]):
            raise AssertionError(
                f"A checkpoint does not restore the output '{key}'. Is it random, or does the "
                "model keep state outside its variables?"
            )
