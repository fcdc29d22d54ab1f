"""`t2r collect`."""

import argparse
from collections.abc import Mapping
from typing import Any

from t2r.cli import flags
from t2r.cli.command import Command, CommandParser


def _add_flags(parser: CommandParser) -> None:
    flags.add_environment_flags(parser)
    parser.add_required_flag("output", "DIR", "The replay directory to add episodes to.")
    parser.add_flag(
        "export_dir",
        "DIR",
        "An export, a directory of exports, or a run. Default: take random actions.",
    )
    parser.add_flag("episodes", "N", "Stop after N episodes. Default: never stop.", int)
    parser.add_flag("episodes_per_export", "N", "Wait for a newer export after N episodes.", int)
    parser.add_flag(
        "noise",
        "FRACTION",
        "The standard deviation of action noise, relative to half the range.",
        float,
        default=0.1,
    )
    parser.add_flag(
        "random_share",
        "FRACTION",
        "The fraction of episodes with random actions.",
        float,
        default=0.05,
    )
    parser.add_flag(
        "num_envs", "N", "The number of environments that step together.", int, default=1
    )
    parser.add_flag(
        "seed", "SEED", "Default: a different seed for each collector.", flags.parse_seed
    )


def _run_collection(arguments: argparse.Namespace) -> Mapping[str, object]:
    from t2r.envs import collect_episodes

    return collect_episodes(
        arguments.env,
        arguments.output,
        export_dir=arguments.export_dir,
        episodes=arguments.episodes,
        episodes_per_export=arguments.episodes_per_export,
        noise=arguments.noise,
        random_share=arguments.random_share,
        num_envs=arguments.num_envs,
        max_steps=arguments.max_steps,
        env_kwargs=arguments.env_kwargs,
        seed=arguments.seed,
        check_seeding=arguments.check_seeding,
    )


def _format_result(result: Mapping[str, Any]) -> str:
    return (
        f"Wrote {result['episodes']:,} episodes with {result['steps']:,} steps in total. "
        f"Their mean return is {result['return']:.4g}."
    )


COMMAND = Command(
    name="collect",
    summary="Collect episodes for training with the newest export.",
    example="t2r collect --env=t2r/Reach-v0 --output=replay --export_dir=runs/qtopt",
    add_flags=_add_flags,
    run=_run_collection,
    format_result=_format_result,
    hides_native_output=True,
)
