"""Predictors that run an export without the model's code."""

import abc
import contextlib
import importlib.util
import logging
import os
from pathlib import Path

import numpy as np

from t2r.errors import T2RError, wrap_errors
from t2r.predictors.abstract_predictor import AbstractPredictor, LoadedModel, Outputs
from t2r.predictors.file_versions import FileVersions, read_file_versions
from t2r.predictors.installation import has_full_installation, require_full_installation
from t2r.predictors.litert import NoLiteRTModelError, load_litert
from t2r.schema.manifest import LITERT_MODEL, MANIFEST, Manifest, find_exports


class _ExportPredictor(AbstractPredictor):
    """Serves the newest export that can be loaded.

    Attributes:
        path: The export that is being served.
    """

    def __init__(self, export_dir: str | os.PathLike[str]) -> None:
        super().__init__()
        self._location = Path(export_dir).expanduser().absolute()
        for export in reversed(find_exports(self._location)):
            try:
                self._model = self._open_export(export)
                break
            except NoLiteRTModelError:
                raise  # Only a corrupt export justifies serving older weights.
            except (T2RError, OSError) as error:
                self.last_error = self.last_error or error
        else:
            raise T2RError(str(self.last_error)) from self.last_error
        if self.last_error:
            logging.getLogger("t2r").error(f"Using the older {self.path}. {self.last_error}")

    @abc.abstractmethod
    def _load_model(self, export: Path) -> LoadedModel:
        """Loads the model of one export."""

    def _open_export(self, export: Path) -> LoadedModel:
        """Loads a consistent version of `export`, and records its path and file versions."""
        resolved_path = export.resolve()  # A symlink may change between the reads of two files.
        file_versions = _read_export_versions(resolved_path)
        with wrap_errors(export):
            model = self._load_model(resolved_path)
        if _read_export_versions(resolved_path) != file_versions:
            raise T2RError(f"{export} was modified while it was being loaded.")
        self.path = export
        self._file_versions = file_versions
        run_model = model.run

        def run_with_error_context(arrays: list[np.ndarray]) -> Outputs:
            try:
                return run_model(arrays)
            except Exception as error:
                reason = getattr(error, "message", None) or str(error)
                raise T2RError(f"{export} cannot run on these features: {reason}") from error

        model.run = run_with_error_context
        return model

    def _load_changed_model(self) -> LoadedModel | None:
        newest_export = find_exports(self._location)[-1]
        if _read_export_versions(newest_export.resolve()) == self._file_versions:
            return None
        return self._open_export(newest_export)


class ExportedSavedModelPredictor(_ExportPredictor):
    """Runs an export's SavedModel in TensorFlow. It also loads Tensor2Robot's exports.

    Args:
        export_dir: An export, a directory of exports, or a run directory for its `export/latest`.
            The newest export that can be loaded is served.
    """

    def _load_model(self, export: Path) -> LoadedModel:
        require_full_installation(f"Running the SavedModel in {export}")
        from t2r.predictors.saved_model import load_saved_model

        return load_saved_model(export)


class LiteRTPredictor(_ExportPredictor):
    """Runs an export's LiteRT model without importing TensorFlow.

    Args:
        export_dir: An export, a directory of exports, or a run directory for its `export/latest`.
            The newest export that can be loaded is served.
    """

    def _load_model(self, export: Path) -> LoadedModel:
        return load_litert(export, Manifest.read(export))


def load(path: str | os.PathLike[str]) -> AbstractPredictor:
    """Returns the fastest available predictor: LiteRT if possible, or else the SavedModel.

    Args:
        path: An export, a directory of exports, or a run directory for its `export/latest`.

    Raises:
        T2RError: No export can be loaded, or neither LiteRT nor TensorFlow is installed.
    """
    has_litert = importlib.util.find_spec("ai_edge_litert") is not None
    has_tensorflow = has_full_installation()
    if not has_litert and not has_tensorflow:
        raise T2RError("Running an export requires LiteRT: pip install ai-edge-litert")
    if has_litert and (not has_tensorflow or _has_litert_model(find_exports(path))):
        return LiteRTPredictor(path)
    return ExportedSavedModelPredictor(path)


def resolve_predictor(predictor: AbstractPredictor | str | os.PathLike[str]) -> AbstractPredictor:
    """Returns `predictor` itself, or the result of `load` if it is a path."""
    return predictor if isinstance(predictor, AbstractPredictor) else load(predictor)


def _read_export_versions(export: Path) -> FileVersions:
    paths = [export / name for name in (MANIFEST, LITERT_MODEL, "saved_model.pb")]
    return read_file_versions([*paths, *export.glob("variables/*")])


def _has_litert_model(exports: list[Path]) -> bool:
    """Inspects the newest export whose manifest can be read."""
    for export in reversed(exports):
        with contextlib.suppress(T2RError):
            return "crc32" in Manifest.read(export).litert
    return False
