"""Validates the datasets of a config against its preprocessor and model."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from t2r.checking.report import Report
from t2r.data import AbstractInputGenerator, fit_statistics
from t2r.data.splits import separate_train_and_eval_sets
from t2r.errors import T2RError
from t2r.models import BuiltModel
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.abstract_preprocessor import Batch

_SAMPLE_BATCH_COUNT = 8
_SAMPLE_TIMEOUT_SECONDS = 5  # A network sized for a TPU is slow on a CPU.


class NamedDataset(NamedTuple):
    """The training data or one evaluation set."""

    name: str
    generator: AbstractInputGenerator
    mode: ModeKeys


def check_datasets(
    report: Report,
    model: BuiltModel,
    preprocessor: AbstractPreprocessor,
    datasets: Sequence[NamedDataset],
    max_records: int | None,
) -> bool:
    """Validates the records, the holdout, the first batches and the buckets of each dataset.

    Args:
        report: Receives the problems, the record counts and `bytes_per_step`.
        model: The model, built in float32.
        preprocessor: The preprocessor for the run's precision.
        datasets: The training data, followed by the evaluation sets.
        max_records: The approximate number of records to validate per dataset, or None for all.

    Returns:
        Whether the records and first batches are valid, so that later checks can read the data.
    """
    require_finite = preprocessor.is_example_wise and not _accepts_nan(model)
    problem_count = len(report.problems)
    for name, generator, mode in datasets:
        with report.collect_problems():
            if result := generator.validate_data(preprocessor, mode, max_records, require_finite):
                report.data[name] = {"records": result.record_count, "bad": result.bad_record_count}
                report.add_problems(result.problems)
    if len(report.problems) > problem_count:
        return False

    train_generator = datasets[0].generator
    eval_generators = {name: generator for name, generator, _ in datasets[1:]}
    with report.collect_problems():
        separate_train_and_eval_sets(train_generator, eval_generators, preprocessor)
    is_valid = False
    with report.collect_problems():
        fit_statistics(preprocessor, train_generator, max_batches=_SAMPLE_BATCH_COUNT)
        for dataset in datasets:
            _check_first_batches(report, model, preprocessor, dataset)
        is_valid = True
        for _, generator, mode in datasets:
            if generator.has_buckets and max_records is None:
                max_batch_bytes = _measure_buckets(generator, preprocessor, mode)
                if mode == ModeKeys.TRAIN:
                    report.bytes_per_step = max_batch_bytes
    return is_valid


def get_largest_batch_specs(
    model: BuiltModel, datasets: Sequence[NamedDataset], is_data_valid: bool
) -> dict[ModeKeys, Batch]:
    """Returns the batch spec of the first dataset of each mode.

    All buckets run the same ops, so the bucket with the longest sequences represents them.
    """
    batch_specs = {}
    for _, generator, mode in datasets:
        if mode in batch_specs:
            continue
        batch: Batch = model.create_synthetic_batch(mode, 1)
        if generator.has_buckets and is_data_valid:
            generator = generator.get_buckets(model.preprocessor, mode)[-1]
            batch = next(generator.read_one_pass(model.preprocessor, mode))
        specs = [
            tf.TensorSpec([generator.batch_size, *tensor.shape[1:]], tensor.dtype)
            for tensor in tf.nest.flatten(batch)
        ]
        batch_specs[mode] = tf.nest.pack_sequence_as(batch, specs)
    return batch_specs


def _check_first_batches(
    report: Report, model: BuiltModel, preprocessor: AbstractPreprocessor, dataset: NamedDataset
) -> None:
    """Runs the model and `preprocessor` on the first batches of `dataset`."""
    name, generator, mode = dataset
    deadline = time.monotonic() + _SAMPLE_TIMEOUT_SECONDS
    for batch in _read_sample(dataset, model.preprocessor):
        if not _has_finite_loss(model, batch, mode):
            raise T2RError(f"The loss on '{name}' is not finite. Is a label out of range?")
        if time.monotonic() > deadline:
            break
    batches = _read_sample(dataset, preprocessor)
    if mode == ModeKeys.TRAIN and not generator.has_buckets:
        report.bytes_per_step = _count_example_bytes(batches[0]) * generator.batch_size


def _measure_buckets(
    generator: AbstractInputGenerator, preprocessor: AbstractPreprocessor, mode: ModeKeys
) -> int:
    """Fills the buckets, preprocesses one batch of each, and returns the largest size in bytes."""
    return max(
        _count_example_bytes(next(bucket.read_one_pass(preprocessor, mode))) * bucket.batch_size
        for bucket in generator.get_buckets(preprocessor, mode)
    )


def _read_sample(dataset: NamedDataset, preprocessor: AbstractPreprocessor) -> list[Batch]:
    batches = dataset.generator.read_one_pass(preprocessor, dataset.mode)
    return list(itertools.islice(batches, _SAMPLE_BATCH_COUNT))


def _count_example_bytes(batch: Batch) -> int:
    return sum(math.prod(tensor.shape[1:]) * tensor.dtype.size for tensor in tf.nest.flatten(batch))


def _has_finite_loss(model: BuiltModel, batch: Batch, mode: ModeKeys) -> bool:
    return math.isfinite(model.compute_scores(batch, mode).means["loss"])


def _accepts_nan(model: BuiltModel) -> bool:
    """Returns whether the loss is finite for NaN features, which may encode missing readings."""
    features, labels = model.create_synthetic_batch(ModeKeys.EVAL, 2)
    nan_features = tf.nest.map_structure(
        lambda tensor: tensor * math.nan if tensor.dtype.is_floating else tensor, features
    )
    try:
        return _has_finite_loss(model, (nan_features, labels), ModeKeys.EVAL)
    except tf.errors.OpError:
        return False
