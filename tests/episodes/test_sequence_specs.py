import pytest
import tensorflow as tf

from t2r.episodes import create_sequence_spec
from t2r.specs import ExtendedTensorSpec as Spec


@pytest.mark.parametrize(
    ("step_spec", "expected_format"),
    [
        (Spec((8, 8, 3), tf.uint8), "jpeg"),
        (Spec((8, 8, 1), tf.uint16), "png"),
        (Spec(3, tf.float64), "raw"),
        (Spec(1025, tf.int32), "raw"),
        (Spec(1024, tf.int32), None),
        (Spec(2000, tf.float32), None),
    ],
)
def test_only_rgb_images_use_a_lossy_format(step_spec, expected_format):
    spec = create_sequence_spec(step_spec, "jpeg")
    assert (spec.is_sequence, spec.data_format) == (True, expected_format)
