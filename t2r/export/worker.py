"""Runs verification and LiteRT conversion in a child process.

The child cannot import the user's code, which shows that the export is self-contained. It also
isolates training from the converter's CPU time, log output and crashes.
"""

import dataclasses
import threading

from t2r.errors import wrap_errors
from t2r.export.litert_conversion import LiteRTSource, add_litert_model
from t2r.export.saved_model_writer import PendingExport
from t2r.export.verification import verify_saved_model
from t2r.processes import WorkerCrashError, WorkerProcess
from t2r.schema.manifest import Manifest


class ExportWorker:
    """A thread-safe handle of the child process, which is reused since startup takes seconds."""

    def __init__(self) -> None:
        self._process: WorkerProcess | None = None
        self._lock = threading.RLock()

    def start_process(self) -> WorkerProcess:
        """Returns the child process, and starts it without blocking if it is not running."""
        with self._lock:
            if self._process is None or not self._process.is_running():
                self._process = WorkerProcess(preload_module=__name__, isolated=True)
            return self._process

    def complete_export(self, export: PendingExport) -> None:
        """Verifies `export`, and adds its LiteRT model. After a crash, it retries without LiteRT.

        Raises:
            T2RError: The SavedModel does not load or match its reference, or the retry crashed.
        """
        with self._lock:
            try:
                self.start_process().call(_complete_export, export)
            except WorkerCrashError:
                source = LiteRTSource(skip_reason="LiteRT or its converter crashed.")
                export = dataclasses.replace(export, litert_source=source)
                self.start_process().call(_complete_export, export)


def _complete_export(export: PendingExport) -> None:
    """Runs in the child process."""
    directory = export.directory
    manifest = Manifest.read(directory)
    with wrap_errors("The exported SavedModel"):
        verify_saved_model(directory, manifest, export.reference)
    add_litert_model(directory, manifest, export.litert_source, export.reference).write(directory)


EXPORT_WORKER = ExportWorker()
