"""Reads recorded episodes in any format. `EpisodeReader` explains how to add a format."""

from t2r.episodes.columns import is_image_shape
from t2r.episodes.formats import FORMATS, EpisodeFormat, is_episodic, open_episodes
from t2r.episodes.reader import Dimensions, Episode, EpisodeFile, EpisodeReader, IndexedReader
from t2r.episodes.selection import Selection
from t2r.episodes.sequence_specs import create_sequence_spec
from t2r.episodes.shards import ShardedReader
from t2r.episodes.step_arrays import repeat_for_steps, split_into_episodes

__all__ = [
    "FORMATS",
    "Dimensions",
    "Episode",
    "EpisodeFile",
    "EpisodeFormat",
    "EpisodeReader",
    "IndexedReader",
    "Selection",
    "ShardedReader",
    "create_sequence_spec",
    "is_episodic",
    "is_image_shape",
    "open_episodes",
    "repeat_for_steps",
    "split_into_episodes",
]
