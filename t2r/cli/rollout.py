"""`t2r rollout`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    parser.add_required_flag("export_dir", "DIR", "An export, a directory of exports, or a run.")
    flags.add_environment_flags(parser)
    parser.add_flag("episodes", "N", "The number of episodes.", int, default=50)
    parser.add_flag(
        "first_seed",
        "SEED",
        "The seed of the first episode. The default avoids the seeds used in training.",
        flags.parse_seed,
    )
    parser.add_flag("action_key", "KEY", "The output that is the action, if there are several.")
    parser.add_flag("execute_steps", "N", "Execute N actions of each predicted chunk.", int)
    parser.add_flag(
        "action_margin",
        "FRACTION",
        "Widen the action bounds by this fraction of their width.",
        float,
    )
    parser.add_flag(
        "max_action_change",
        "DELTA",
        "The maximum change of an action between consecutive steps.",
        float,
    )
    parser.add_flag("video", "FILE", "A .gif or .mp4 of the first episodes.")
    flags.add_overwrite_flag(parser)


def _run_rollouts(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.envs import run_rollouts
    from t2r.envs.seeding import FIRST_ROLLOUT_SEED
    from t2r.io.outputs import reject_existing_output
    from t2r.policies import RegressionPolicy
    from t2r.policies.action_limits import DEFAULT_ACTION_MARGIN

    if arguments.video:
        reject_existing_output(arguments.video, arguments.overwrite)
    first_seed = FIRST_ROLLOUT_SEED if arguments.first_seed is None else arguments.first_seed
    margin = DEFAULT_ACTION_MARGIN if arguments.action_margin is None else arguments.action_margin
    policy = RegressionPolicy(
        arguments.export_dir,
        action_key=arguments.action_key,
        execute_steps=arguments.execute_steps,
        seed=first_seed,
        action_margin=margin,
        max_action_change=arguments.max_action_change,
    )
    summary = run_rollouts(
        policy,
        arguments.env,
        episodes=arguments.episodes,
        first_seed=first_seed,
        max_steps=arguments.max_steps,
        video=arguments.video,
        env_kwargs=arguments.env_kwargs,
        check_seeding=arguments.check_seeding,
    )
    return {"step": policy.predictor.global_step, **summary}


def _format_result(result: Mapping[str, Any]) -> str:
    lines = [f"Step {result['step']}, {result['episodes']} episodes, with 95% intervals:"]
    for name in ("return", "mean_max_reward", "success"):
        if result[name] is not None:
            low, high = result[f"{name}_interval"]
            lines.append(f"  {name:17}{result[name]:.4g} ({low:.4g} to {high:.4g})")
    return "\n".join(lines)


COMMAND = Command(
    name="rollout",
    summary="Run an export as a policy in a Gymnasium environment.",
    example="t2r rollout --export_dir=runs/pose --env=t2r/Pose-v0 --episodes=100 --video=pose.gif",
    add_flags=_add_flags,
    run=_run_rollouts,
    format_result=_format_result,
    hides_native_output=True,
)
