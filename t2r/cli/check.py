"""`t2r check`."""

import argparse
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    flags.add_config_flags(parser)
    flags.add_max_records_flag(parser)


def _run_check(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.checking import check_config

    os.environ.setdefault("JAX_PLATFORMS", "cpu")  # A training run may be using the accelerator.
    config = flags.load_config(arguments)
    trainer_arguments = config.get_trainer_arguments(check_config)
    report = check_config(**trainer_arguments, max_records=arguments.max_records)
    config.get_trainer_argument("hooks")  # Creating the hooks marks their bindings as used.
    with report.collect_problems():
        config.reject_unused_bindings()
    device_type = trainer_arguments["device_type"] or "cpu"
    return {"ok": not report.problems, "device_type": device_type, **dataclasses.asdict(report)}


def _format_result(result: Mapping[str, Any]) -> str:
    lines = _format_specs(result["specs"])
    lines.append(f"Parameters: {result['parameters']:,}")
    if result["bytes_per_step"] is not None:
        lines.append(f"Bytes fed per step: {result['bytes_per_step']:,}")
    for name, counts in result["data"].items():
        lines.append(f"Records in '{name}': {counts['records']:,} examined, {counts['bad']:,} bad")
    for mode, step in result["steps"].items():
        lines += _format_lowered_step(mode, step)
    if result["ok"]:
        return "\n".join([*lines, f"No problems found for device_type '{result['device_type']}'."])
    return "\n".join([*lines, "", *(f"Problem: {problem}" for problem in result["problems"])])


def _format_specs(specs_by_stage: dict[str, dict[str, str]]) -> list[str]:
    lines = []
    previous_specs = None
    for stage, specs in specs_by_stage.items():
        if specs == previous_specs:
            lines.append(f"Specs {stage}: unchanged")
            continue
        lines.append(f"Specs {stage}:")
        for key, spec in specs.items():
            lines.append(f"  {key:30} {spec.removeprefix('ExtendedTensorSpec(')[:-1]}")
        previous_specs = specs
    return lines


def _format_lowered_step(mode: str, step: dict[str, Any]) -> list[str]:
    sizes = ", ".join(f"{name} {size:,}" for name, size in step["bytes_per_device"].items())
    collectives = [
        f"{totals['count']} {kind} ({totals['bytes']:,} bytes)"
        for kind, totals in step["collectives"].items()
    ]
    return [
        f"The {mode} step, lowered to StableHLO:",
        f"  Estimated bytes per device: {sizes}",
        f"  Collectives: {', '.join(collectives) or 'none'}",
        f"  Custom calls: {', '.join(step['custom_calls']) or 'none'}",
        *(f"  float64, which a TPU emulates slowly: {op}" for op in step["float64_ops"]),
    ]


COMMAND = Command(
    name="check",
    summary="Validate a config's data, model and device, without training.",
    example="t2r check --gin_configs=configs/pose_regression_tpu.gin",
    add_flags=_add_flags,
    run=_run_check,
    format_result=_format_result,
)
