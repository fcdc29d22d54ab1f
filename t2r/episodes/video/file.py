"""Reads frames from one video file, on any number of threads."""

import numpy as np

from t2r.episodes.cache import READ_CACHE
from t2r.episodes.video.decoder import DECODER_POOL, Decoder
from t2r.episodes.video.frame_index import FrameIndex, read_frame_index
from t2r.errors import wrap_errors

_MIN_THREADED_FRAMES = 16


class VideoFile:
    """A handle to a video. Its index and its open decoders are in bounded, process-wide caches.

    Every error is a T2RError that names the file.

    Args:
        path: An MP4 or Matroska file.
    """

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def index(self) -> FrameIndex:
        """The times and the format of the frames."""
        return READ_CACHE.get(self._read_index)

    def read_frames(self, positions: np.ndarray, as_rgb: bool = True) -> np.ndarray:
        """Returns frames as uint8 (count, height, width, 3).

        Args:
            positions: Indices into `index.times`. Non-decreasing positions are the fastest.
            as_rgb: If False, the result is the unconverted first plane of a video with more than
                8 bits per value, as uint16 (count, height, width, 1).
        """
        index = self.index
        channel_count, dtype = (3, np.uint8) if as_rgb else (1, np.uint16)
        frames = np.empty((len(positions), *index.size, channel_count), dtype)
        if not len(positions):
            return frames
        is_threaded = len(positions) >= _MIN_THREADED_FRAMES
        with wrap_errors(self.path):
            decoder = None if is_threaded else DECODER_POOL.acquire(self, index, positions[0])
            decoder = decoder or Decoder(self.path, is_threaded)
            for position, output in zip(positions.tolist(), frames, strict=True):
                decoder.copy_pixels(decoder.decode_frame(index, position), output)
        if is_threaded:  # Idle threads would accumulate, and would not survive a fork.
            decoder.close()
        else:
            DECODER_POOL.release(self, decoder)
        return frames

    def _read_index(self) -> FrameIndex:
        with wrap_errors(self.path):
            decoder = Decoder(self.path)
            index = read_frame_index(decoder.container, decoder.stream)
        DECODER_POOL.release(self, decoder)
        return index
