"""Checks that training can resume from a checkpoint with the current arguments."""

import json

import keras

from t2r.data import AbstractInputGenerator
from t2r.data.splits import Split
from t2r.errors import raise_problems
from t2r.models import BuiltModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.identity import Settings, describe_model, find_changes
from t2r.training.inherited_statistics import drop_action_range, find_scale_mismatches
from t2r.training.learning_rate import get_learning_rate
from t2r.training.train_step import TrainStep

_DATA_KEY = "training data"
_PROBE_STEPS = (1, 100, 10_000)


def describe_training(
    train_step: TrainStep, generator: AbstractInputGenerator, split: Split
) -> Settings:
    """Returns the settings that may change on resuming, but only take effect if steps remain."""
    config = _get_optimizer_config(train_step.optimizer)
    settings = {f"optimizer/{name}": value for name, value in config.items()}
    settings |= generator.get_sampling_settings()
    settings |= {"seed": train_step.built_model.seed, "precision": train_step.built_model.precision}
    settings[_DATA_KEY] = [(dataset["size"], dataset["sample"]) for dataset in split["datasets"]]
    return {path: json.dumps(value, default=str) for path, value in settings.items()}


def require_consistent_resume(
    checkpoint: Checkpoint,
    built_model: BuiltModel,
    generator: AbstractInputGenerator,
    training_settings: Settings,
    max_train_steps: int,
    warm_start_statistics: str | None,
) -> bool:
    """Compares the current settings and data with those that `checkpoint` stores.

    Returns:
        Whether the training data has changed since the checkpoint.

    Raises:
        T2RError: Something changed but no step remains, or new data does not match the statistics.
    """
    metadata = checkpoint.metadata
    changes = find_changes(metadata.get("training", {}), training_settings)
    has_new_data = _DATA_KEY in changes
    if checkpoint.step >= max_train_steps:
        changes |= find_changes(metadata.get("settings", {}), describe_model(built_model.model))
        if has_new_data:
            changes[_DATA_KEY] = "the training data differs"
        raise_problems(
            f"The run has finished at step {checkpoint.step}, so these changes would have no "
            "effect. Use a new model_dir, or raise max_train_steps",
            changes.values(),
        )
    elif has_new_data and warm_start_statistics != "keep":
        statistics = drop_action_range(metadata["statistics"])
        raise_problems(
            "The training data has changed, and the run's statistics do not match it. Use a new "
            "model_dir with warm_start_from, or set warm_start_statistics to 'keep'",
            find_scale_mismatches(statistics, built_model.preprocessor, generator),
        )
    return has_new_data


def _get_optimizer_config(optimizer: keras.Optimizer) -> dict[str, object]:
    try:
        config = optimizer.get_config()
    except NotImplementedError, TypeError:  # A user's schedule need not be serializable.
        learning_rates = {step: get_learning_rate(optimizer, step) for step in _PROBE_STEPS}
        config = {"learning_rate": learning_rates}
    if isinstance(schedule := config.get("learning_rate"), dict) and "config" in schedule:
        config["learning_rate"] = {schedule["class_name"]: schedule["config"]}
    return config | {"name": type(optimizer).__name__}
