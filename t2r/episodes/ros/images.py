"""Converts sensor_msgs/Image and sensor_msgs/CompressedImage to pixels or to image files."""

import io
import re
import struct

import numpy as np
from PIL import Image

from t2r.episodes.limits import validate_step_shape
from t2r.episodes.ros.bag import Message
from t2r.records.byte_formats import read_image_header

_NAMED_ENCODING = re.compile(r"(mono|rgba?|bgra?)(8|16)")
_OPENCV_ENCODING = re.compile(r"(8|16|32|64)([USF])C([1-4])")
_OPENCV_KINDS = {"U": "u", "S": "i", "F": "f"}
_DEPTH_HEADER = struct.Struct("<iff")  # The codec, and two parameters of the inverse depth.


def convert_raw_image(message: Message) -> np.ndarray:
    """Returns (height, width, channels). A color image is RGB, without its alpha channel."""
    encoding = message.encoding
    channel_indices: slice = slice(None)
    if match := _NAMED_ENCODING.fullmatch(encoding):
        kind, bits, channel_count = "u", int(match[2]), 1 if match[1] == "mono" else len(match[1])
        channel_indices = slice(2, None, -1) if encoding.startswith("bgr") else slice(3)
    elif match := _OPENCV_ENCODING.fullmatch(encoding):
        kind, bits, channel_count = _OPENCV_KINDS[match[2]], int(match[1]), int(match[3])
    else:
        raise ValueError(f"the image encoding '{encoding}' is not supported")
    dtype = np.dtype(f"{'>' if message.is_bigendian else '<'}{kind}{bits // 8}")
    shape = message.height, message.width, channel_count
    validate_step_shape(shape)
    row_bytes = message.width * channel_count * dtype.itemsize
    if message.step < row_bytes or len(message.data) != message.height * message.step:
        raise ValueError(
            f"a {encoding} image of {shape[:2]} with step {message.step} has "
            f"{len(message.data):,} bytes"
        )
    rows = message.data.reshape(message.height, message.step)[:, :row_bytes]
    pixels = np.ascontiguousarray(rows).view(dtype).reshape(shape)
    return pixels[..., channel_indices].astype(dtype.newbyteorder("="))


def convert_compressed_image(message: Message) -> np.ndarray:
    """Returns a JPEG or PNG file as a scalar, or pixels if the file alone would be wrong."""
    data = message.data.tobytes()
    is_depth = "compressedDepth" in message.format
    content = data[_DEPTH_HEADER.size :] if is_depth else data
    if (header := read_image_header(content)) is None:
        raise ValueError(f"an image of the format '{message.format}' is neither JPEG nor PNG")
    validate_step_shape(header.shape)
    if is_depth and message.format.startswith("32F"):
        _, scale, offset = _DEPTH_HEADER.unpack_from(data)
        inverse_depth = np.asarray(Image.open(io.BytesIO(content)), np.float32)[..., None]
        return scale / (np.where(inverse_depth > 0, inverse_depth, np.nan) - offset)
    if "compressed rgb" in message.format:  # OpenCV encoded RGB pixels as if they were BGR.
        if header.bits != 8:
            raise ValueError(f"the image format '{message.format}' is not supported")
        return np.asarray(Image.open(io.BytesIO(content)).convert("RGB"))[..., ::-1]
    return np.array(content, object)
