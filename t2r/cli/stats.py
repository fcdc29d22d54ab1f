"""`t2r stats`."""

import argparse
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser
from t2r.cli.formatting import format_number, format_table
from t2r.errors import T2RError
from t2r.io import filesystem

if TYPE_CHECKING:
    from t2r.batch.statistics import TrainingInputs

_MAX_DIMENSIONS_SHOWN = 16
_HEADER = ("tensor", "count", "mean", "std", "min", "1%", "25%", "50%", "75%", "99%", "max")


def _add_flags(parser: CommandParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="Record files, or one dataset of episodes. Default: the config's training data.",
    )
    flags.add_config_flags(parser)
    parser.add_flag("output", "FILE", "Also write the statistics as JSON.")
    flags.add_overwrite_flag(parser)
    flags.add_runner_flag(parser)
    flags.add_episode_flags(parser)


def _run_statistics(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.batch.statistics import compute_data_statistics, compute_training_statistics
    from t2r.data import fitting
    from t2r.io.outputs import open_atomic_output, validate_output_paths

    if bool(arguments.paths) == bool(arguments.gin_configs or arguments.gin_bindings):
        raise T2RError("Pass either data paths or --gin_configs.")
    if arguments.output:
        validate_output_paths([arguments.output], arguments.paths, arguments.overwrite)
        _reject_non_statistics_file(arguments.output)
    runner = flags.create_runner(arguments)
    read_options = flags.get_read_options(arguments)
    if read_options and len(arguments.paths) != 1:
        raise T2RError(f"--{min(read_options)} applies to the path of one dataset of episodes.")
    if arguments.paths:
        statistics = compute_data_statistics(arguments.paths, runner, read_options)
    else:
        create_inputs = functools.partial(_create_training_inputs, arguments)
        statistics = compute_training_statistics(create_inputs, runner)
    if arguments.output:
        with open_atomic_output(arguments.output, arguments.overwrite) as file:
            file.write(fitting.serialize_statistics(statistics).encode())
    for entry in statistics.values():
        del entry["centroids"]
    return {"statistics": statistics}


def _reject_non_statistics_file(output_path: str) -> None:
    """Protects inputs, since a directory, a glob or a config can refer to any file."""
    from t2r.data import fitting

    if filesystem.exists(output_path):
        try:
            fitting.read_statistics(output_path)
        except T2RError:
            raise T2RError(
                f"{output_path} is not a statistics file, and may be an input. "
                "Choose another --output."
            ) from None


def _create_training_inputs(arguments: argparse.Namespace) -> TrainingInputs:
    from t2r.training.evaluation import require_input_generator

    config = flags.load_config(arguments)
    preprocessor = config.get_trainer_argument("t2r_model").preprocessor
    generator = config.get_trainer_argument("input_generator_train")
    return preprocessor, require_input_generator(generator)


def _format_result(result: Mapping[str, Any]) -> str:
    rows = [list(_HEADER)]
    for name, entry in result["statistics"].items():
        quantiles = entry["quantiles"].values()
        columns = [entry["mean"], entry["std"], entry["min"], *quantiles, entry["max"]]
        dimensions = list(zip(*columns, strict=True))
        for index, values in enumerate(dimensions[:_MAX_DIMENSIONS_SHOWN]):
            label = f"{name}[{index}]" if len(dimensions) > 1 else name
            rows.append([label, str(entry["count"]), *map(format_number, values)])
        if (omitted_count := len(dimensions) - _MAX_DIMENSIONS_SHOWN) > 0:
            rows.append([f"... {omitted_count} more with --json", *("" for _ in _HEADER[1:])])
    return format_table(rows)


COMMAND = Command(
    name="stats",
    summary="Compute the statistics of records, episodes or a config's training data.",
    example="t2r stats data/train --output=statistics.json",
    add_flags=_add_flags,
    run=_run_statistics,
    format_result=_format_result,
)
