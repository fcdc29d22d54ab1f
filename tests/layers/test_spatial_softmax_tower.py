import numpy as np
import pytest
import tensorflow as tf

from t2r.errors import T2RError
from t2r.layers import SpatialSoftmaxTower
from t2r.training.executors.cpu_tuning import split_tower_batches

IMAGES = np.random.default_rng(0).integers(0, 256, (32, 64, 64, 3), np.uint8)


@pytest.fixture(scope="module")
def tower():
    return SpatialSoftmaxTower()


@pytest.fixture(scope="module")
def keypoints(tower):
    return tf.concat([tower(IMAGES[:15]), tower(IMAGES[15:])], 0)


def test_tower_has_documented_architecture(tower, keypoints):
    assert keypoints.shape == (32, 64)
    assert tower.count_params() == 27 * 32 + 4 * 9 * 32 * 32 + 32 * 32 + 6 * 64


@pytest.mark.parametrize("images", [IMAGES, np.float32(IMAGES / 255)], ids=["uint8", "float32"])
def test_tower_output_is_unchanged_by_batch_splitting(tower, keypoints, images):
    with split_tower_batches([tower]):
        np.testing.assert_allclose(tower(images), keypoints, rtol=2e-3, atol=1e-3)


def test_tower_output_depends_on_image_of_minimum_size():
    assert not np.allclose(*SpatialSoftmaxTower()(IMAGES[:2, :35, :35]))


def test_tower_rejects_image_below_minimum_size():
    with pytest.raises(T2RError, match="at least 35x35, got 32x32"):
        SpatialSoftmaxTower()(IMAGES[:2, :32, :32])
