"""Picklable factories for the models and preprocessors that row jobs run."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from t2r.batch.per_process import PerProcess
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.io.filesystem import PathLike
from t2r.predictors.abstract_predictor import LoadedModel
from t2r.predictors.litert import load_litert
from t2r.schema.manifest import MANIFEST, Manifest, find_exports

if TYPE_CHECKING:
    from t2r.preprocessors import AbstractPreprocessor

ModelFactory = PerProcess[LoadedModel]
type PreprocessorSource = PathLike | Callable[[], AbstractPreprocessor]


def create_export_factory(export_dir: PathLike) -> ModelFactory:
    """Returns a factory for the model of an export, a directory of exports, or a run.

    All workers load the export that is the newest at the time of this call.
    """
    return PerProcess(functools.partial(_load_export, _load_model, _pin_export(export_dir)))


def create_preprocessor_factory(
    source: PreprocessorSource, with_labels: bool = False
) -> ModelFactory:
    """Returns a factory for a model that runs only a preprocessor.

    Args:
        source: An export, or a function that returns a preprocessor with its statistics.
        with_labels: Whether to preprocess the labels too. An export does not support it.
    """
    if callable(source):
        return PerProcess(functools.partial(_trace_preprocessor, source, with_labels))
    if with_labels:
        raise T2RError(
            "An export preprocesses no labels. For with_labels, use the run's config instead."
        )
    return PerProcess(functools.partial(_load_export, _load_preprocessor, _pin_export(source)))


def _pin_export(export_dir: PathLike) -> str:
    if filesystem.get_scheme(export_dir):
        return str(export_dir)
    return str(find_exports(export_dir)[-1].resolve())


def _load_export(load_model: Callable[[Path], LoadedModel], export_path: str) -> LoadedModel:
    """Calls `load_model` on a local export, or on a temporary download of the export at a URL."""
    if not filesystem.get_scheme(export_path):
        return load_model(Path(export_path))
    with tempfile.TemporaryDirectory() as directory:
        remote_filesystem, inner_path = filesystem.resolve_filesystem(export_path)
        remote_filesystem.get(f"{inner_path.rstrip('/')}/", directory, recursive=True)
        if find_exports(directory) != [Path(directory)]:
            raise T2RError(
                f"The URL {export_path} must name one export, not a directory of exports."
            )
        return load_model(Path(directory))


def _load_model(export_path: Path) -> LoadedModel:
    if (export_path / MANIFEST).exists():
        manifest = Manifest.read(export_path)
        if "crc32" in manifest.litert:
            return load_litert(export_path, manifest, is_parallel=True)
    from t2r.predictors.saved_model import load_saved_model

    return load_saved_model(export_path)


def _load_preprocessor(export_path: Path) -> LoadedModel:
    from t2r.export.preprocessing_graph import load_preprocessing

    return load_preprocessing(export_path)


def _trace_preprocessor(
    create_preprocessor: Callable[[], AbstractPreprocessor], with_labels: bool
) -> LoadedModel:
    from t2r.export.preprocessing_graph import trace_preprocessing

    return trace_preprocessing(create_preprocessor(), with_labels)
