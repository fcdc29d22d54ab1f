"""Predictors that run the model's Python code instead of an export."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

from t2r.predictors.abstract_predictor import AbstractPredictor, LoadedModel
from t2r.predictors.file_versions import FileVersions, read_file_versions
from t2r.predictors.installation import require_full_installation

if TYPE_CHECKING:
    from t2r.models import AbstractT2RModel


class CheckpointPredictor(AbstractPredictor):
    """Runs a checkpoint like its export. Unlike an export, it supports a NumpyPreprocessor.

    Args:
        t2r_model: A model with the configuration of the run. The predictor has its own weights and
            statistics, so other predictors and a trainer may share this object.
        checkpoint_dir: A checkpoint, or a run directory for its newest checkpoint.
    """

    def __init__(
        self, t2r_model: "AbstractT2RModel", checkpoint_dir: str | os.PathLike[str]
    ) -> None:
        require_full_installation("CheckpointPredictor")
        super().__init__()
        self._t2r_model = t2r_model
        self._location = Path(checkpoint_dir).expanduser().absolute()
        self._file_versions: FileVersions | None = None
        self._model = cast(LoadedModel, self._load_changed_model())

    def _load_changed_model(self) -> LoadedModel | None:
        from t2r.export.checkpoint_loading import load_checkpoint
        from t2r.models.core import checkpoints

        path = checkpoints.find_checkpoint(self._location).resolve()
        file_versions = read_file_versions(checkpoints.list_checkpoint_files(path))
        if file_versions == self._file_versions:
            return None
        model = load_checkpoint(self._t2r_model, checkpoints.read_checkpoint(path))
        self._file_versions = file_versions
        return model


class LivePredictor(AbstractPredictor):
    """Runs a model that is being trained. Hooks get it from `Run.predictor`."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self._model = model

    def _load_changed_model(self) -> None:
        return None
