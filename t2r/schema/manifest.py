"""The manifest of an export, and the directory layout of exports."""

import dataclasses
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, get_origin

from t2r.errors import T2RError
from t2r.schema.format_version import require_supported_version
from t2r.schema.spec import ArraySpec

FORMAT_VERSION = 1
MANIFEST = "assets.extra/t2r_manifest.json"
TF1_ASSETS = "assets.extra/t2r_assets.pbtxt"
LITERT_MODEL = "model.tflite"
ACTION_RANGE = "action_range"
# It is an entry of `policy`, because predictors of version 0.1.0 reject an unknown field.
DATASET_DESCRIPTION = "dataset"
ASSERTIONS_OUTPUT = "t2r_assertions"  # A LiteRT output: 1 for each assertion that passes, else 0.

_MAX_EXAMPLE_VALUES = 2**30
_MAX_STEP_OFFSET = 2**20
_DTYPE_PATTERN = re.compile(r"string|bool|(u?int|b?float|complex)(8|16|32|64|128)")
_SPEC_FIELDS = ("features", "companions", "labels", "outputs")
_PARSE_ERRORS = (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of an export's manifest. The field names are the stored JSON keys.

    Attributes:
        step: The training step of the weights.
        features: The specs of the inputs, by key.
        input_names: The signature's input name for each feature and auxiliary tensor.
        companions: The specs of the auxiliary tensors, such as `<key>_present`.
        labels: The specs of the labels in the training data.
        outputs: The specs of the outputs.
        gin_config: The operative config of the run.
        policy: The policy settings: `action_key`, the `execute_steps` of an action chunk, the
            `action_range` of the training data, as `low` and `high` per dimension, and `dataset`.
        tokenizers: The serialized tokenizer, `length` and `clip` of each text feature.
        litert: The LiteRT model's `crc32`, `batch_size` (null for any) and `assertions` messages,
            or `absent_because` if the conversion failed.
        format_version: The version of this format.
    """

    step: int
    features: dict[str, ArraySpec]
    input_names: dict[str, str]
    companions: dict[str, ArraySpec] = dataclasses.field(default_factory=dict)
    labels: dict[str, ArraySpec] = dataclasses.field(default_factory=dict)
    outputs: dict[str, ArraySpec] = dataclasses.field(default_factory=dict)
    gin_config: str = ""
    policy: dict[str, Any] = dataclasses.field(default_factory=dict)
    tokenizers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    litert: dict[str, Any] = dataclasses.field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def dataset_description(self) -> dict[str, Any]:
        """The result of `describe_dataset` of the training input generator, or an empty dict."""
        return self.policy.get(DATASET_DESCRIPTION, {})

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Creates a manifest from parsed JSON, without validating it."""
        spec_fields = {
            name: {key: ArraySpec.from_dict(spec) for key, spec in fields[name].items()}
            for name in _SPEC_FIELDS
            if name in fields
        }
        return cls(**{**fields, **spec_fields})

    @classmethod
    def read(cls, export_directory: Path) -> Self:
        """Reads and validates the manifest of an export.

        Raises:
            T2RError: The file is missing or corrupt, or has a newer format version.
        """
        path = export_directory / MANIFEST
        try:
            fields = json.loads(path.read_bytes())
            require_supported_version(export_directory, fields["format_version"], FORMAT_VERSION)
            if not fields["outputs"]:
                raise ValueError("outputs is empty")
            manifest = cls.from_dict(fields)
            manifest.validate_fields()
        except T2RError:
            raise
        except _PARSE_ERRORS as error:
            raise T2RError(f"{path} cannot be read: {error!r}") from error
        return manifest

    def write(self, export_directory: Path) -> None:
        """Writes the manifest into an export."""
        path = export_directory / MANIFEST
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(vars(self), indent=1, default=ArraySpec.to_dict))

    def validate_fields(self) -> None:
        """Raises a ValueError unless the fields have the types and sizes that predictors need."""
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if not isinstance(value, get_origin(field.type) or field.type):  # type: ignore[arg-type]
                raise ValueError(f"{field.name} has the invalid type {type(value).__name__}")
        for name in _SPEC_FIELDS:
            for key, spec in getattr(self, name).items():
                _validate_stored_spec(key, spec)
        execute_steps = self.policy.get("execute_steps", 1)
        if type(execute_steps) is not int or abs(execute_steps) > _MAX_STEP_OFFSET:
            raise ValueError(
                f"execute_steps must be an integer up to {_MAX_STEP_OFFSET}, not {execute_steps!r}"
            )
        if self.input_names.keys() != self.features.keys() | self.companions.keys():
            raise ValueError("input_names must have the keys of features and companions")
        for rename in self.dataset_description.get("renames", ()):
            for name, keys in rename.items():
                if type(keys) is not list or not all(type(key) is str for key in keys):
                    raise ValueError(f"the rename of '{name}' must be a list of keys, not {keys!r}")


def _validate_stored_spec(key: str, spec: ArraySpec) -> None:
    sizes = [size for size in spec.shape or () if size is not None]
    window = list(spec.window or ())
    if not all(type(number) is int for number in sizes + window) or min(sizes, default=0) < 0:
        raise ValueError(f"'{key}' has the invalid shape {spec.shape} or window {spec.window}")
    max_offset = max(map(abs, window), default=0)
    if math.prod(sizes) > _MAX_EXAMPLE_VALUES or max_offset > _MAX_STEP_OFFSET:
        raise ValueError(f"the shape {spec.shape} or window {spec.window} of '{key}' is too large")
    if window and ((spec.shape or ())[:1] != (len(window),) or window != sorted(set(window))):
        raise ValueError(f"the window {window} of '{key}' does not match its shape {spec.shape}")
    if not _DTYPE_PATTERN.fullmatch(spec.dtype):
        raise ValueError(f"'{key}' has the unsupported dtype {spec.dtype}")
    has_valid_strings = all(isinstance(text, str | None) for text in (spec.name, spec.data_format))
    if not has_valid_strings or type(spec.is_sequence) is not bool:
        raise ValueError(f"name, data_format or is_sequence of '{key}' has an invalid type")


def list_exports(directory: Path) -> list[Path]:
    """Returns the subdirectories that are named after a step, oldest first."""
    exports = [path for path in directory.glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(exports, key=lambda path: int(path.name))


def find_exports(location: str | os.PathLike[str]) -> list[Path]:
    """Returns the exports at `location`, oldest first.

    Args:
        location: An export, a directory of exports, or a run directory for its `export/latest`.

    Raises:
        T2RError: There is no export.
    """
    path = Path(location).expanduser()
    if any((path / name).exists() for name in (MANIFEST, "saved_model.pb")):
        return [path]
    for directory in (path / "export/latest", path / "latest", path):
        if exports := list_exports(directory):
            return exports
    raise T2RError(f"There is no export at {location}. Train first, or run `t2r export`.")
