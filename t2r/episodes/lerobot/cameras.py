"""Converts the stored images and video frames of LeRobot, including depth maps."""

import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from t2r.episodes.limits import validate_step_shape
from t2r.episodes.paths import reject_lfs_pointer
from t2r.episodes.video import VideoFile
from t2r.errors import wrap_errors
from t2r.io import filesystem

_NATIVE_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG")  # The input pipeline decodes JPEG and PNG.
_PILLOW_FORMATS = ("TIFF", "WEBP", "BMP", "JPEG", "PNG")
_DEPTH_BITS = 12
_DEFAULT_QUANTIZATION = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
_MILLIMETERS_PER_METER = 1000


def read_video_frames(
    file: VideoFile, positions: np.ndarray, settings: Mapping[str, Any]
) -> np.ndarray:
    """Returns RGB frames or, for a depth map, one channel of uint16 millimeters.

    Args:
        file: The video.
        positions: The indices of the frames.
        settings: The result of `get_media_settings`.

    Raises:
        ValueError: A depth video's bit depth does not match its quantization.
    """
    if not settings.get("is_depth_map"):
        return file.read_frames(positions)
    bit_depth = file.index.bit_depth
    if bit_depth == _DEPTH_BITS:
        parameters = [settings.get(name, value) for name, value in _DEFAULT_QUANTIZATION.items()]
        return _compute_depth_table(*parameters).take(file.read_frames(positions, as_rgb=False))
    # Before LeRobot quantized depth, the flag marked 8-bit renderings and raw 16-bit values.
    if bit_depth in (8, 16) and settings.keys().isdisjoint(_DEFAULT_QUANTIZATION):
        return file.read_frames(positions, as_rgb=bit_depth == 8)
    raise ValueError(f"{file.path} has {bit_depth} bits per value, but quantized depth has 12")


def is_in_millimeters(settings: Mapping[str, Any], dtype: str) -> bool:
    """Returns whether an 'image' or 'video' feature is a depth map whose unit is known."""
    unit_setting = "depth_max" if dtype == "video" else "depth_unit"
    return bool(settings.get("is_depth_map")) and unit_setting in settings


def convert_images(cells: Sequence[Any], directory: str, settings: Mapping[str, Any]) -> np.ndarray:
    """Returns JPEG and PNG files as bytes, and other formats as (count, height, width, channels).

    Args:
        cells: For each step, a dict with 'bytes' or 'path', or one of those two values.
        directory: The dataset, which contains the images that are stored by path.
        settings: The result of `get_media_settings`. Depth in meters becomes float32 millimeters.
    """
    files = [_read_image_file(cell, directory) for cell in cells]
    is_in_meters = settings.get("is_depth_map") and settings.get("depth_unit") == "m"
    if not is_in_meters and all(not file or file.startswith(_NATIVE_SIGNATURES) for file in files):
        return np.array(files, object)
    pixels = np.stack([_decode_image(file) for file in files])
    return pixels * np.float32(_MILLIMETERS_PER_METER) if is_in_meters else pixels


def _compute_depth_table(minimum: float, maximum: float, shift: float, use_log: bool) -> np.ndarray:
    """Returns the millimeters of each code. The codes are uniform in depth or in its logarithm."""
    if not (-shift if use_log else -math.inf) < minimum < maximum < math.inf:
        raise ValueError(
            f"info.json has an invalid quantization: depth_min={minimum}, depth_max={maximum}, "
            f"shift={shift}"
        )
    if use_log:
        meters = np.geomspace(minimum + shift, maximum + shift, 2**_DEPTH_BITS) - shift
    else:
        meters = np.linspace(minimum, maximum, 2**_DEPTH_BITS)
    millimeters = np.rint(meters * _MILLIMETERS_PER_METER).clip(min=0)
    return millimeters.astype(np.uint16 if millimeters[-1] < 2**16 else np.float32)


def _read_image_file(cell: Any, directory: str) -> bytes:
    if isinstance(cell, dict):
        cell = cell.get("path") if cell.get("bytes") is None else cell["bytes"]
    if cell is None:
        raise ValueError("an image is null")
    if isinstance(cell, bytes):
        return cell
    # LeRobot records absolute paths in `<dataset>/images`, and the dataset may have been moved.
    relative_path = re.sub(r"^(/|[A-Za-z]:/)(.*/)?(?=images/)", "", cell.replace("\\", "/"))
    path = filesystem.join_contained_path(directory, relative_path)
    with wrap_errors(path):
        reject_lfs_pointer(path)
        return filesystem.read_bytes(path)


def _decode_image(file: bytes) -> np.ndarray:
    try:
        image = Image.open(io.BytesIO(file), formats=_PILLOW_FORMATS)
    except Image.UnidentifiedImageError:
        raise ValueError(f"an image is none of {', '.join(_PILLOW_FORMATS)}") from None
    with image:
        validate_step_shape((*image.size, len(image.getbands())))
        pixels = np.asarray(image.convert("RGB") if image.mode == "P" else image)
    return np.atleast_3d(pixels.astype(pixels.dtype.newbyteorder("="), copy=False))
