"""Chooses how records store the steps of an episode."""

import tensorflow as tf

from t2r.episodes.columns import is_image_shape
from t2r.specs import ExtendedTensorSpec

_MAX_LIST_LENGTH = 1024  # Longer rows of integers are smaller as raw bytes.


def create_sequence_spec(
    step_spec: ExtendedTensorSpec, image_format: str = "png"
) -> ExtendedTensorSpec:
    """Returns the spec with which a SequenceExample stores a sequence of steps.

    Args:
        step_spec: The spec of one step. Its `data_format` is kept, if it has one.
        image_format: The encoding of uint8 RGB images: 'png', or 'jpeg', which is lossy. All other
            values are stored losslessly.
    """
    data_format = step_spec.data_format or _choose_data_format(step_spec, image_format)
    return step_spec.from_spec(step_spec, is_sequence=True, data_format=data_format)


def _choose_data_format(spec: ExtendedTensorSpec, image_format: str) -> str | None:
    if is_image_shape(spec) and spec.dtype in (tf.uint8, tf.uint16):
        is_rgb = spec.dtype == tf.uint8 and spec.shape[-1] == 3
        return image_format if is_rgb else "png"
    if spec.dtype in (tf.string, tf.float32):
        return None
    is_lossy_as_list = spec.dtype in (tf.float64, tf.uint64) or spec.dtype.is_complex
    return "raw" if is_lossy_as_list or spec.shape.num_elements() > _MAX_LIST_LENGTH else None
