"""Random access to the frames of MP4 and Matroska files."""

from t2r.episodes.video.alignment import match_frames
from t2r.episodes.video.file import VideoFile

__all__ = ["VideoFile", "match_frames"]
