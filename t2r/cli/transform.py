"""`t2r transform`."""

import argparse
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser
from t2r.cli.row_commands import add_row_flags, format_row_counts, run_row_job
from t2r.errors import T2RError

if TYPE_CHECKING:
    from t2r.preprocessors import AbstractPreprocessor


def _add_flags(parser: CommandParser) -> None:
    parser.add_flag(
        "export_dir",
        "DIR",
        "An export, a directory of exports, or a run. The alternative is --gin_configs.",
    )
    flags.add_config_flags(parser)
    parser.add_boolean_flag("with_labels", "Also read and write the labels, as in evaluation.")
    add_row_flags(parser)


def _run_transform(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.batch.models import create_preprocessor_factory

    if bool(arguments.export_dir) == bool(arguments.gin_configs or arguments.gin_bindings):
        raise T2RError("Pass either --export_dir or --gin_configs.")
    source = arguments.export_dir or functools.partial(_create_preprocessor, arguments)
    return run_row_job(create_preprocessor_factory(source, arguments.with_labels), arguments)


def _create_preprocessor(arguments: argparse.Namespace) -> AbstractPreprocessor:
    """Returns the model's preprocessor, with the statistics of the run's newest checkpoint."""
    from t2r.data import fit_statistics
    from t2r.models.core import checkpoints

    config = flags.load_config(arguments)
    preprocessor = config.get_trainer_argument("t2r_model").preprocessor
    if any(step.statistics_paths for step in preprocessor.get_steps()):
        path = checkpoints.find_checkpoint(config.get_trainer_argument("model_dir"))
        fit_statistics(preprocessor, None, checkpoints.read_checkpoint(path).metadata["statistics"])
    return preprocessor


COMMAND = Command(
    name="transform",
    summary="Run only the preprocessor of an export or a config over rows.",
    example="t2r transform --export_dir=runs/reach --input=log.csv --output=features.jsonl",
    add_flags=_add_flags,
    run=_run_transform,
    format_result=format_row_counts,
)
