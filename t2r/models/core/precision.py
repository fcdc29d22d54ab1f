"""Applies the precision of a run to a model's Keras layers and to its preprocessor."""

import contextlib
from collections.abc import Iterator

import keras

from t2r.errors import T2RError
from t2r.keras_internals import get_constructor_arguments
from t2r.models.abstract_model import AbstractT2RModel
from t2r.models.core.tracking import find_instances
from t2r.modes import ModeKeys
from t2r.preprocessors import AbstractPreprocessor
from t2r.preprocessors.tpu_preprocessor_wrapper import add_bfloat16_cast

_PRECISIONS = ("float32", "bfloat16")

# Layers are classified by the identity of their policy, since an explicit dtype has an equal name.
_MIXED_POLICY = keras.DTypePolicy("mixed_bfloat16")
_PINNED_POLICY = keras.DTypePolicy("float32")
_MIXED_POLICY_NAMES = ("mixed_float16", "mixed_bfloat16")
_REPLACEABLE_POLICY_NAMES = ("float32", *_MIXED_POLICY_NAMES)


def resolve_precision(device_kind: str, precision: str | None) -> str:
    """Returns `precision`, or the default for `device_kind` if it is None."""
    return precision or ("bfloat16" if device_kind == "tpu" else "float32")


def create_model_preprocessor(model: AbstractT2RModel, precision: str) -> AbstractPreprocessor:
    """Returns the preprocessor of `model`, followed by a cast if `precision` is 'bfloat16'.

    Raises:
        T2RError: `precision` is unknown, or Keras's global dtype policy or floatx is not float32.
    """
    if precision not in _PRECISIONS:
        raise T2RError(f"precision must be one of {_PRECISIONS}, got {precision!r}.")
    settings = {"dtype_policy": keras.config.dtype_policy().name, "floatx": keras.config.floatx()}
    for name, value in settings.items():
        if value != "float32":
            raise T2RError(
                f"keras.config.{name}() is '{value}', which would override "
                f"precision='{precision}'. Remove the call to keras.config.set_{name}. For mixed "
                "precision, bind train_eval_model.precision = 'bfloat16'."
            )
    return model.preprocessor if precision == "float32" else add_bfloat16_cast(model.preprocessor)


def get_removed_paths(
    source: AbstractPreprocessor, wrapper: AbstractPreprocessor, mode: ModeKeys
) -> list[str]:
    """Returns the paths of the tensors that `source` outputs and `wrapper` does not."""
    wrapper_specs = wrapper.get_out_specs(mode)
    return [path for path in source.get_out_specs(mode) if path not in wrapper_specs]


def describe_removed_tensor(path: str) -> str:
    """Returns the error message for a model that reads an optional tensor in bfloat16."""
    return (
        f"The model uses {path}, which is optional, and so is removed in bfloat16. Declare it as "
        "required, fill it in a preprocessor, or bind precision = 'float32'."
    )


def keep_float32[LayerT: keras.Layer](layer: LayerT) -> LayerT:
    """Makes a layer and its sublayers compute in float32 in a run of any precision.

    This is the equivalent of `dtype="float32"` for a layer that was loaded or cloned.

    Args:
        layer: A Keras layer or model, which is modified in place.

    Returns:
        `layer`.
    """
    for sublayer in find_instances(layer, keras.Layer).values():
        if sublayer.dtype_policy.name in _REPLACEABLE_POLICY_NAMES:
            sublayer.dtype_policy = _PINNED_POLICY
    return layer


def get_float32_layer_keys(model: AbstractT2RModel) -> list[str]:
    """Returns the keys of the layers that `keep_float32` was applied to."""
    layers = find_instances(model, keras.Layer)
    return [key for key, layer in layers.items() if layer.dtype_policy is _PINNED_POLICY]


@contextlib.contextmanager
def use_precision(precision: str) -> Iterator[None]:
    """Sets the precision of the layers that are created inside the context."""
    default_policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy(_MIXED_POLICY if precision == "bfloat16" else default_policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(default_policy)


def set_precision(model: AbstractT2RModel, precision: str) -> list[str]:
    """Sets the precision of each layer of `model` that has no explicit dtype.

    Returns:
        The keys of the layers whose explicit dtype differs from `precision`.
    """
    default_policy = keras.config.dtype_policy()
    layers = find_instances(model, keras.Layer)
    implicit_ids = {id(default_policy), id(_MIXED_POLICY)}
    candidates = [layer for layer in layers.values() if id(layer.dtype_policy) not in implicit_ids]
    implicit_ids |= set(map(id, _find_loaded_policies(candidates, list(layers.values()))))
    implicit_ids.discard(id(_PINNED_POLICY))
    for layer in layers.values():
        if id(layer.dtype_policy) in implicit_ids:
            layer.dtype_policy = _MIXED_POLICY if precision == "bfloat16" else default_policy
    return [key for key, layer in layers.items() if layer.compute_dtype != precision]


def _find_loaded_policies(
    candidates: list[keras.Layer], all_layers: list[keras.Layer]
) -> list[keras.DTypePolicy]:
    """Returns the policies that only record the global policy at the time of serialization."""
    loaded_layers = set(filter(_is_deserialized, candidates))
    for model in all_layers:
        if not isinstance(model, keras.Model) or loaded_layers.isdisjoint(model.layers):
            continue
        # Keras records no arguments for a layer that takes objects, such as TimeDistributed.
        loaded_layers |= {
            layer for layer in model.layers if get_constructor_arguments(layer) is None
        }
        sublayers = loaded_layers.intersection(model.layers)
        if any(layer.dtype_policy.name in _MIXED_POLICY_NAMES for layer in sublayers):
            for layer in sublayers.intersection(candidates):
                if layer.dtype_policy.name == "float32":  # In a mixed network, it was explicit.
                    keep_float32(layer)
    for layer in candidates:  # Bidirectional copies its sublayers by serialization.
        if layer not in loaded_layers and not isinstance(layer, keras.Model):
            loaded_layers -= set(find_instances(layer, keras.Layer).values())
    policies = [layer.dtype_policy for layer in loaded_layers]
    return [policy for policy in policies if policy.name in _REPLACEABLE_POLICY_NAMES]


def _is_deserialized(layer: keras.Layer) -> bool:
    """Detects `from_config`, which passes `dtype`, `trainable`, and initializers as dicts."""
    arguments = get_constructor_arguments(layer) or {}
    return {"dtype", "trainable"} <= arguments.keys() and not any(
        name.endswith("_initializer") and isinstance(value, str)
        for name, value in arguments.items()
    )
