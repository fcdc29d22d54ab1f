"""Casts preprocessed batches for a device that computes in bfloat16."""

from collections.abc import Sequence
from typing import override

import gin
import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor, Batch, Labels
from t2r.preprocessors.composite_preprocessor import CompositePreprocessor
from t2r.preprocessors.deferred import Deferred
from t2r.specs import (
    TensorSpecStruct,
    filter_required_flat_tensor_spec,
    flatten_specs,
    replace_dtype,
)

_CONDITION_LABELS = "condition/labels"  # The features of a meta-learning task that are labels.


@gin.configurable
class TPUPreprocessorWrapper(CompositePreprocessor):
    """Reads bfloat16 inputs as float32, casts float32 outputs to bfloat16, and drops optional ones.

    Args:
        preprocessor: The preprocessor to wrap.
        keep_float32: The keys, or key prefixes, of the features and labels that stay float32.

    Raises:
        T2RError: An entry of `keep_float32` matches no out-spec of `preprocessor`.
    """

    casts_to_bfloat16 = True

    def __init__(
        self, preprocessor: AbstractPreprocessor, keep_float32: str | Sequence[str] = ()
    ) -> None:
        super().__init__([preprocessor])
        self.preprocessor = preprocessor
        self.keep_float32 = [keep_float32] if isinstance(keep_float32, str) else list(keep_float32)
        for key in self.keep_float32:
            paths = [path for mode in ModeKeys for path in preprocessor.get_out_specs(mode)]
            keys = dict.fromkeys(path.partition("/")[2] for path in paths)
            if not any(_has_prefix(spec_key, [key]) for spec_key in keys):
                raise T2RError(
                    f"keep_float32 contains '{key}', which matches no spec key. "
                    + format_suggestion(key, keys)
                )

    @override
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = self.preprocessor.get_in_feature_specification(mode)
        return replace_dtype(specs, tf.bfloat16, tf.float32)

    @override
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = self.preprocessor.get_in_label_specification(mode)
        return replace_dtype(specs, tf.bfloat16, tf.float32)

    @override
    def get_out_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        float32_keys = self.keep_float32 + ([_CONDITION_LABELS] if self.defers_label_cast else [])
        return _create_device_specs(super().get_out_feature_specification(mode), float32_keys)

    @override
    def get_out_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = super().get_out_label_specification(mode)
        float32_keys = list(specs) if self.defers_label_cast else self.keep_float32
        return _create_device_specs(specs, float32_keys)

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        child = self.preprocessor
        features, labels = child.preprocess(
            _cast_to_specs(features, child.get_in_feature_specification(mode)),
            labels and _cast_to_specs(labels, child.get_in_label_specification(mode)),
            mode,
        )
        return (
            _cast_to_specs(features, self.get_out_feature_specification(mode)),
            labels and _cast_to_specs(labels, self.get_out_label_specification(mode)),
        )

    @override
    def get_deferred_cast_keys(self, mode: ModeKeys) -> list[str]:
        if not self.defers_label_cast:
            return []
        specs = _create_device_specs(super().get_out_label_specification(mode), self.keep_float32)
        return [key for key, spec in specs.items() if spec.dtype == tf.bfloat16]

    @override
    def unwrap_bfloat16_cast(self) -> AbstractPreprocessor:
        return self.preprocessor

    @override
    def get_serving_preprocessor(self) -> AbstractPreprocessor:
        """Returns a wrapper without casts. It drops optional tensors, as training did."""
        specs = flatten_specs(self.preprocessor.get_out_feature_specification(ModeKeys.PREDICT))
        return TPUPreprocessorWrapper(self.preprocessor, keep_float32=list(specs))

    @override
    def adapt_to_input_layout(self, preprocessor: AbstractPreprocessor) -> AbstractPreprocessor:
        return self.preprocessor.adapt_to_input_layout(preprocessor)


def add_bfloat16_cast(preprocessor: AbstractPreprocessor) -> AbstractPreprocessor:
    """Wraps `preprocessor` with a cast that defers the labels, unless it already casts."""
    if preprocessor.casts_to_bfloat16:
        return preprocessor
    wrapper = TPUPreprocessorWrapper(preprocessor)
    wrapper.defers_label_cast = True
    return wrapper


def _has_prefix(key: str, prefixes: Sequence[str]) -> bool:
    return any(f"{key}/".startswith(f"{prefix}/") for prefix in prefixes)


def _create_device_specs(specs: TensorSpecStruct, float32_keys: Sequence[str]) -> TensorSpecStruct:
    specs = filter_required_flat_tensor_spec(specs)
    exempt_specs = {key: spec for key, spec in specs.items() if _has_prefix(key, float32_keys)}
    return replace_dtype(specs, tf.float32, tf.bfloat16) | exempt_specs


def _cast_to_specs(tensors: TensorSpecStruct, specs: TensorSpecStruct) -> TensorSpecStruct:
    """Casts, in place, the already validated tensors that `specs` declares as bfloat16."""
    for key, spec in flatten_specs(specs).items():
        if spec.dtype == tf.bfloat16 and key in tensors:
            if isinstance(tensors[key], Deferred):
                tensors[key] = tensors[key].compute_with_dtype(tf.bfloat16)
            else:
                tensors[key] = tf.cast(tensors[key], tf.bfloat16)
    return tensors
