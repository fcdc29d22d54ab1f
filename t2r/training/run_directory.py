"""Validates and locks a run's directory, and writes the files that describe the run."""

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import filelock
import gin
from absl import logging

from t2r.data import fitting
from t2r.data.statistics_pass import StatisticsByName
from t2r.errors import T2RError, is_user_file, wrap_errors
from t2r.export.exporter import supersede_orphaned_exports
from t2r.io.atomic import write_atomically
from t2r.io.filesystem import PathLike
from t2r.schema.format_version import require_supported_version
from t2r.training.gin_syntax import diff_configs, merge_missing_bindings

OPERATIVE_CONFIG_FILE = "operative_config.gin"
LAUNCH_FILE = "launch.json"
STATISTICS_FILE = "statistics.json"
COMPILATION_CACHE_DIRECTORY = "compilation_cache"
FORMAT_VERSION = 1
_OUTPUT_PATTERNS = (
    *(OPERATIVE_CONFIG_FILE, LAUNCH_FILE, STATISTICS_FILE, "metrics.jsonl", "curves.png"),
    *("replay_priorities.npz", "checkpoints/*", "export/latest/*", "export/best/*"),
)


@dataclasses.dataclass(frozen=True)
class LaunchConfig:
    """The contents of launch.json, from which `t2r eval` and `t2r export` rebuild a run.

    Attributes:
        gin_config: The bindings that the user specified, without defaults.
        working_directory: The base directory of relative paths in the config.
        import_paths: The directories of the user's modules.
        format_version: The version of the file format.
    """

    gin_config: str
    working_directory: str
    import_paths: list[str]
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, model_dir: Path) -> Self:
        """Reads launch.json, or the operative config if the run predates that file.

        Raises:
            T2RError: `model_dir` contains no run, or a newer version of t2r wrote it.
        """
        launch_path, config_path = model_dir / LAUNCH_FILE, model_dir / OPERATIVE_CONFIG_FILE
        if launch_path.exists():
            with wrap_errors(launch_path):
                fields = json.loads(launch_path.read_bytes())
                require_supported_version(launch_path, fields["format_version"], FORMAT_VERSION)
                return cls(**fields)
        if config_path.exists():
            return cls(config_path.read_text(encoding="utf-8-sig"), os.getcwd(), [])
        raise T2RError(f"There is no run in {model_dir}. Check the path, or pass --gin_configs.")


def resolve_model_directory(model_dir: PathLike) -> Path:
    """Expands `~` in `model_dir`, and raises a T2RError if it is a URL."""
    if "://" in os.fspath(model_dir):
        raise T2RError(f"model_dir must be a local or mounted directory, got {model_dir}.")
    return Path(model_dir).expanduser()


@contextlib.contextmanager
def lock_model_directory(model_dir: Path) -> Iterator[None]:
    """Creates `model_dir` and acquires an exclusive file lock, which process exit also releases.

    Raises:
        T2RError: Another trainer holds the lock.
    """
    model_dir.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(model_dir / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise T2RError(f"Another trainer is writing to {model_dir}.") from None
    with lock:
        yield


def require_no_unrelated_files(model_dir: Path, statistics_file: PathLike | None) -> None:
    """Raises if a new run would overwrite a file that no run wrote, except `statistics_file`."""
    config_path = model_dir / OPERATIVE_CONFIG_FILE
    if config_path.is_file() and b"train_eval_model" in config_path.read_bytes():
        return
    allowed_path = Path(statistics_file).expanduser().resolve() if statistics_file else None
    for pattern in _OUTPUT_PATTERNS:
        for path in model_dir.glob(pattern):
            if path.resolve() != allowed_path:
                raise T2RError(
                    f"{model_dir} is not a t2r run directory, and training would overwrite "
                    f"{path}. Choose another model_dir."
                )


def write_run_files(
    model_dir: Path, step: int, last_step: int, statistics: StatisticsByName
) -> None:
    """Writes the config and the statistics, and renames the exports of steps after `step`."""
    if step < last_step:  # A finished run keeps the config that trained it.
        _write_config_files(model_dir, is_resuming=step > 0)
    supersede_orphaned_exports(model_dir, step)
    if statistics:
        write_atomically(model_dir / STATISTICS_FILE, fitting.serialize_statistics(statistics))


def _write_config_files(model_dir: Path, is_resuming: bool) -> None:
    """Writes the operative config and launch.json, and logs the changes to the config."""
    path = model_dir / OPERATIVE_CONFIG_FILE
    user_config = gin.config_str()
    # gin omits the bindings of functions, such as hooks, that have not been called yet.
    config = merge_missing_bindings(gin.operative_config_str(), user_config)
    if is_resuming and path.exists() and (changes := diff_configs(path.read_text(), config)):
        logging.warning("\n  ".join(["The config has changed since the last start:", *changes]))
    write_atomically(path, config)
    directories = dict.fromkeys(os.path.abspath(entry) + os.sep for entry in sys.path)
    launch = LaunchConfig(user_config, os.getcwd(), list(filter(is_user_file, directories)))
    write_atomically(model_dir / LAUNCH_FILE, json.dumps(dataclasses.asdict(launch), indent=1))
