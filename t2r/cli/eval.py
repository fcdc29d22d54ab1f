"""`t2r eval`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    flags.add_checkpoint_flags(parser)
    parser.add_boolean_flag("follow", "Evaluate each new checkpoint of a run that is training.")
    parser.add_flag(
        "timeout",
        "SECONDS",
        "With --follow, how long to wait for the next checkpoint.",
        float,
        default=3600,
    )


def _run_evaluation(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.cli.stored_run import get_absolute_path, load_run_config
    from t2r.training import eval_model

    checkpoint = get_absolute_path(arguments.checkpoint)
    with load_run_config(arguments, checkpoint) as config, config.prepare_process():
        trainer_arguments = config.get_trainer_arguments(eval_model)

        def reject_unused_bindings() -> None:
            # Creating the optimizer marks its bindings as used, as they are in training.
            trainer_arguments["t2r_model"].create_optimizer_fn()
            config.reject_unused_bindings()

        return eval_model(
            **trainer_arguments,
            checkpoint=checkpoint,
            follow=arguments.follow,
            timeout=arguments.timeout,
            on_ready=reject_unused_bindings,
        )


def _format_result(result: Mapping[str, Any]) -> str:
    from t2r.training.metrics_log import describe_row

    return "\n".join(map(describe_row, result["eval"].values()))


COMMAND = Command(
    name="eval",
    summary="Evaluate a checkpoint, or each new checkpoint of a run.",
    example="t2r eval --model_dir=runs/pose",
    add_flags=_add_flags,
    run=_run_evaluation,
    format_result=_format_result,
)
