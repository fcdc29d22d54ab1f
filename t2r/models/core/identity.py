"""Records the settings that a model's weights depend on, and validates checkpoints against them.

The settings are a flat dict of the specs, and of the JSON-compatible attributes of the model, its
layers and its preprocessors. Each checkpoint stores them.
"""

import dataclasses
import fnmatch
import json
import types
import weakref
import zlib
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

from t2r.errors import raise_problems
from t2r.models.abstract_model import AbstractT2RModel
from t2r.models.core.checkpoints import Checkpoint
from t2r.models.core.tracking import find_instances
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor, image_steps
from t2r.specs import ExtendedTensorSpec

type Settings = dict[str, str]  # JSON text, by path.

# These affect training, sampling or speed. The weights are valid for any of their values.
_TUNABLE_PATTERNS = (
    *("*/warm_start_from", "*/weight_average_decay", "*/combine_gradients_fn"),
    *("*/policy", "*/samples", "*/beam_width", "*/cem/*", "*/target_cem/*"),
    *("*/discount", "*/lag_decay", "*/weighted", "wrapper/*"),
    *("layers/*/rate", "layers/*dropout", "layers/*/stddev", "layers/*/momentum", "layers/*/seed"),
    *("layers/*/noise", "layers/*/steps", "layers/*/trainable", "preprocessors/*/group_of"),
    *("layers/*/l1", "layers/*/l2"),
)
_IGNORED_ATTRIBUTES = {"allowed_changes", "create_optimizer_fn", "preprocessor_cls", "statistics"}
_IGNORED_LAYER_OPTIONS = ("name", "dtype", "_initializer", "_regularizer", "_constraint")
_BASE_SPEC_FIELDS = ("shape", "dtype", "name")
_SPEC_FIELDS = (*_BASE_SPEC_FIELDS, "window", "is_sequence")
_REGULARIZING_LAYERS = (keras.layers.Dropout, keras.layers.GaussianNoise, keras.layers.Identity)
_MAX_DEPTH = 3
_MAX_TEXT_LENGTH = 300
_MAX_DIFFERENCES_SHOWN = 10

# A model is described once, since attributes such as counters change while it is used.
_cache = weakref.WeakKeyDictionary[AbstractT2RModel, Settings]()


def describe_model(model: AbstractT2RModel) -> Settings:
    """Returns the settings of a model whose variables have been built."""
    if model not in _cache:
        _cache[model] = {path: _encode_setting(value) for path, value in _iterate_settings(model)}
    return _cache[model]


def find_changes(old_settings: Settings, new_settings: Settings) -> dict[str, str]:
    """Returns a description of each change, by path.

    A path that only one argument has is ignored, because code may add or remove attributes.
    """
    return {
        path: f"{path}: {old_settings[path]} -> {value}"
        for path, value in new_settings.items()
        if old_settings.get(path, value) != value
    }


def require_compatible_settings(model: AbstractT2RModel, checkpoint: Checkpoint) -> None:
    """Validates the settings of `model` against those that `checkpoint` was trained with.

    Args:
        model: A model whose variables have been built.
        checkpoint: A checkpoint of format 1 stores no settings, and is always accepted.

    Raises:
        T2RError: A setting has changed that is neither tunable nor in `model.allowed_changes`.
    """
    changes = find_changes(checkpoint.metadata.get("settings", {}), describe_model(model))
    patterns = (*_TUNABLE_PATTERNS, *model.allowed_changes)
    problems = [
        change
        for path, change in changes.items()
        if not any(fnmatch.fnmatchcase(path, pattern) for pattern in patterns)
    ]
    raise_problems(
        f"{checkpoint.path} was trained with other settings. Restore them, or use a new model_dir "
        "with warm_start_from. If the weights do not depend on a changed setting, add its path "
        "to the model's allowed_changes",
        problems[:_MAX_DIFFERENCES_SHOWN],
    )


