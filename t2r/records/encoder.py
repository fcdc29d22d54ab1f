"""Validates examples against specs, and serializes them in the form that the parser reads."""

import dataclasses
import io
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from t2r.errors import T2RError, format_suggestion, raise_problems
from t2r.records.byte_formats import read_image_header
from t2r.records.codec import FeatureValues, encode_features
from t2r.records.fields import Field
from t2r.records.files import MAX_RECORD_BYTES
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.schema.validation import ArrayValidator
from t2r.specs import TensorSpecStruct, collect_auxiliary_specs, flatten_specs


class RecordEncoder:
    """Creates tf.Examples, or SequenceExamples if any spec is a sequence.

    Args:
        specs: A flat or nested structure with the specs of one example.
        jpeg_quality: The quality of JPEG images that are encoded from pixels, from 1 to 100.
    """

    def __init__(self, specs: object, jpeg_quality: int = 95) -> None:
        self._auxiliary_keys = set(collect_auxiliary_specs(specs))
        self.fields = [
            Field(key, spec)
            for key, spec in flatten_specs(specs).items()
            if key not in self._auxiliary_keys
        ]
        if len({field.spec.dataset_key for field in self.fields}) > 1:
            raise T2RError("The specs have several dataset keys. Use one writer for each.")
        if len({field.name for field in self.fields}) < len(self.fields):
            raise T2RError("Two specs have the same name, so one would overwrite the other.")
        self._keys = {field.key for field in self.fields}
        self._field_encoders = [
            _FieldEncoder(field, self._auxiliary_keys, jpeg_quality) for field in self.fields
        ]

    def encode(
        self, example: Mapping[str, object], heading: str = "The example does not match its specs"
    ) -> bytes:
        """Serializes one example, whose values have spec keys and no batch axis.

        Raises:
            T2RError: The example is invalid. The message lists all problems under `heading`.
        """
        values = example if example.keys() <= self._keys else TensorSpecStruct(example).to_dict()
        problems = [
            f"{key}: no spec has this key. {format_suggestion(key, self._keys)}"
            for key in values
            if key not in self._keys and key not in self._auxiliary_keys
        ]
        context: dict[str, FeatureValues] = {}
        sequences: dict[str, list[FeatureValues]] = {}
        for field_encoder in self._field_encoders:
            try:
                field_encoder.add_features(values, context, sequences)
            except T2RError as error:
                problems.append(str(error))
        record = encode_features(context, sequences)
        if len(record) > MAX_RECORD_BYTES:
            problems.append(
                f"the record has {len(record):,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
            )
        raise_problems(heading, problems)
        return record


