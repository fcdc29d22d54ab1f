"""Assigns training data statistics to the preprocessor steps that need them, and stores them."""

import json
from collections.abc import Sequence

from t2r.data.abstract_input_generator import AbstractInputGenerator
from t2r.data.statistics_pass import StatisticsByName, count_dimensions, gather_statistics
from t2r.errors import T2RError, wrap_errors
from t2r.io import filesystem
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor, ChainedPreprocessor, NoOpPreprocessor
from t2r.preprocessors.statistics import Statistics
from t2r.schema.format_version import require_supported_version
from t2r.specs import TensorSpecStruct

FORMAT_VERSION = 2  # Entries of version 1 are read unchanged: see `Statistics.from_json`.


def fit_statistics(
    preprocessor: AbstractPreprocessor,
    generator: AbstractInputGenerator | None,
    stored_statistics: StatisticsByName | None = None,
    max_batches: int | None = None,
    step_count: int | None = None,
) -> StatisticsByName:
    """Assigns to each step, such as Normalize or Discretize, the statistics of its own input.

    Args:
        preprocessor: Any preprocessor. Its steps are modified in place.
        generator: The training data. It is read only for statistics that are not stored.
        stored_statistics: An earlier result of this function, whose entries are reused.
        max_batches: The maximum number of batches to read per step, for a dry run.
        step_count: The number of leading steps to fit. None fits all.

    Returns:
        The statistics as JSON values, by names such as 'Normalize/labels/action'.

    Raises:
        T2RError: A step requires statistics that are not stored, and `generator` is None.
    """
    steps = preprocessor.get_steps()
    for step in steps:
        if step.statistics_paths:
            step.omitted_paths = set()
    stored_entries = [_select_entries(step, stored_statistics or {}) for step in steps]
    result: StatisticsByName = {}
    for index, step in enumerate(steps[:step_count]):
        names = {path: get_entry_name(step, path) for path in step.statistics_paths}
        if not names:
            continue
        for path, name in names.items():
            if name in result:
                raise T2RError(f"Two {type(step).__name__} steps transform '{path}'.")
        entries = stored_entries[index]
        if step.has_optional_statistics:
            # The stored statistics of a later step describe values that this step did not rescale.
            later_paths = set().union(*stored_entries[index + 1 :])
            step.omitted_paths = {
                path
                for path in names.keys() - entries.keys()
                if generator is None or (path in step.rescaled_paths and path in later_paths)
            }
        missing_paths = [path for path in names if path not in {*entries, *step.omitted_paths}]
        if missing_paths:
            if generator is None:
                raise T2RError(
                    f"The run has no statistics for {names[missing_paths[0]]}. "
                    "Use the preprocessor that the run was trained with."
                )
            chain = _create_input_chain(steps[:index], step, missing_paths)
            entries |= gather_statistics(chain, generator, missing_paths, max_batches, preprocessor)
        # New statistics are also read from their JSON form, so that resuming is bit-exact.
        statistics = {}
        for path, entry in entries.items():
            with wrap_errors(f"The stored statistics entry '{names[path]}'"):
                statistics[path] = Statistics.from_json(entry)
            result[names[path]] = entry
        step.statistics = statistics
    return result


def get_entry_name(step: AbstractPreprocessor, path: str) -> str:
    """Returns the name under which the statistics of `path` for `step` are stored."""
    return f"{type(step).__name__}/{path}"


def serialize_statistics(statistics: StatisticsByName) -> str:
    """Returns the JSON text of a statistics file."""
    return json.dumps({"format_version": FORMAT_VERSION, "statistics": statistics}, indent=1)


def read_statistics(path: filesystem.PathLike) -> StatisticsByName:
    """Reads a file that contains the result of `serialize_statistics`.

    Raises:
        T2RError: The file is unreadable, or a newer version of t2r wrote it.
    """
    try:
        content = json.loads(filesystem.read_bytes(path))
        version = int(content["format_version"])
        statistics = content["statistics"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise T2RError(f"{path} is not a file of statistics: {error!r}") from error
    require_supported_version(path, version, FORMAT_VERSION)
    return statistics


def create_selecting_preprocessor(
    specs: TensorSpecStruct, paths: Sequence[str]
) -> AbstractPreprocessor:
    """Returns a preprocessor that reads only `paths` of `specs`, and outputs them unchanged."""
    selection = TensorSpecStruct({path: specs[path] for path in paths})
    return NoOpPreprocessor(lambda _: selection.get("features"), lambda _: selection.get("labels"))


def _select_entries(step: AbstractPreprocessor, statistics: StatisticsByName) -> StatisticsByName:
    """Returns the entries that match the names and dimensions of `step`, by path."""
    if not step.statistics_paths:
        return {}
    specs = step.get_in_specs(ModeKeys.TRAIN)
    entries = {
        path: statistics.get(get_entry_name(step, path), {}) for path in step.statistics_paths
    }
    return {
        path: entry
        for path, entry in entries.items()
        if len(entry.get("mean", ())) == count_dimensions(specs[path])
    }


def _create_input_chain(
    earlier_steps: list[AbstractPreprocessor], step: AbstractPreprocessor, paths: list[str]
) -> AbstractPreprocessor:
    """Returns a chain that computes the inputs `paths` of `step`, without unrelated steps."""
    chain = [create_selecting_preprocessor(step.get_in_specs(ModeKeys.TRAIN), paths)]
    required_paths = set(paths)
    for index, earlier_step in reversed(list(enumerate(earlier_steps))):
        accessed_paths = earlier_step.get_accessed_paths()
        if accessed_paths is None:
            return ChainedPreprocessor([*earlier_steps[: index + 1], *chain])
        if accessed_paths & required_paths:
            required_paths = required_paths | accessed_paths  # Earlier copies keep their own set.
            chain.insert(0, earlier_step.restrict_to_paths(required_paths))
    return ChainedPreprocessor(chain)
