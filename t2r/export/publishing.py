"""Adds and removes export directories atomically, so that a predictor never sees a partial one."""

import shutil
import uuid
from pathlib import Path

from absl import logging

from t2r.io.atomic import commit_path, create_temporary_path
from t2r.schema.manifest import list_exports


def publish_directory(temporary_directory: Path, export_directory: Path) -> None:
    """Renames a complete export to `export_directory`, and supersedes any export at that path."""
    # A copy of the writer's template has the permissions of a private temporary directory.
    temporary_directory.chmod(export_directory.parent.stat().st_mode)
    if export_directory.exists():
        _supersede_export(export_directory)
    commit_path(temporary_directory, export_directory)


def copy_export(source_directory: Path, export_directory: Path) -> None:
    """Publishes a copy of an export at `export_directory`."""
    temporary_directory = Path(create_temporary_path(export_directory))
    shutil.copytree(source_directory, temporary_directory)
    publish_directory(temporary_directory, export_directory)


def remove_old_exports(parent_directory: Path, keep_count: int) -> None:
    """Deletes all but the `keep_count` exports with the highest steps."""
    for export_directory in list_exports(parent_directory)[:-keep_count]:
        shutil.rmtree(export_directory.rename(create_temporary_path(export_directory)))


def supersede_later_exports(parent_directory: Path, step: int) -> None:
    """Supersedes the exports of steps after `step`, which predictors would otherwise prefer."""
    for export_directory in list_exports(parent_directory):
        if int(export_directory.name) > step:
            _supersede_export(export_directory)


def _supersede_export(directory: Path) -> None:
    """Renames an export so that predictors ignore it. It may be the only copy of a model."""
    name = f"superseded-{directory.name}-{uuid.uuid4().hex[:8]}"
    directory.rename(directory.with_name(name))
    logging.info(f"{directory} does not match the run's checkpoints, and was renamed to {name}.")
