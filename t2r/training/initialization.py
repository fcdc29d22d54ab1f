"""Loads the weights, the data split and the statistics that a run starts from."""

from collections.abc import Mapping
from typing import Any, TypedDict

from absl import logging

from t2r.data import AbstractInputGenerator, fitting
from t2r.data.splits import Split, separate_train_and_eval_sets
from t2r.data.statistics_pass import StatisticsByName
from t2r.io.filesystem import PathLike
from t2r.models.core.checkpoints import Checkpoint, find_checkpoint, read_checkpoint
from t2r.models.core.identity import Settings, describe_model, require_compatible_settings
from t2r.models.core.warm_start import apply_warm_start
from t2r.training.bfloat16 import prepare_bfloat16
from t2r.training.inherited_statistics import drop_action_range, select_warm_start_statistics
from t2r.training.learning_rate import require_nonzero_schedule
from t2r.training.padding_check import require_padding_invariance
from t2r.training.resume_check import describe_training, require_consistent_resume
from t2r.training.train_step import TrainStep


class RunMetadata(TypedDict):
    """The identity of a run, which each of its checkpoints stores.

    Attributes:
        settings: The settings of the specs, the preprocessors and the model.
        training: The optimizer, the data and the other settings that may change on resuming.
        dataset: The result of the training input generator's `describe_dataset`.
    """

    seed: int
    precision: str
    float32_layers: list[str]
    statistics: StatisticsByName
    settings: Settings
    training: Settings
    split: Split
    dataset: dict[str, Any]


def initialize_run(
    train_step: TrainStep,
    checkpoint: Checkpoint | None,
    generator: AbstractInputGenerator,
    eval_sets: Mapping[str, AbstractInputGenerator],
    max_train_steps: int,
    statistics_file: PathLike | None,
    warm_start_statistics: str | None,
) -> RunMetadata:
    """Resumes from `checkpoint`, or else starts a new run. See `train_eval_model` for arguments.

    Raises:
        T2RError: The arguments are inconsistent with the checkpoint, or with each other.
    """
    model = train_step.built_model
    if checkpoint:
        checkpoint.restore(train_step.get_state(), ("model", "average", "optimizer"))
        model.finalize_layer_state()
        require_compatible_settings(model.model, checkpoint)
        logging.info(f"Resuming from {checkpoint.path}.")
    stored_split = checkpoint.metadata.get("split") if checkpoint else None
    split = separate_train_and_eval_sets(
        generator, eval_sets, model.preprocessor, stored_split, bool(checkpoint)
    )
    training_settings = describe_training(train_step, generator, split)
    has_new_data = not checkpoint or require_consistent_resume(
        checkpoint, model, generator, training_settings, max_train_steps, warm_start_statistics
    )
    if not checkpoint or checkpoint.step < max_train_steps:
        require_nonzero_schedule(train_step.optimizer, max_train_steps)

    if checkpoint:
        statistics = checkpoint.metadata["statistics"]
        statistics = drop_action_range(statistics) if has_new_data else statistics
    else:
        require_padding_invariance(model, generator)
        statistics = fitting.read_statistics(statistics_file) if statistics_file else {}
        if location := model.model.warm_start_from:
            source = read_checkpoint(find_checkpoint(location))
            logging.info(apply_warm_start(model, source))
            entries = source.metadata["statistics"].items()
            source_statistics = {name: entry for name, entry in entries if name not in statistics}
            statistics |= select_warm_start_statistics(
                source_statistics, warm_start_statistics, model.preprocessor, generator
            )
    new_data = generator if has_new_data else None
    statistics = fitting.fit_statistics(model.preprocessor, new_data, statistics)
    if checkpoint:
        model.restore_precision(checkpoint)
    else:
        prepare_bfloat16(model, generator)
    model.dataset_description = generator.source_generator.describe_dataset()
    return RunMetadata(
        seed=model.seed,
        precision=model.precision,
        float32_layers=model.float32_layers,
        statistics=statistics,
        settings=describe_model(model.model),
        training=training_settings,
        split=split,
        dataset=model.dataset_description,
    )
