"""Parses the features.json of TensorFlow Datasets, and decodes the values of each feature."""

import dataclasses
import functools
import io
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from t2r.episodes.columns import create_image_decoder
from t2r.episodes.limits import validate_step_shape
from t2r.specs import ExtendedTensorSpec

STEPS_PREFIX = "steps/"
_SCALAR_DTYPES = {"text": "string", "classLabel": "int64"}
_ANNOTATION_KEYS = ("pythonClassName", "description", "valueRange")


@dataclasses.dataclass(frozen=True)
class TfdsFeature:
    """A leaf of features.json. A record stores the values of all steps in one flat list.

    Attributes:
        name: The path of the leaf, such as 'steps/observation/state'.
        kind: The type of the leaf, such as 'tensor' or 'image'.
        sequence_shape: The lengths of the enclosing sequences, except `steps`. -1 is variable.
        shape: The shape of one element of those sequences.
        dtype: The name of the dtype, or '' if `kind` is not supported.
        encoding: 'none', or 'bytes' or 'zlib' for a tensor that is stored as one byte string.
    """

    name: str
    kind: str
    sequence_shape: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    dtype: str = ""
    encoding: str = "none"

    @functools.cached_property
    def problem(self) -> str:
        """Why the feature cannot be read, or ''."""
        if not self.dtype:
            return f"{self.kind} features are not supported"
        shape = (*self.sequence_shape, *self.shape)
        if self._is_image_file:  # Its header has the sizes that the metadata leaves open.
            shape = tuple(map(abs, shape))
        if min(shape, default=1) <= 0:
            return f"it is a {self.kind} feature with no fixed shape"
        try:
            validate_step_shape(shape)
        except ValueError as error:
            return str(error)
        return ""

    @property
    def is_per_step(self) -> bool:
        """Whether the feature is inside `steps`."""
        return self.name.startswith(STEPS_PREFIX)

    @functools.cached_property
    def stored_name(self) -> str:
        """The name in a record. TFDS stores nested sequences as ragged, even of fixed length."""
        is_ragged = self.is_per_step + len(self.sequence_shape) > 1
        return f"{self.name}/ragged_flat_values" if is_ragged else self.name

    @functools.cached_property
    def values_per_step(self) -> int:
        """The number of entries that one step has in the stored list."""
        is_packed = self.kind == "image" or self.encoding != "none"
        return math.prod(self.sequence_shape) * (1 if is_packed else math.prod(self.shape))

    @property
    def _is_image_file(self) -> bool:
        return self.kind == "image" and not self.sequence_shape

    def decode_values(self, values: Sequence[Any]) -> np.ndarray:
        """Converts a part of the stored list to an array with one row per step."""
        if self.kind == "image" and self.dtype == "float32":
            # TFDS stores the four bytes of each float as the channels of a PNG.
            array = np.stack([np.asarray(Image.open(io.BytesIO(file))) for file in values])
            return array.view("<f4").reshape(-1, *self.sequence_shape, *array.shape[1:3], 1)
        if self._is_image_file:
            return np.array(values, object)
        return self._decode_elements(values).reshape(-1, *self.sequence_shape, *self.shape)

    def _decode_elements(self, values: Sequence[Any]) -> np.ndarray:
        if self.kind == "image":
            spec = ExtendedTensorSpec(self.shape, self.dtype, data_format="png")
            return create_image_decoder(spec)(tf.constant(list(values))).numpy()
        if self.encoding != "none":
            byte_count = math.prod(self.shape) * np.dtype(self.dtype).itemsize
            if self.encoding == "zlib":
                values = [zlib.decompressobj().decompress(data, byte_count + 1) for data in values]
            if any(len(data) != byte_count for data in values):
                raise ValueError(f"a {self.dtype} {self.shape} value must have {byte_count} bytes")
            return np.frombuffer(b"".join(values), self.dtype)
        if self.dtype in ("string", "object", "str"):
            return np.array(values, object)
        return np.array(values).astype(self.dtype)


def flatten_features(
    node: dict[str, Any], name: str = "", sequence_shape: tuple[int, ...] = ()
) -> Iterator[TfdsFeature]:
    """Yields the leaves below `node`, which is features.json or one of its features."""
    kind = next(key for key in node if key not in _ANNOTATION_KEYS)
    content = node[kind]
    if kind == "featuresDict":
        for key, child in content.get("features", {}).items():
            yield from flatten_features(child, f"{name}/{key}".lstrip("/"), sequence_shape)
    elif kind == "sequence":
        if f"{name}/" != STEPS_PREFIX:
            sequence_shape += (int(content.get("length", 0)),)
        yield from flatten_features(content["feature"], name, sequence_shape)
    elif kind in ("tensor", "image", "video", "boundingBox"):
        shape = tuple(map(int, content.get("shape", {}).get("dimensions", ())))
        if kind == "video":  # It is stored as a sequence of images.
            kind, sequence_shape, shape = "image", sequence_shape + shape[:1], shape[1:]
        encoding = content.get("encoding", "none")
        yield TfdsFeature(name, kind, sequence_shape, shape, content["dtype"], encoding)
    else:
        yield TfdsFeature(name, kind, sequence_shape, dtype=_SCALAR_DTYPES.get(kind, ""))
