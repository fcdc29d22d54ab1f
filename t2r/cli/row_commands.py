"""The flags, execution and output that `t2r predict` and `t2r transform` share."""

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from t2r.cli import flags
from t2r.cli.command import CommandParser

if TYPE_CHECKING:
    from t2r.batch.models import ModelFactory


def add_row_flags(parser: CommandParser) -> None:
    """Adds the flags that correspond to the parameters of `map_rows`."""
    parser.add_required_flag(
        "input",
        "PATTERNS",
        "Records, CSV or JSON Lines: comma-separated files, globs or directories. "
        "Or one dataset of episodes.",
    )
    parser.add_required_flag("output", "FILE", "A .jsonl or .tfrecord file, optionally with .gz.")
    parser.add_flag(
        "errors", "FILE", "A JSON Lines file for bad rows. Without it, a bad row fails the job."
    )
    parser.add_flag(
        "passthrough",
        "COLUMNS",
        "Input columns to copy to the output, comma-separated, each as NAME or NEW=NAME.",
        flags.parse_list,
        default=[],
    )
    parser.add_flag(
        "columns",
        "FEATURE=A,B",
        "The input columns of a feature. Repeat the flag for more features.",
        _parse_feature_columns,
        repeated=True,
    )
    parser.add_flag(
        "batch_size",
        "N",
        "The maximum number of rows per batch. The default depends on the specs.",
        flags.parse_positive_integer,
    )
    parser.add_flag(
        "encoding",
        "NAME",
        "The encoding of CSV and JSON Lines, such as utf-16 or cp1252.",
        default="utf-8",
    )
    flags.add_overwrite_flag(parser)
    flags.add_runner_flag(parser)
    flags.add_episode_flags(parser)


def run_row_job(model_factory: ModelFactory, arguments: argparse.Namespace) -> Mapping[str, object]:
    """Calls `map_rows` with the values of the flags of `add_row_flags`."""
    from t2r.batch.row_jobs import map_rows

    return map_rows(
        model_factory,
        arguments.input,
        arguments.output,
        errors=arguments.errors,
        passthrough=arguments.passthrough,
        columns=dict(arguments.columns),
        batch_size=arguments.batch_size,
        encoding=arguments.encoding,
        overwrite=arguments.overwrite,
        runner=flags.create_runner(arguments),
        read_options=flags.get_read_options(arguments),
    )


def format_row_counts(result: Mapping[str, Any]) -> str:
    """Formats the result of `run_row_job`."""
    errors_location = f", in {result['errors_file']}" if result["errors_file"] else ""
    return (
        f"Rows in:  {result['rows_in']:,}\n"
        f"Rows out: {result['rows_out']:,}, in {result['output']}\n"
        f"Errors:   {result['errors']:,}{errors_location}"
    )


def _parse_feature_columns(text: str) -> tuple[str, list[str]]:
    key, separator, names = text.partition("=")
    if not separator:
        raise argparse.ArgumentTypeError(f"expected FEATURE=COLUMN,COLUMN,..., got {text!r}")
    return key.strip(), [name.strip() for name in names.split(",") if name.strip()]
