"""Checks that statistics from another run, or from earlier data, match the training data."""

import numpy as np

from t2r.data import AbstractInputGenerator, fit_statistics
from t2r.data.statistics_pass import StatisticsByName
from t2r.errors import T2RError, raise_problems
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.action_range import ActionRange

_POLICIES = (None, "keep", "recompute")
# The maximum RMS distance of the new values from the old mean, in old standard deviations.
_MAX_DISTANCE = 5
_MIN_STD_RATIO = 0.1
_RELATIVE_TOLERANCE = 1e-12


def select_warm_start_statistics(
    statistics: StatisticsByName,
    policy: str | None,
    preprocessor: AbstractPreprocessor,
    generator: AbstractInputGenerator,
) -> StatisticsByName:
    """Returns the source run's `statistics` that a warm start keeps.

    Args:
        statistics: The statistics of the source run.
        policy: The `warm_start_statistics` argument of `train_eval_model`.
        preprocessor: The preprocessor of the new run.
        generator: The training data of the new run.

    Raises:
        T2RError: `policy` is invalid, or the statistics do not match the training data.
    """
    if policy not in _POLICIES:
        raise T2RError(f"warm_start_statistics must be one of {_POLICIES}, got {policy!r}.")
    if policy == "recompute":
        return {}
    statistics = drop_action_range(statistics)
    if policy == "keep":
        raise_problems(
            "warm_start_statistics='keep' would freeze labels that now vary. Use 'recompute'",
            _find_frozen_labels(statistics, preprocessor, generator),
        )
    else:
        raise_problems(
            "The statistics of warm_start_from do not match the training data. Set "
            "train_eval_model.warm_start_statistics to 'recompute' if the data has other units or "
            "ranges, or to 'keep' to normalize it with the old statistics",
            find_scale_mismatches(statistics, preprocessor, generator),
        )
    return statistics


def drop_action_range(statistics: StatisticsByName) -> StatisticsByName:
    """Removes the bounds of a policy's actions, which must come from the current data."""
    prefix = f"{ActionRange.__name__}/"
    return {name: entry for name, entry in statistics.items() if not name.startswith(prefix)}


def find_scale_mismatches(
    old_statistics: StatisticsByName,
    preprocessor: AbstractPreprocessor,
    generator: AbstractInputGenerator,
) -> list[str]:
    """Computes the statistics of `generator`, and describes each tensor whose scale differs."""
    new_statistics = fit_statistics(preprocessor, generator) if old_statistics else {}
    problems = []
    for name, entry in new_statistics.items():
        if len(old_statistics.get(name, {}).get("mean", ())) != len(entry["mean"]):
            continue
        old_mean, old_std = (np.array(old_statistics[name][key]) for key in ("mean", "std"))
        mean, std = np.array(entry["mean"]), np.array(entry["std"])
        tolerance = _RELATIVE_TOLERANCE * np.abs(old_mean)
        is_distant = np.hypot(mean - old_mean, std) > _MAX_DISTANCE * old_std + tolerance
        # Some joints may be constant in a new task, so the std must shrink in every dimension.
        has_variance = old_std > tolerance
        has_shrunk = has_variance & (std < _MIN_STD_RATIO * old_std)[has_variance].all()
        if (is_mismatch := is_distant | has_shrunk).any():
            index = is_mismatch.argmax()
            problems.append(
                f"{name}[{index}] had mean {old_mean[index]:.4g} and std {old_std[index]:.4g}, "
                f"and now has mean {mean[index]:.4g} and std {std[index]:.4g}"
            )
    return problems


def _find_frozen_labels(
    old_statistics: StatisticsByName,
    preprocessor: AbstractPreprocessor,
    generator: AbstractInputGenerator,
) -> list[str]:
    """Describes the label dimensions that now vary, but would be predicted as a constant."""
    constant_masks = {
        name: is_constant
        for name, entry in old_statistics.items()
        if "/labels/" in name and (is_constant := np.equal(entry["min"], entry["max"])).any()
    }
    new_statistics = fit_statistics(preprocessor, generator) if constant_masks else {}
    return [
        f"{name}[{index}] was always {old_statistics[name]['min'][index]:.4g}"
        for name, entry in new_statistics.items()
        if len(constant_masks.get(name, ())) == len(entry["min"]) > 0
        for index in np.flatnonzero(constant_masks[name] & np.less(entry["min"], entry["max"]))
    ]
