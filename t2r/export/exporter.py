"""Runs the export stages: in the background during training, or on demand for one checkpoint."""

import concurrent.futures
import dataclasses
import os
import shutil
from pathlib import Path

from absl import logging

from t2r.data import AbstractInputGenerator
from t2r.errors import T2RError
from t2r.export import publishing
from t2r.export.provenance import compute_source_digest, is_export_current, write_provenance
from t2r.export.saved_model_writer import PendingExport, SavedModelWriter
from t2r.export.worker import EXPORT_WORKER
from t2r.io.atomic import create_temporary_path, remove_temporary_paths
from t2r.models import AbstractT2RModel, BuiltModel
from t2r.models.core import checkpoints
from t2r.schema.manifest import Manifest

_LATEST_DIRECTORY = "export/latest"
_BEST_DIRECTORY = "export/best"


class Exporter:
    """Maintains `export/latest` and `export/best` of a run, in a background thread.

    Args:
        built_model: The model that is being trained.
        writer: The SavedModel writer for `built_model`.
        model_dir: The run directory.
        keep_count: The number of exports to keep in each of the two directories.
    """

    def __init__(
        self, built_model: BuiltModel, writer: SavedModelWriter, model_dir: Path, keep_count: int
    ) -> None:
        self._built_model = built_model
        self._writer = writer
        self._keep_count = keep_count
        self._latest_directory = model_dir.absolute() / _LATEST_DIRECTORY
        self._best_directory = model_dir.absolute() / _BEST_DIRECTORY
        self._thread_pool = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._digests: dict[int, str] = {}
        self._newest_step = self._best_step = -1
        self._has_published = False
        for directory in (self._latest_directory, self._best_directory):
            remove_temporary_paths(directory)

    def submit_export(
        self, step: int, is_best: bool = False, newest_step: int | None = None
    ) -> None:
        """Writes the current weights, and schedules their verification and publication.

        A failure is logged and not raised, so that training continues.

        Args:
            step: The training step of the weights.
            is_best: Whether to also publish them in `export/best`.
            newest_step: The run's current step, if the weights are from an earlier checkpoint.
        """
        digest = compute_source_digest(self._built_model)
        is_submitted = self._digests.get(step) == digest
        self._digests[step] = digest
        self._newest_step = newest_step or step
        if is_best:
            self._best_step = step
        latest_export = self._latest_directory / str(step)
        is_published = is_export_current(latest_export, digest)
        if step < self._newest_step:  # An older export may remain only in `export/best`.
            is_published |= is_export_current(self._best_directory / str(step), digest)
        export = None
        if not is_submitted and not is_published:
            try:
                export = _write_pending_export(self._writer, latest_export, step)
            except Exception as error:
                logging.warning(f"Step {step} was not exported. {str(error).splitlines()[0]}")
                return
        self._thread_pool.submit(self._update_directories, export, step, digest)

    def wait_for_export(self) -> Path | None:
        """Waits for all submitted exports, and returns the newest step's, or None if it failed."""
        self._thread_pool.submit(lambda: None).result()
        directory = self._latest_directory / str(self._newest_step)
        digest = self._digests.get(self._newest_step)
        return directory if digest and is_export_current(directory, digest) else None

    def _update_directories(self, export: PendingExport | None, step: int, digest: str) -> None:
        latest_export = self._latest_directory / str(step)
        best_export = self._best_directory / str(step)
        try:
            if export and step not in (self._newest_step, self._best_step):
                shutil.rmtree(export.directory)  # A later step has been submitted since.
            elif export:
                _publish_export(export, latest_export, digest, log_litert=not self._has_published)
                self._has_published = True
            if step == self._best_step:
                is_copied = is_export_current(best_export, digest)
                if not is_copied and is_export_current(latest_export, digest):
                    publishing.copy_export(latest_export, best_export)
                publishing.supersede_later_exports(self._best_directory, step)
            for directory in (self._latest_directory, self._best_directory):
                publishing.remove_old_exports(directory, self._keep_count)
        except (T2RError, OSError) as error:
            logging.warning(f"Step {step} was not exported. {error}")


def supersede_orphaned_exports(model_dir: Path, step: int) -> None:
    """Renames the exports of steps after `step`, from which this run does not continue."""
    for name in (_LATEST_DIRECTORY, _BEST_DIRECTORY):
        publishing.supersede_later_exports(model_dir / name, step)


def export_model(
    t2r_model: AbstractT2RModel,
    input_generator_train: AbstractInputGenerator,
    model_dir: str | os.PathLike[str],
    checkpoint: str | os.PathLike[str] | None = None,
    export_dir: str | os.PathLike[str] | None = None,
) -> Path:
    """Exports one checkpoint.

    An existing export of the same step is reused if it is intact and has the same weights and
    settings. Otherwise it is renamed to `superseded-*`.

    Args:
        t2r_model: A model with the same settings as the trained model.
        input_generator_train: Provides the examples on which the export is verified.
        model_dir: The run directory.
        checkpoint: The checkpoint to export. The default is the run's latest checkpoint.
        export_dir: The parent directory of the export. The default is `<model_dir>/export/latest`.

    Returns:
        The directory of the export, `<export_dir>/<step>`.

    Raises:
        T2RError: The checkpoint does not match the model, the model cannot be exported, or the
            outputs of the SavedModel differ from the model's.
    """
    source = checkpoints.read_checkpoint(checkpoints.find_checkpoint(checkpoint or model_dir))
    parent_directory = Path(export_dir or Path(model_dir) / _LATEST_DIRECTORY)
    directory = parent_directory.expanduser().absolute() / str(source.step)
    built_model = BuiltModel(t2r_model, source.metadata["precision"])
    # A checkpoint of version 0.1.0 has no description. `restore` prefers the stored entries.
    built_model.dataset_description = input_generator_train.source_generator.describe_dataset()
    built_model.restore(source)
    digest = compute_source_digest(built_model)
    if is_export_current(directory, digest):
        logging.info(f"{directory} is already an export of this checkpoint.")
        return directory
    writer = SavedModelWriter(built_model, input_generator_train)
    export = _write_pending_export(writer, directory, source.step)
    if (config_path := source.path.parent.parent / "operative_config.gin").exists():
        manifest = Manifest.read(export.directory)
        dataclasses.replace(manifest, gin_config=config_path.read_text()).write(export.directory)
    _publish_export(export, directory, digest, log_litert=True)
    return directory


def _write_pending_export(writer: SavedModelWriter, directory: Path, step: int) -> PendingExport:
    EXPORT_WORKER.start_process()  # Its startup overlaps with writing.
    temporary_directory = Path(create_temporary_path(directory))
    try:
        return writer.write_export(temporary_directory, step)
    except BaseException:
        shutil.rmtree(temporary_directory, ignore_errors=True)
        raise


def _publish_export(export: PendingExport, directory: Path, digest: str, log_litert: bool) -> None:
    """Verifies `export` and moves it to `directory`. Optionally logs why LiteRT is missing."""
    try:
        EXPORT_WORKER.complete_export(export)
        write_provenance(export.directory, digest)
        publishing.publish_directory(export.directory, directory)
    finally:
        shutil.rmtree(export.directory, ignore_errors=True)
    if log_litert and (reason := Manifest.read(directory).litert.get("absent_because")):
        logging.info(f"The export has no LiteRT model, so it requires TensorFlow: {reason}")
