"""Flags and value parsers that several commands share."""

import argparse
import csv
import json
from typing import TYPE_CHECKING, Any

from t2r.cli.command import CommandParser

if TYPE_CHECKING:
    from t2r.batch.jobs import Runner
    from t2r.cli.config import Config

_READ_OPTION_NAMES = (
    *("episodes", "exclude_episodes", "eval_episodes", "boundaries"),
    *("topics", "rate", "include_failed", "fill_missing_chunks"),
)


def add_config_flags(parser: CommandParser) -> None:
    """Adds `--gin_configs`, `--gin_bindings` and `--model_dir`."""
    parser.add_flag(
        "gin_configs", "FILES", "Gin files, comma-separated or repeated.", repeated=True
    )
    parser.add_flag(
        "gin_bindings",
        "BINDING",
        "One gin binding, which overrides the files. Repeat the flag for more.",
        repeated=True,
    )
    parser.add_flag("model_dir", "DIR", "The run directory. It also sets the macro %%MODEL_DIR.")


def add_checkpoint_flags(parser: CommandParser) -> None:
    """Adds the config flags and `--checkpoint`."""
    add_config_flags(parser)
    parser.add_flag("checkpoint", "PATH", "Default: the run's newest checkpoint.")


def add_environment_flags(parser: CommandParser) -> None:
    """Adds the flags that create and check a Gymnasium environment."""
    parser.add_required_flag("env", "ID", "A Gymnasium id, such as t2r/Pose-v0.")
    parser.add_flag(
        "env_kwargs",
        "JSON",
        "Keyword arguments of the environment, as a JSON object.",
        _parse_json_object,
        default={},
    )
    parser.add_flag("max_steps", "N", "Truncate episodes at N steps.", int)
    parser.add_boolean_flag(
        "check_seeding",
        "Reject an environment that ignores reset(seed=). On unless --nocheck_seeding is passed.",
        default=True,
    )


def add_episode_flags(parser: CommandParser) -> None:
    """Adds the flags that correspond to the options of `open_episodes`."""
    for name, description in (
        ("episodes", "Read only these episodes: comma-separated numbers, A:B ranges or names."),
        ("exclude_episodes", "Omit these episodes or files."),
        ("eval_episodes", "Make these episodes the validation split."),
    ):
        parser.add_flag(name, "LIST", description, parse_list)
    parser.add_flag(
        "boundaries",
        "RULE",
        "How to divide a table into episodes: file, axis, a length, or KIND:KEY as in id:trial.",
        lambda text: int(text) if text.isdecimal() else text,
    )
    parser.add_flag(
        "topics",
        "KEY=TOPIC",
        "For ROS bags, the topic of each key, comma-separated.",
        _parse_topics,
    )
    parser.add_flag("rate", "HZ", "For ROS bags, the number of steps per second.", float)
    parser.add_boolean_flag("include_failed", "Keep episodes that are marked as failed or invalid.")
    parser.add_boolean_flag(
        "fill_missing_chunks", "Read unwritten Zarr or HDF5 chunks as the fill value."
    )


def get_read_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the flags of `add_episode_flags` that are set."""
    values = {name: getattr(arguments, name) for name in _READ_OPTION_NAMES}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def add_max_records_flag(parser: CommandParser) -> None:
    """Adds `--max_records`."""
    parser.add_flag(
        "max_records",
        "N",
        "Read only about N records or episodes. Default: all.",
        parse_positive_integer,
    )


def add_overwrite_flag(parser: CommandParser) -> None:
    """Adds `--overwrite`."""
    parser.add_boolean_flag("overwrite", "Replace existing output files.")


def add_runner_flag(parser: CommandParser) -> None:
    """Adds `--runner`, which also makes the parser collect unknown flags for Beam."""
    parser.add_flag(
        "runner",
        "NAME",
        "An Apache Beam runner, such as FnApiRunner. Unknown flags are then passed to Beam.",
    )


def load_config(arguments: argparse.Namespace) -> Config:
    """Applies the gin configuration that the flags of `add_config_flags` specify."""
    from t2r.cli.config import Config

    return Config(arguments.gin_configs, arguments.gin_bindings, arguments.model_dir)


def create_runner(arguments: argparse.Namespace) -> Runner:
    """Returns the Beam runner that `--runner` names, or the in-process runner."""
    if arguments.beam_flags:
        from t2r.batch.beam import BeamRunner

        return BeamRunner(arguments.beam_flags)
    from t2r.batch.jobs import run_in_process

    return run_in_process


def parse_list(text: str) -> list[str]:
    """Splits a comma-separated value. An item that contains a comma can be quoted as in CSV."""
    return [item.strip() for item in next(csv.reader([text]))]


def parse_positive_integer(text: str) -> int:
    """Parses an integer of at least 1."""
    return _parse_integer(text, minimum=1)


def parse_seed(text: str) -> int:
    """Parses an integer of at least 0."""
    return _parse_integer(text, minimum=0)


def _parse_integer(text: str, minimum: int) -> int:
    if not text.isdecimal() or int(text) < minimum:
        raise argparse.ArgumentTypeError(f"expected an integer of at least {minimum}, got {text!r}")
    return int(text)


def _parse_topics(text: str) -> dict[str, str]:
    entries = [entry.partition("=") for entry in parse_list(text)]
    if not all(key and topic for key, _, topic in entries):
        raise argparse.ArgumentTypeError(f"expected KEY=TOPIC,KEY=TOPIC,..., got {text!r}")
    return {key.strip(): topic.strip() for key, _, topic in entries}


def _parse_json_object(text: str) -> dict[str, object]:
    try:
        return dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"expected a JSON object: {error}") from error
