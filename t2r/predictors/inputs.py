"""Converts a caller's features to the exact input arrays of a model, with minimal overhead."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from t2r.errors import T2RError, find_closest_name, raise_problems
from t2r.schema.auxiliary_keys import Auxiliary, find_auxiliary_keys
from t2r.schema.finite import is_finite, require_finite, select_unpadded_values
from t2r.schema.manifest import Manifest
from t2r.schema.spec import ArraySpec
from t2r.schema.validation import ArrayValidator, is_list_of_sequences
from t2r.text import Tokenizer

_FLOAT32 = np.dtype(np.float32)
_FLOAT64 = np.dtype(np.float64)
_MIN_NAME_SIMILARITY = 0.9  # Stricter than for keys, because names often share a long prefix.


class _Feature(NamedTuple):
    """One converted feature.

    Attributes:
        batch: The padded array, with a batch axis.
        unpadded_shape: The shape of `batch` before its variable-length axis was padded.
        lengths: The length of each example, if they differ.
        is_batched: Whether the caller's value had a batch axis.
    """

    batch: np.ndarray
    unpadded_shape: tuple[int, ...]
    lengths: np.ndarray | None
    is_batched: bool


class _FeatureValidator(ArrayValidator):
    """Validates one feature whose batch axis is optional."""

    def __init__(self, spec: ArraySpec, key: str) -> None:
        super().__init__(spec, key)
        self.expectation = f"{key}: expected {spec.dtype} {spec.example_shape}"
        is_scaled = spec.numpy_dtype.kind == "f" or spec.dtype == "uint16"
        self._rejects_uint8 = is_scaled and len(spec.example_shape) >= 3

    def convert_dtype(self, value: object) -> np.ndarray:
        """Also rejects a uint8 image for a wider dtype, because its scale probably differs."""
        if self._rejects_uint8 and getattr(value, "dtype", None) == np.uint8:
            raise T2RError(
                f"{self.expectation}, found a uint8 image. Scale it like the training data"
            )
        return super().convert_dtype(value)

    def convert_feature(self, value: Any) -> _Feature:
        """Converts one example, a batch, or a list of examples that differ in length."""
        batch_rank = 1 + len(self.spec.example_shape)
        lengths = None
        if self._has_unequal_lengths(value):
            array, lengths = self.stack_examples(value)
            if array.ndim != batch_rank:
                raise T2RError(f"{self.expectation}, found steps of unequal shapes")
        else:
            array = self.convert_dtype(value)
        is_batched = array.ndim == batch_rank
        step_axis = 1 + self.spec.is_sequence
        batch = self.truncate_axis(array if is_batched else array[None], step_axis)
        if batch.ndim != batch_rank or not self.is_valid_step_shape(batch.shape[step_axis:]):
            raise T2RError(f"{self.expectation} with or without a batch axis, found {array.shape}")
        return _Feature(self.pad_axis(batch, step_axis), batch.shape, lengths, is_batched)

    def require_finite_data(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Rejects NaN and infinity, except in padding that the spec declares as non-finite."""
        key = self.description
        padding = self.spec.varlen_default_value
        has_non_finite_padding = isinstance(padding, float) and not math.isfinite(padding)
        values = select_unpadded_values(arrays, key) if has_non_finite_padding else arrays[key]
        require_finite(values, f"The feature '{key}'")

    def _has_unequal_lengths(self, value: Any) -> bool:
        has_variable_length = self.spec.example_shape[:1] == (None,) or self.spec.is_varlen
        return has_variable_length and is_list_of_sequences(value) and len({*map(len, value)}) > 1


