"""`t2r predict`. It imports TensorFlow only for records, or an export without a LiteRT model."""

import argparse
from collections.abc import Mapping

from t2r.cli.command import Command, CommandParser
from t2r.cli.row_commands import add_row_flags, format_row_counts, run_row_job


def _add_flags(parser: CommandParser) -> None:
    parser.add_required_flag("export_dir", "DIR", "An export, a directory of exports, or a run.")
    add_row_flags(parser)


def _run_prediction(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.batch.models import create_export_factory

    return run_row_job(create_export_factory(arguments.export_dir), arguments)


COMMAND = Command(
    name="predict",
    summary="Run an export over records, CSV or JSON Lines.",
    example="t2r predict --export_dir=runs/reach --input='logs/*.csv' --output=actions.jsonl",
    add_flags=_add_flags,
    run=_run_prediction,
    format_result=format_row_counts,
    needs_tensorflow=False,
    hides_native_output=True,
)
