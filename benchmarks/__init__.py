"""Runs t2r and its peers side by side. See docs/performance.md."""

from t2r.onednn import enable_onednn

enable_onednn()  # Every subject's process inherits the setting, so TensorFlow peers get it too.
