"""Spec-driven training for robot perception and control."""

import os

from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.onednn import enable_onednn
from t2r.version import __version__

__all__ = ["ModeKeys", "T2RError", "__version__"]

enable_onednn()
# TensorFlow would reserve all GPU memory with its first tensor, and leave none to the JAX executor.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
