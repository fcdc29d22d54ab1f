"""Tensor specs, array validation and key resolution, without TensorFlow."""
