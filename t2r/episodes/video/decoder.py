"""Decodes frames by position, and keeps open decoders for later reads."""

import os
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from t2r.episodes.paths import open_source
from t2r.episodes.video.frame_index import FrameIndex
from t2r.errors import import_extra

if TYPE_CHECKING:
    from av import VideoFrame

_MAX_SEEK_RETRIES = 3


class Decoder:
    """An open video file and its decoding state. One thread uses it at a time.

    Args:
        path: An MP4 or Matroska file.
        is_threaded: Whether to decode on several threads. That speeds up long reads, but each
            seek discards the frames that the threads decoded in advance.

    Attributes:
        close: Closes the file. It also runs when the decoder is garbage collected.
    """

    def __init__(self, path: str, is_threaded: bool = False) -> None:
        self._av = import_extra("av", "video", "Reading video")
        # Without the whitelist, a playlist could make FFmpeg open other files or hosts.
        options = {"format_whitelist": "mov,matroska"}
        self.container = self._av.open(open_source(path), "r", container_options=options)
        self.close = weakref.finalize(self, self.container.close)
        self.close.atexit = False  # A daemon thread may still be decoding at exit.
        if not self.container.streams.video or not self.container.streams.video[0].codec_context:
            raise ValueError("it has no video stream with a supported codec")
        self.stream = self.container.streams.video[0]
        self._codec = self.stream.codec_context
        self._codec.thread_type = "AUTO"
        self._codec.thread_count = 0 if is_threaded else 1
        self.pixel_count = self._codec.height * self._codec.width
        self._reformatter = self._av.video.reformatter.VideoReformatter()
        self._packets: Iterator = iter(())
        self._pending_frames: list[VideoFrame] = []
        self._frame: VideoFrame | None = None
        self._position: int | None = None

    def can_continue(self, index: FrameIndex, position: int) -> bool:
        """Returns whether decoding on to `position` takes no more frames than a seek would."""
        if self._position is None:
            return False
        return index.find_key_position(position) - 1 <= self._position <= position

    def decode_frame(self, index: FrameIndex, position: int) -> VideoFrame:
        """Returns the frame at `position`. Raises ValueError if the decoder does not output it."""
        pts = int(index.pts[position])
        if not self.can_continue(index, position):
            self._seek(pts)
        frame = self._decode_until(pts)
        start_position = position
        # In an open GOP, the frames just before a key frame depend on the previous GOP.
        for _ in range(_MAX_SEEK_RETRIES):
            if frame is None:
                start_position = max(index.find_key_position(start_position) - 1, 0)
                self._seek(int(index.pts[start_position]))
                frame = self._decode_until(pts)
        if frame is None:
            raise ValueError(f"frame {position} is corrupt")
        self._position = position
        return frame

    def copy_pixels(self, frame: VideoFrame, output: np.ndarray) -> None:
        """Writes `frame` to `output`: as RGB if that is uint8, and otherwise its first plane."""
        height, width = output.shape[:2]
        if (frame.height, frame.width) != (height, width):
            raise ValueError(f"a frame is {frame.height}x{frame.width}, not {height}x{width}")
        if output.dtype == np.uint8:
            output[...] = self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        else:
            dtype = ">u2" if frame.format.is_big_endian else "<u2"
            plane = np.frombuffer(memoryview(frame.planes[0]), dtype).reshape(height, -1)
            output[..., 0] = plane[:, :width]

    def _seek(self, pts: int) -> None:
        self.container.seek(pts, stream=self.stream)
        self._packets = self.container.demux(self.stream)
        self._pending_frames = []
        self._frame = None

    def _decode_until(self, pts: int) -> VideoFrame | None:
        """Returns the frame at `pts`, or None if the decoder skips it or the stream ends."""
        while self._frame is None or (self._frame.pts or 0) < pts:
            if self._pending_frames:
                self._frame = self._pending_frames.pop(0)
            elif (packet := next(self._packets, None)) is None:
                return None
            else:
                # In other codecs, higher temporal layers may depend on a non-reference frame.
                if self._codec.name == "h264":
                    is_needed = packet.pts is None or packet.pts >= pts
                    self._codec.skip_frame = "DEFAULT" if is_needed else "NONREF"
                self._pending_frames = packet.decode()
        return self._frame if self._frame.pts == pts else None


class DecoderPool:
    """The idle decoders of a process. It is thread-safe, and closes the least recently used.

    Args:
        max_decoders: Limits the number of open files.
        max_pixels: Limits the sum of the frame sizes, to which the memory use is proportional.
    """

    def __init__(self, max_decoders: int, max_pixels: int) -> None:
        self._max_decoders = max_decoders
        self._max_pixels = max_pixels
        self.clear()

    def clear(self) -> None:
        """Closes all idle decoders. A forked process must not use its parent's file offsets."""
        self._lock = threading.Lock()
        self._entries: list[tuple[object, Decoder]] = []

    def acquire(self, owner: object, index: FrameIndex, position: int) -> Decoder | None:
        """Removes and returns a decoder of `owner`, if possible one that needs no seek."""
        with self._lock:
            entries = [entry for entry in self._entries if entry[0] is owner]
            if not entries:
                return None
            entry = max(entries, key=lambda entry: entry[1].can_continue(index, position))
            self._entries.remove(entry)
            return entry[1]

    def release(self, owner: object, decoder: Decoder) -> None:
        """Adds an idle decoder."""
        with self._lock:
            self._entries.append((owner, decoder))
            while (
                len(self._entries) > self._max_decoders
                or sum(entry[1].pixel_count for entry in self._entries) > self._max_pixels
            ):
                self._entries.pop(0)[1].close()


DECODER_POOL = DecoderPool(max_decoders=64, max_pixels=64 * 480 * 640)
os.register_at_fork(after_in_child=DECODER_POOL.clear)
