"""Experience replay: collectors append episodes to a directory, and training samples from it."""

from t2r.data.replay.buffer import ReplayBuffer
from t2r.data.replay.episode_log import EpisodeLog
from t2r.data.replay.input_generator import IMPORTANCE_WEIGHT, ReplayInputGenerator

__all__ = ["IMPORTANCE_WEIGHT", "EpisodeLog", "ReplayBuffer", "ReplayInputGenerator"]