def _iterate_settings(model: AbstractT2RModel) -> Iterator[tuple[str, object]]:
    if model.wrapped_attribute:  # The weights belong to the wrapped model.
        yield from _iterate_attributes("wrapper", model, 0)
        yield from _iterate_settings(getattr(model, model.wrapped_attribute))
        return
    preprocessor = model.preprocessor
    in_specs = preprocessor.get_in_specs(ModeKeys.TRAIN)
    for group in ("features", "labels"):
        specs = in_specs.get(group, {})
        yield f"specs/{group}", list(specs)  # A model may concatenate them in this order.
        for key, spec in specs.items():
            fields = spec.to_dict() | {"name": spec.name or key}
            if spec.dtype.is_floating:  # The weights do not depend on the input precision.
                fields["dtype"] = "float"
            yield from ((f"specs/{group}/{key}/{name}", fields.get(name)) for name in _SPEC_FIELDS)
    steps = [step for step in preprocessor.get_steps() if type(step).__name__ != "NoOpPreprocessor"]
    yield "preprocessors", [type(step).__name__ for step in steps]
    for index, step in enumerate(steps):
        yield from _iterate_attributes(f"preprocessors/{index}", step, _MAX_DEPTH)
    yield from _iterate_attributes("model", model, _MAX_DEPTH)
    layers = find_instances(model, keras.Layer)
    # The variable keys of a checkpoint identify only the layers that have weights.
    weightless_layers = {
        key: type(layer).__name__
        for key, layer in layers.items()
        if not layer.weights and not isinstance(layer, _REGULARIZING_LAYERS)
    }
    yield "layers", weightless_layers
    for key, layer in layers.items():
        yield from _iterate_layer_options(f"layers/{key}", layer)


def _iterate_layer_options(path: str, layer: keras.Layer) -> Iterator[tuple[str, object]]:
    if isinstance(layer, keras.Sequential | keras.Function | keras.layers.Lambda):
        return
    try:
        options = layer.get_config()
    except Exception:  # A user's layer need not be serializable.
        return
    for name, value in options.items():
        if not name.endswith(_IGNORED_LAYER_OPTIONS) and _is_json_value(value, allows_dicts=False):
            yield f"{path}/{name}", value


def _iterate_attributes(path: str, owner: object, depth: int) -> Iterator[tuple[str, object]]:
    attributes = vars(owner)
    if isinstance(owner, ExtendedTensorSpec):
        attributes = {
            key: value for key, value in owner.to_dict().items() if key not in _BASE_SPEC_FIELDS
        }
    for attribute, value in attributes.items():
        name = attribute.lstrip("_")
        if name in _IGNORED_ATTRIBUTES or name.endswith("_specification_fn"):
            continue
        if isinstance(value, list | tuple) and value and all(map(_is_image_step, value)):
            size_steps = [step for step in value if isinstance(step, image_steps.SizedStep)]
            value = [(isinstance(step, image_steps.Resize), step.size) for step in size_steps]
        if _is_json_value(value):
            yield f"{path}/{name}", value
        elif isinstance(value, types.FunctionType) and "<" not in value.__qualname__:
            yield f"{path}/{name}", value.__name__
        elif depth and _has_nested_settings(value):
            yield from _iterate_attributes(f"{path}/{name}", value, depth - 1)


def _is_image_step(value: object) -> bool:
    return type(value).__module__ == image_steps.__name__


def _has_nested_settings(value: object) -> bool:
    """Excludes metrics, foreign objects, and the separately recorded layers and preprocessors."""
    if isinstance(value, keras.Metric | keras.Layer | AbstractPreprocessor | type):
        return False
    is_t2r_object = type(value).__module__.startswith("t2r.") or isinstance(value, AbstractT2RModel)
    return hasattr(value, "__dict__") and (is_t2r_object or dataclasses.is_dataclass(value))


def _is_json_value(value: object, allows_dicts: bool = True) -> bool:
    if isinstance(value, str | bytes | int | float | range | np.generic | np.ndarray | None):
        return True
    if isinstance(value, Mapping):
        return allows_dicts and all(map(_is_json_value, value.values()))
    return isinstance(value, Sequence) and all(_is_json_value(item, allows_dicts) for item in value)


def _encode_setting(value: object) -> str:
    text = json.dumps(_canonicalize_value(value), ensure_ascii=False)
    if len(text) <= _MAX_TEXT_LENGTH:
        return text
    return f"{text[:_MAX_TEXT_LENGTH]}... (checksum {zlib.crc32(text.encode()):08x})"


def _canonicalize_value(value: object) -> object:
    """Converts equivalent values, such as 1 and 1.0 or a list and a tuple, to one JSON value."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _canonicalize_value(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return f"{len(value)} bytes, checksum {zlib.crc32(value):08x}"
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(map(_canonicalize_value, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
