"""Parses the info.json of a LeRobot dataset."""

import json
import math
from collections.abc import Mapping
from typing import Any

from t2r.episodes.limits import MAX_KEYS, validate_count
from t2r.episodes.paths import reject_lfs_pointer
from t2r.episodes.reader import Dimensions
from t2r.errors import T2RError, wrap_errors
from t2r.io import filesystem

INFO_FILE = "meta/info.json"
V1_INFO_FILE = "meta_data/info.json"
_VERSIONS = ("v2.0", "v2.1", "v3.0")

type Feature = Mapping[str, Any]


def read_metadata_file(path: str) -> bytes:
    """Returns the content of a JSON or JSON Lines file, unless it is a Git LFS pointer."""
    reject_lfs_pointer(path)
    return filesystem.read_bytes(path)


def read_info(directory: str) -> dict[str, Any]:
    """Returns the content of info.json.

    Raises:
        T2RError: The file is invalid, or the version or the storage format is not supported.
    """
    is_v1 = not filesystem.is_file(f"{directory}/{INFO_FILE}")
    path = f"{directory}/{V1_INFO_FILE if is_v1 else INFO_FILE}"
    with wrap_errors(path):
        info = json.loads(read_metadata_file(path))
        version = info.get("codebase_version", "v1") if is_v1 else info["codebase_version"]
        if is_v1 or version not in _VERSIONS:
            message = f"{directory} is LeRobot {version}, but t2r reads {', '.join(_VERSIONS)}."
            if is_v1 or str(version).startswith("v1"):
                message += (
                    " Convert it with `python -m lerobot.datasets.v2.convert_dataset_v1_to_v2`, "
                    "which lerobot 0.3.3 includes."
                )
            raise T2RError(message)
        if (storage_format := info.get("storage_format") or "lerobot") != "lerobot":
            raise ValueError(f"storage_format is '{storage_format}', but t2r reads Parquet and MP4")
        validate_count(len(info["features"]), MAX_KEYS, "keys")
    return info


def get_frame_rate(info: Mapping[str, Any]) -> float | None:
    """Returns `fps`, or None if it is not a positive number."""
    fps = info.get("fps")
    return float(fps) if isinstance(fps, int | float) and 0 < fps < math.inf else None


def get_media_settings(feature: Feature) -> dict[str, Any]:
    """Returns the settings of a camera from either of their locations, without 'video.'."""
    settings = (feature.get("video_info") or {}) | (feature.get("info") or {})
    return {
        name.removeprefix("video."): value for name, value in settings.items() if value is not None
    }


def get_dimensions(feature: Feature) -> Dimensions | None:
    """Returns the element names of a vector feature, or None if `names` has no such list.

    For an image or a matrix, `names` labels the axes, and some vectors have a single label.
    """
    names = _flatten_names(feature.get("names"))
    return Dimensions(names) if names and feature.get("shape") == [len(names)] else None


def _flatten_names(names: object) -> tuple[str, ...]:
    """Accepts a list, nested lists, `{"motors": [...]}` and `{name: index}`."""
    if isinstance(names, dict):
        has_indices = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if has_indices else list(names.values())
    if isinstance(names, list):
        return tuple(name for item in names for name in _flatten_names(item))
    return (names,) if isinstance(names, str) else ()
