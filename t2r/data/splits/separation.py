"""Chooses a run's holdout, and applies it to the training and the evaluation generators."""

from collections.abc import Mapping
from typing import TypedDict

from absl import logging

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.splits.source import DatasetDescription, Source
from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor

DEFAULT_EVAL_FRACTION = 0.1
_OVERLAP_MESSAGE = "The evaluation set '{}' contains data that this run trains on."
_NO_HOLDOUT_HINT = "Specify other data, or train a new run with eval_fraction."
_OPT_IN_HINT = (
    "To score training data intentionally, set allow_training_data=True on its generator."
)


class Split(TypedDict):
    """A run's training data and its holdout, as a checkpoint stores them.

    Attributes:
        eval_fraction: The fraction of each dataset that the run has never trained on.
        datasets: The current training data.
        earlier_datasets: Other data that the run trained on before it was resumed.
        scores_training_data: Whether the run began, in format 1, with its training data as its
            evaluation data. It has then already trained on any holdout that is chosen later.
    """

    eval_fraction: float
    datasets: list[DatasetDescription]
    earlier_datasets: list[DatasetDescription]
    scores_training_data: bool


def separate_train_and_eval_sets(
    generator: AbstractInputGenerator,
    eval_sets: Mapping[str, AbstractInputGenerator],
    preprocessor: AbstractPreprocessor,
    stored_split: Split | None = None,
    is_trained: bool = False,
) -> Split:
    """Configures the generators so that no evaluation set contains training data.

    Generators without a split source are not changed. An overlap between them logs a warning.

    Args:
        generator: The training data.
        eval_sets: The evaluation data, by name.
        preprocessor: Its in-specs determine what the generators read.
        stored_split: The result of this function when the run was last started.
        is_trained: Whether the run has already trained, so that its holdout cannot change.

    Returns:
        The split to store in checkpoints, with which a resumed run keeps the same holdout.

    Raises:
        T2RError: The sets cannot be separated, or the holdout differs from the stored holdout.
    """
    generator = generator.source_generator
    stored_datasets = _list_all_datasets(stored_split) if stored_split else []
    scores_training_data = stored_split["scores_training_data"] if stored_split else is_trained

    def create_split(fraction: float, datasets: list[DatasetDescription]) -> Split:
        locations = {location for dataset in datasets for location in dataset["locations"]}
        earlier_datasets = [
            dataset for dataset in stored_datasets if not locations.issuperset(dataset["locations"])
        ]
        return Split(
            eval_fraction=fraction,
            datasets=datasets,
            earlier_datasets=earlier_datasets,
            scores_training_data=scores_training_data,
        )

    training_source = generator.create_split_source(preprocessor, ModeKeys.TRAIN)
    if training_source is None:
        description = generator.describe_training_data()
        split = create_split(stored_split["eval_fraction"] if stored_split else 0, [description])
        if description["locations"] or stored_datasets:
            apply_stored_split(split, eval_sets, preprocessor)
        _warn_about_overlap(generator, eval_sets, preprocessor)
        return split

    eval_sources = _create_eval_sources(eval_sets, preprocessor)
    fraction = _resolve_fraction(training_source, eval_sources, stored_split, is_trained)
    split = create_split(fraction, training_source.exclude_holdout(fraction, stored_datasets))
    for name, source in eval_sources.items():
        # `remove_duplicates` detects copies of the current datasets per episode.
        is_training_data = source.select_holdout(
            fraction, split["datasets"], compare_samples=False
        ) or source.select_holdout(fraction, split["earlier_datasets"], compare_samples=True)
        is_comparable = type(source) is type(training_source)
        if is_training_data and not fraction:
            _reject_training_data(name, split, _NO_HOLDOUT_HINT)
        elif is_comparable and not source.remove_duplicates(training_source):
            _reject_training_data(name, split, "Set eval_fraction, or specify other data.")
    return split