class InputValidator:
    """Validates and converts features. Keys that the model does not declare are ignored.

    Args:
        manifest: Provides the specs of the features.
        allow_non_finite: Whether features may contain NaN or infinity.
    """

    def __init__(self, manifest: Manifest, allow_non_finite: bool = False) -> None:
        self._allow_non_finite = allow_non_finite
        self._keys = list(manifest.input_names)
        # An auxiliary array, declared or not, is derived from its feature unless it is provided.
        auxiliary_specs = {
            key: spec for key, spec in manifest.companions.items() if key in self._keys
        }
        specs = {key: spec for key, spec in manifest.features.items() if key not in auxiliary_specs}
        self._validators = {
            key: _FeatureValidator(spec, key) for key, spec in (specs | auxiliary_specs).items()
        }
        self._auxiliary_keys_by_feature = {
            key: find_auxiliary_keys(key, auxiliary_specs) for key in specs
        }
        has_fast_path = self._keys == [key for key in specs if specs[key].dtype != "string"]
        self._fast_path_specs = [
            (key, spec.numpy_dtype, spec.example_shape)
            for key, spec in specs.items()
            if has_fast_path
        ]
        self._tokenizers = {
            key: (Tokenizer.from_json(fields), fields["length"], fields["clip"])
            for key, fields in manifest.tokenizers.items()
        }
        self._validate_missing_key_cached = functools.lru_cache(16)(self._validate_missing_key)

    def __call__(self, features: Mapping[str, object]) -> tuple[list[np.ndarray], bool]:
        """Returns batched arrays in the order of `input_names`, and whether `features` is batched.

        Raises:
            T2RError: The features do not match the specs, or contain NaN or infinity.
        """
        # The fast path for a flat dict of valid arrays is inlined to keep it to microseconds.
        arrays: list[np.ndarray] = []
        previous_batch_size = None
        for key, dtype, shape in self._fast_path_specs:
            value = features.get(key) if type(features) is dict else None
            if type(value) is not np.ndarray:
                break
            if value.dtype is not dtype:
                if value.dtype is not _FLOAT64 or dtype is not _FLOAT32:
                    break
                value = value.astype(dtype)
            if value.shape == shape:
                value = value[None]
                batch_size = 0  # No batch axis.
            elif value.ndim and value.shape[1:] == shape:
                batch_size = len(value)
            else:
                break
            if (arrays and batch_size != previous_batch_size) or not len(value):
                break
            if not is_finite(value):
                break
            arrays.append(value)
            previous_batch_size = batch_size
        else:
            if arrays:
                return arrays, bool(previous_batch_size)
        return self._convert_features(features)

    def _convert_features(self, values: object) -> tuple[list[np.ndarray], bool]:
        if not isinstance(values, Mapping):
            keys = list(self._auxiliary_keys_by_feature)
            raise T2RError(f"Expected a dict with the keys {keys}, found {type(values).__name__}.")
        features = self._convert_provided_features(flatten_features(values))
        arrays = {key: feature.batch for key, feature in features.items()}
        batch_size = len(next(iter(arrays.values()), [0]))
        if batch_size == 0:
            raise T2RError("The batch is empty.")
        for key, auxiliary_keys in self._auxiliary_keys_by_feature.items():
            validator = self._validators[key]
            if key not in arrays:
                sizes = (size or 1 for size in validator.spec.example_shape)
                arrays[key] = validator.create_padding((batch_size, *sizes))
            for kind, auxiliary_key in auxiliary_keys.items():
                if auxiliary_key not in arrays:
                    spec = self._validators[auxiliary_key].spec
                    arrays[auxiliary_key] = _create_auxiliary_array(
                        kind, spec, arrays[key].shape, features.get(key)
                    )
            if not self._allow_non_finite:
                validator.require_finite_data(arrays)
        for key, (tokenizer, length, clip) in self._tokenizers.items():
            arrays[key] = tokenizer.encode_batch(arrays[key], length, clip)
        is_batched = any(feature.is_batched for feature in features.values())
        return [arrays[key] for key in self._keys], is_batched

    def _convert_provided_features(self, values: Mapping[str, object]) -> dict[str, _Feature]:
        """Converts each declared value, and reports all problems in one error."""
        features = {}
        problems = []
        keys_by_batch_size = {}
        for key, validator in self._validators.items():
            try:
                if key in values:
                    feature = features[key] = validator.convert_feature(values[key])
                    keys_by_batch_size[len(feature.batch) if feature.is_batched else None] = key
                elif key in self._auxiliary_keys_by_feature:
                    self._validate_missing_key_cached(key, frozenset(values))
            except T2RError as error:
                problems.append(str(error))
        if len(keys_by_batch_size) > 1:
            descriptions = (
                f"{key} has no batch axis" if size is None else f"{key} has a batch of {size}"
                for size, key in keys_by_batch_size.items()
            )
            problems.append("; ".join(descriptions))
        raise_problems("The features do not match the model", problems)
        return features

    def _validate_missing_key(self, key: str, provided_keys: frozenset[str]) -> None:
        """Raises a T2RError if `key` is required, or if an unknown key looks like a typo of it."""
        spec = self._validators[key].spec
        expectation = self._validators[key].expectation
        unknown_keys = provided_keys - set(self._keys)
        match = find_closest_name(key, unknown_keys)
        if spec.name and not match:
            match = find_closest_name(spec.name, unknown_keys, _MIN_NAME_SIMILARITY)
        if not spec.is_optional:
            suggestion = f" (is it '{match}'?)" if match else ""
            raise T2RError(f"{expectation}, but the key is missing{suggestion}")
        if match:
            raise T2RError(f"{expectation} or no value, found '{match}'. Rename it, or omit it")


def _create_auxiliary_array(
    auxiliary_kind: Auxiliary, spec: ArraySpec, owner_shape: Sequence[int], owner: _Feature | None
) -> np.ndarray:
    """Derives the auxiliary array of `spec` from its owner, which is None if it was omitted."""
    shape = owner_shape[: 1 + len(spec.example_shape)]
    if owner is None:
        return np.zeros(shape, spec.numpy_dtype)
    value = True if spec.dtype == "bool" else owner.unpadded_shape[1 + spec.is_sequence]
    array = np.full(shape, value, spec.numpy_dtype)
    if owner.lengths is not None and spec.is_sequence:
        array[np.arange(shape[1]) >= owner.lengths[:, None]] = 0
    elif owner.lengths is not None and auxiliary_kind in (Auxiliary.LENGTH, Auxiliary.PRESENT):
        array[:] = np.minimum(owner.lengths, owner_shape[1])
    return array


def flatten_features(
    features: Mapping[str, object], prefix: str = "", keep_none: bool = False
) -> dict[str, Any]:
    """Flattens nested mappings to `a/b` keys. Values that are None are omitted by default."""
    leaves: dict[str, object] = {}
    for key, value in features.items():
        if isinstance(value, Mapping):
            leaves |= flatten_features(value, f"{prefix}{key}/", keep_none)
        elif keep_none or value is not None:
            leaves[f"{prefix}{key}"] = value
    return leaves
