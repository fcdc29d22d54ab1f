"""`t2r train`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command


def _run_training(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.training import train_eval_model

    config = flags.load_config(arguments)
    model_dir = config.get_trainer_argument("model_dir")
    with config.prepare_process():
        result = train_eval_model(on_ready=config.reject_unused_bindings)
    has_failed_export = "export" in result and result["export"] is None
    return {**result, "model_dir": str(model_dir), **({"ok": False} if has_failed_export else {})}


def _format_result(result: Mapping[str, Any]) -> str:
    from t2r.training.metrics_log import describe_row

    rows = [row for row in (result["train"], *result["eval"].values()) if row]
    summary = f"The run is in {result['model_dir']}"
    if result.get("export"):
        summary += f", and its latest export in {result['export']}"
    if not result.get("ok", True):
        summary += ", but its last step was not exported"
    return "\n".join([*map(describe_row, rows), f"{summary}."])


COMMAND = Command(
    name="train",
    summary="Train a model, or resume its run.",
    example="t2r train --gin_configs=configs/pose_regression.gin --model_dir=runs/pose",
    add_flags=flags.add_config_flags,
    run=_run_training,
    format_result=_format_result,
)