def apply_stored_split(
    split: Split,
    eval_sets: Mapping[str, AbstractInputGenerator],
    preprocessor: AbstractPreprocessor,
) -> None:
    """Restricts each evaluation set that reads a run's training data to the run's holdout.

    Args:
        split: The split that the run's checkpoint stores.
        eval_sets: The evaluation data, by name.
        preprocessor: Its in-specs determine what the generators read.

    Raises:
        T2RError: A set reads training data, and the run has no holdout.
    """
    fraction = split["eval_fraction"]
    datasets = _list_all_datasets(split)
    for name, source in _create_eval_sources(eval_sets, preprocessor).items():
        if source.select_holdout(fraction, datasets, compare_samples=True) and not fraction:
            _reject_training_data(name, split, _NO_HOLDOUT_HINT)


def _list_all_datasets(split: Split) -> list[DatasetDescription]:
    return [*split["datasets"], *split["earlier_datasets"]]


def _resolve_fraction(
    training_source: Source,
    eval_sources: Mapping[str, Source],
    stored_split: Split | None,
    is_trained: bool,
) -> float:
    """Returns the run's holdout fraction, and raises if the settings contradict the stored one."""
    locations = training_source.get_locations()
    shared_sources = {
        name: source for name, source in eval_sources.items() if locations & source.get_locations()
    }
    fraction = max(source.eval_fraction for source in (training_source, *shared_sources.values()))
    if stored_split:
        if stored_split["scores_training_data"]:
            fraction = training_source.eval_fraction
        if fraction not in (0, stored_split["eval_fraction"]):
            raise T2RError(
                f"eval_fraction is {fraction}, but this run holds out "
                f"{stored_split['eval_fraction']}. Restore that value, or use a new model_dir."
            )
        return stored_split["eval_fraction"]
    if is_trained:
        return training_source.eval_fraction
    if fraction or not shared_sources:
        return fraction
    for name, source in shared_sources.items():
        # If only some files are shared, a holdout from all of them is unlikely to be intended.
        if not source.allows_partial_overlap and source.get_locations() != locations:
            raise T2RError(
                f"Both training and the evaluation set '{name}' read "
                f"{min(source.get_locations() & locations)}. Specify disjoint files, or set "
                f"eval_fraction. {_OPT_IN_HINT}"
            )
    return DEFAULT_EVAL_FRACTION


def _reject_training_data(name: str, split: Split, hint: str) -> None:
    message = _OVERLAP_MESSAGE.format(name)
    if not split["scores_training_data"]:
        raise T2RError(f"{message} {hint} {_OPT_IN_HINT}")
    logging.warning(f"{message} The run began without a holdout, so only a new run can have one.")


def _warn_about_overlap(
    generator: AbstractInputGenerator,
    eval_sets: Mapping[str, AbstractInputGenerator],
    preprocessor: AbstractPreprocessor,
) -> None:
    """Warns if most examples of a set are training examples. A few may be equal by chance."""
    eval_sets = _filter_protected_sets(eval_sets)
    if not eval_sets:
        return
    if not (training_fingerprints := generator.compute_fingerprints(preprocessor, ModeKeys.TRAIN)):
        return
    for name, eval_generator in eval_sets.items():
        fingerprints = eval_generator.compute_fingerprints(preprocessor, ModeKeys.EVAL)
        if 2 * len(fingerprints & training_fingerprints) > len(fingerprints):
            logging.warning(f"{_OVERLAP_MESSAGE.format(name)} {_OPT_IN_HINT}")


def _filter_protected_sets(
    eval_sets: Mapping[str, AbstractInputGenerator],
) -> dict[str, AbstractInputGenerator]:
    """Returns the source generator of each set that must not contain training data."""
    return {
        name: generator.source_generator
        for name, generator in eval_sets.items()
        if not generator.source_generator.allow_training_data
    }


def _create_eval_sources(
    eval_sets: Mapping[str, AbstractInputGenerator], preprocessor: AbstractPreprocessor
) -> dict[str, Source]:
    return {
        name: source
        for name, generator in _filter_protected_sets(eval_sets).items()
        if (source := generator.create_split_source(preprocessor, ModeKeys.EVAL))
    }
