"""File systems and file formats, without TensorFlow."""
