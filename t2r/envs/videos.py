"""Saves frames as a GIF or an MP4."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from t2r.errors import T2RError, import_extra
from t2r.io.filesystem import PathLike


def validate_video_path(path: PathLike) -> None:
    """Raises a T2RError if `save_video` could not write the format of `path`."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".gif", ".mp4"):
        raise T2RError(f"video must end in .gif or .mp4, got {path}.")
    if suffix == ".mp4":
        import_extra("av", "video", "Writing MP4")


def save_video(frames: Sequence[np.ndarray], path: PathLike, fps: float) -> None:
    """Writes RGB `frames` in the format that the suffix of `path` selects."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".gif":
        first_image, *other_images = map(Image.fromarray, frames)
        first_image.save(
            path, save_all=True, append_images=other_images, duration=1000 / fps, loop=0
        )
        return
    import av

    height, width = (size // 2 * 2 for size in frames[0].shape[:2])  # H.264 needs even sizes.
    with av.open(str(path), "w") as container:
        stream = container.add_stream("h264", round(fps), width=width, height=height)
        for frame in frames:
            pixels = np.ascontiguousarray(frame[:height, :width])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
