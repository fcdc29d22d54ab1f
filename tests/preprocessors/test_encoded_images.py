import numpy as np
import pytest
import tensorflow as tf

from t2r.preprocessors.encoded_images import crop_and_downscale


@pytest.mark.parametrize("for_serving", [False, True])
@pytest.mark.parametrize("ratio", [2, 8])
def test_crop_and_downscale_averages_blocks(ratio, for_serving):
    frames = np.random.default_rng(0).integers(256, size=(2, 16, 24, 3), dtype=np.uint8)
    expected = frames.reshape(2, 16 // ratio, ratio, -1, ratio, 3).mean((2, 4)).round()
    actual = crop_and_downscale(tf.constant(frames), None, ratio, for_serving)
    np.testing.assert_array_equal(actual, expected)
