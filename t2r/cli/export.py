"""`t2r export`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    flags.add_checkpoint_flags(parser)
    parser.add_flag(
        "export_dir",
        "DIR",
        "The export is written to DIR/<step>. Default: the run's export/latest.",
    )


def _run_export(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.cli.stored_run import get_absolute_path, load_run_config
    from t2r.export import export_model
    from t2r.schema.manifest import Manifest

    checkpoint = get_absolute_path(arguments.checkpoint)
    export_dir = get_absolute_path(arguments.export_dir)
    with load_run_config(arguments, checkpoint) as config:
        trainer_arguments = config.get_trainer_arguments(export_model)
        path = export_model(**trainer_arguments, checkpoint=checkpoint, export_dir=export_dir)
    manifest = Manifest.read(path)
    return {"export": str(path), "step": manifest.step, "litert": manifest.litert}


def _format_result(result: Mapping[str, Any]) -> str:
    reason = result["litert"].get("absent_because")
    litert_status = f"no LiteRT model: {reason}" if reason else "a LiteRT model."
    return f"{result['export']} contains a SavedModel and {litert_status}"


COMMAND = Command(
    name="export",
    summary="Export a checkpoint for inference.",
    example="t2r export --model_dir=runs/pose",
    add_flags=_add_flags,
    run=_run_export,
    format_result=_format_result,
)