class _FieldEncoder:
    """Converts the values of one field to the value lists of a record."""

    def __init__(self, field: Field, auxiliary_keys: Container[str], jpeg_quality: int) -> None:
        self._field = field
        self._spec = field.spec.array_spec
        self._jpeg_quality = jpeg_quality
        self._validator = ArrayValidator(self._spec, field.key)
        bytes_spec = dataclasses.replace(
            self._spec, shape=tuple(field.value_shape), dtype="string", data_format=None
        )
        self._bytes_validator = ArrayValidator(bytes_spec, field.key)
        self._present_key = Auxiliary.PRESENT.build_key(field.key)
        self._length_key = Auxiliary.LENGTH.build_key(field.key)
        self._has_length = bool(field.length_name) and self._length_key in auxiliary_keys
        self._step_length_key = Auxiliary.STEP_LENGTH.build_key(field.key)

    def add_features(
        self,
        values: Mapping[str, Any],
        context: dict[str, FeatureValues],
        sequences: dict[str, list[FeatureValues]],
    ) -> None:
        """Adds this field of an example, without its padding, to `context` or `sequences`."""
        field = self._field
        spec = self._spec
        value = values.get(field.key)
        is_present = values.get(self._present_key)
        if value is None or (is_present is not None and not np.any(is_present)):
            if spec.is_optional:
                return
            raise T2RError(
                f"{field.key}: expected {spec.dtype} {field.spec.example_shape}, but it is missing"
            )
        if self._has_length and self._length_key in values:
            value = value[: int(values[self._length_key])]
        if spec.is_sequence:
            step_lengths = values.get(self._step_length_key)
            sequences[field.name] = self._convert_sequence(value, is_present, step_lengths)
            return

        array = self._convert_step(value)
        if spec.varlen_default_value is not None:
            # With the padding stored, `tf.io.FixedLenFeature` can read the feature.
            context[Auxiliary.LENGTH.build_key(field.name)] = np.array(len(array))
            padding = np.full(field.value_shape[0] - len(array), field.padding, array.dtype)
            array = np.concatenate([array, padding])
        context[field.name] = self._pack_values(array)

    def _convert_sequence(
        self, steps: Any, is_present: np.ndarray | None, step_lengths: np.ndarray | None
    ) -> list[FeatureValues]:
        key = self._field.key
        if not hasattr(steps, "__len__") or getattr(steps, "ndim", 1) == 0:
            raise T2RError(
                f"{key}: expected a sequence of {self._spec.shape}, found a single value"
            )
        step_mask = is_present if np.ndim(is_present) else None  # type: ignore[arg-type]
        value_lists: list[FeatureValues] = []
        for index, step in enumerate(steps):
            if step is None and not self._spec.is_optional:
                raise T2RError(f"{key}: step {index} is None, but the spec is not optional")
            if step is None or (step_mask is not None and not step_mask[index]):
                value_lists.append(None)
                continue
            unpadded_step = step if step_lengths is None else step[: step_lengths[index]]
            value_lists.append(self._pack_values(self._convert_step(unpadded_step)))
        return value_lists

    def _convert_step(self, value: object) -> np.ndarray:
        """Validates one example or time step. Images are returned as encoded bytes."""
        if not self._spec.is_image:
            return self._validator.convert_step(value)
        if not _contains_bytes(value):
            return self._encode_images(self._validator.convert_step(value))
        encoded_images = self._bytes_validator.convert_step(value)
        for encoded_image in encoded_images.flat:
            self._validate_encoded_image(encoded_image)
        return encoded_images

    def _pack_values(self, array: np.ndarray) -> FeatureValues:
        field = self._field
        if field.encoding == "raw":
            return array.tobytes()
        if field.encoding == "tensor":
            return tf.make_tensor_proto(array).SerializeToString()
        if array.dtype.hasobject:
            return array
        stored_dtype = field.stored_dtype.as_numpy_dtype
        if array.dtype == stored_dtype:
            return array
        with np.errstate(over="ignore"):
            stored_array = array.astype(stored_dtype)
        if array.dtype.itemsize == 8 and not np.array_equal(stored_array, array, equal_nan=True):
            raise T2RError(
                f"{field.key}: a record stores {stored_array.dtype}, which would change these "
                f"{array.dtype} values. Declare data_format='raw' to keep them"
            )
        return stored_array

    def _validate_encoded_image(self, encoded_image: bytes) -> None:
        spec = self._field.spec
        header = read_image_header(encoded_image)
        if (
            header is None
            or not spec.shape[-3:].is_compatible_with(header.shape)
            or header.bits != 8 * spec.dtype.size
        ):
            actual = f"a {header}" if header else "bytes that are neither JPEG nor PNG"
            raise T2RError(
                f"{self._field.key}: expected a {spec.dtype.name} {spec.shape[-3:]} image, "
                f"found {actual}"
            )

    def _encode_images(self, pixels: np.ndarray) -> np.ndarray:
        spec = self._field.spec
        images = pixels.reshape(-1, *pixels.shape[-3:])
        if spec.data_format.lower() == "png":
            return np.array([tf.io.encode_png(image).numpy() for image in images], object)
        if spec.dtype != tf.uint8 or spec.shape[-1] == 4:
            raise T2RError(
                f"{self._field.key}: JPEG supports neither 16 bits nor 4 channels. Use 'png'"
            )
        return np.array([_encode_jpeg(image, self._jpeg_quality) for image in images], object)


def _encode_jpeg(pixels: np.ndarray, quality: int) -> bytes:
    buffer = io.BytesIO()
    image = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()


def _contains_bytes(value: object) -> bool:
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, bytes) or (isinstance(value, np.ndarray) and value.dtype.hasobject)
