"""Loads the config for the commands that operate on a trained run."""

import argparse
import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from t2r.cli.config import Config
from t2r.errors import T2RError
from t2r.models.core.checkpoints import find_checkpoint
from t2r.training.run_directory import LaunchConfig


@contextlib.contextmanager
def load_run_config(arguments: argparse.Namespace, checkpoint: str | None) -> Iterator[Config]:
    """Yields the config of `--gin_configs` or, without that flag, the run's stored config.

    A stored config's paths are relative to the run's working directory. The block therefore runs in
    that directory, unless a binding contains a string, which may be a relative path too. The caller
    must make its other paths absolute beforehand.

    Args:
        arguments: The values of the config flags.
        checkpoint: Identifies the run if `--model_dir` is not set.
    """
    bindings = arguments.gin_bindings
    model_dir = arguments.model_dir
    if checkpoint and not model_dir:
        model_dir = str(find_checkpoint(checkpoint).parent.parent)
    if arguments.gin_configs or not model_dir:
        yield Config(arguments.gin_configs, bindings, model_dir)
        return
    launch = LaunchConfig.read(Path(model_dir).expanduser())
    if "train_eval_model.t2r_model" not in launch.gin_config and not bindings:
        raise T2RError(
            f"The run in {model_dir} was launched from Python, so it has no gin config of its "
            "model. Pass --gin_configs, or call eval_model or export_model."
        )
    has_string_binding = any(quote in binding for binding in bindings for quote in "'\"")
    changes_directory = not has_string_binding and os.path.isdir(launch.working_directory)
    model_dir = get_absolute_path(model_dir)
    with contextlib.chdir(launch.working_directory if changes_directory else "."):
        yield Config((), bindings, model_dir, launch)


def get_absolute_path(path: str | None) -> str | None:
    """Expands `~` and makes `path` absolute. An unset flag value is returned unchanged."""
    return path and os.path.abspath(os.path.expanduser(path))
