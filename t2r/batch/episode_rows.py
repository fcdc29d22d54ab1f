"""Presents each step of an episode dataset as a row, with the windows that the model needs."""

import dataclasses
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any, override

import numpy as np

from t2r.batch.request import RowRequest
from t2r.batch.rows import Chunk, FeatureColumn, PassthroughColumn, Rows
from t2r.episodes import Selection, is_episodic, open_episodes
from t2r.episodes.columns import KeyNames
from t2r.episodes.loading import SegmentLoader
from t2r.episodes.paths import get_relative_name
from t2r.episodes.segments import Segment, SegmentList
from t2r.episodes.windows import StepTable, WindowPlan
from t2r.errors import T2RError
from t2r.io import filesystem
from t2r.modes import SAMPLING_SEED
from t2r.records.writer import SPECS_FILE, read_specs
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct


@dataclasses.dataclass(kw_only=True)
class EpisodeChunk(Chunk):
    """Consecutive steps of the episode `source`. A position is a step index."""

    source: str
    rows: Rows
    position_unit = "step"

    @override
    def decode_rows(self, request: RowRequest) -> Rows:
        return self.rows


def has_episodes(path: str, request: RowRequest) -> bool:
    """Returns whether `path` is an episode dataset, and not records with one example each."""
    if any(spec.is_sequence for spec in request.manifest.features.values()):
        return False
    if filesystem.exists(posixpath.join(path, SPECS_FILE)):
        return any(spec.is_sequence for spec in read_specs(path).values())
    return is_episodic(path)


def read_episode_chunks(
    path: str, request: RowRequest, max_rows: int, read_options: Mapping[str, Any]
) -> Iterator[EpisodeChunk]:
    """Yields all steps of all splits, with the passthrough columns `episode` and `step` first.

    Args:
        path: The dataset.
        request: The features and the passthrough columns.
        max_rows: The maximum number of steps per chunk.
        read_options: The keyword arguments of `open_episodes`.
    """
    reader = open_episodes(path, **read_options)
    specs = {
        f"features/{key}": ExtendedTensorSpec.from_array_spec(spec)
        for key, spec in request.manifest.features.items()
        if key != SAMPLING_SEED and request.columns.get(key) != []
    }
    plan = WindowPlan(TensorSpecStruct(specs))
    loader = _create_loader(Selection(reader), plan, request)
    columns = {
        name: Selection(reader).create_column(key) for name, key in request.passthrough.items()
    }
    for episode in loader.selection.episodes():
        for segment in SegmentList([loader.create_segment(episode)], max_rows):
            steps = list(segment.steps)
            name = get_relative_name(reader.path, episode.location) or posixpath.basename(path)
            passthrough: dict[str, PassthroughColumn] = {
                key: values
                for key, values in (("episode", [name] * len(steps)), ("step", list(steps)))
                if key not in request.manifest.outputs
            }
            for key, column in columns.items():
                values = column.read(episode, steps[0], steps[-1] + 1).tolist()
                passthrough[key] = _decode_text(values) if not column.is_encoded else values
            features = _load_features(loader, segment, request)
            rows = Rows(np.array(steps), features, passthrough, {})
            yield EpisodeChunk(source=episode.location, rows=rows)


def _create_loader(selection: Selection, plan: WindowPlan, request: RowRequest) -> SegmentLoader:
    """Tries the `rename` of each training dataset, and then the specs' own names."""
    explicit_names: dict[str, KeyNames] = {
        request.specs[key].name or key: names for key, names in request.columns.items() if names
    }
    errors = []
    renames: list[dict[str, KeyNames]] = request.manifest.dataset_description.get("renames", [])
    for rename in [*renames, {}]:
        try:
            renamed_selection = dataclasses.replace(selection, rename=rename | explicit_names)
            return SegmentLoader(renamed_selection, plan, "the model")
        except T2RError as error:
            errors.append(error)
    raise errors[0]


def _load_features(
    loader: SegmentLoader, segment: Segment, request: RowRequest
) -> dict[str, FeatureColumn]:
    table = StepTable(loader.plan, [loader.load_segment(segment, decode_images=True)])
    windows = table.gather_windows(np.arange(len(table)))
    features = {path.removeprefix("features/"): values for path, values in windows.items()}
    absent_keys = {
        key
        for key, spec in request.manifest.features.items()
        if spec.is_optional and key not in features
    }
    return {
        key: values
        for key, values in features.items()
        if key in request.specs and not any(key.startswith(f"{name}_") for name in absent_keys)
    }


def _decode_text(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_decode_text, value))
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value
