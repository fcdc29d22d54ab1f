"""Identifies the images and serialized tensors in bytes features by their headers."""

import struct
from typing import NamedTuple

import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.framework.tensor_pb2 import TensorProto

_PNG_CHANNELS_BY_COLOR_TYPE = {0: 1, 2: 3, 3: 3, 4: 2, 6: 4}
_PNG_PALETTE_COLOR_TYPE = 3


class ImageHeader(NamedTuple):
    """The format ('jpeg' or 'png'), (height, width, channels) and bits per channel of an image."""

    format: str
    shape: tuple[int, int, int]
    bits: int

    def __str__(self) -> str:
        depth = "" if self.bits == 8 else f" {self.bits}-bit"
        return f"{'x'.join(map(str, self.shape))}{depth} {self.format.upper()}"


def read_image_header(data: bytes) -> ImageHeader | None:
    """Returns the header of a JPEG or PNG file without decoding it, or None for other data."""
    if data.startswith(b"\x89PNG\r\n\x1a\n") and len(data) > 26:
        width, height, bits, color_type = struct.unpack_from(">IIBB", data, 16)
        shape = height, width, _PNG_CHANNELS_BY_COLOR_TYPE.get(color_type, 0)
        return ImageHeader("png", shape, 8 if color_type == _PNG_PALETTE_COLOR_TYPE else bits)
    if not data.startswith(b"\xff\xd8"):
        return None
    try:
        return ImageHeader("jpeg", tuple(tf.image.extract_jpeg_shape(data).numpy().tolist()), 8)
    except tf.errors.InvalidArgumentError:
        return None


def read_tensor_spec(data: bytes) -> tf.TensorSpec | None:
    """Returns the shape and dtype of a `tf.io.serialize_tensor` result, or None for other data."""
    if not data.startswith(b"\x08") or data[2:3] != b"\x12":  # The field tags of dtype and shape.
        return None
    try:
        proto = TensorProto.FromString(data)
        return tf.TensorSpec(proto.tensor_shape, proto.dtype)
    except DecodeError, TypeError, ValueError:
        return None
