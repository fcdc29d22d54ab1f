"""`t2r convert`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    parser.add_required_flag("input", "PATH", "A dataset of episodes in any supported format.")
    parser.add_required_flag("output", "DIR", "A new or empty directory for the records.")
    parser.add_flag(
        "keys", "KEYS", "The keys to keep, comma-separated. Default: all.", flags.parse_list
    )
    parser.add_flag("split", "NAME", "Convert only this split. Default: all.")
    parser.add_argument(
        "--image_format",
        choices=["png", "jpeg"],
        default="png",
        help="png is lossless, and jpeg is smaller. Default: png.",
    )
    parser.add_flag(
        "num_shards", "N", "The number of files per split.", flags.parse_positive_integer, default=1
    )
    flags.add_runner_flag(parser)
    flags.add_episode_flags(parser)


def _run_conversion(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.batch.conversion import convert_dataset

    return convert_dataset(
        arguments.input,
        arguments.output,
        num_shards=arguments.num_shards,
        runner=flags.create_runner(arguments),
        keys=arguments.keys,
        split=arguments.split,
        image_format=arguments.image_format,
        read_options=flags.get_read_options(arguments),
    )


def _format_result(result: Mapping[str, Any]) -> str:
    lines = [f"Omitted {name}: {reason}" for name, reason in result["left_out"].items()]
    counts = f"{result['episodes']:,} episodes, {result['steps']:,} steps"
    return "\n".join([*lines, f"Wrote {counts}, to {result['output']}."])


COMMAND = Command(
    name="convert",
    summary="Convert episodes of any format to TFRecord files.",
    example="t2r convert --input=demos.hdf5 --output=records --num_shards=8",
    add_flags=_add_flags,
    run=_run_conversion,
    format_result=_format_result,
)
