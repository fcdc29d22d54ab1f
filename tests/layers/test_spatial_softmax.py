import numpy as np

from t2r.layers import SpatialSoftmax


def test_spatial_softmax_returns_peak_coordinates():
    feature_maps = np.zeros((1, 3, 5, 2), np.float32)
    feature_maps[0, 0, 4, 0] = feature_maps[0, 2, 1, 1] = 100
    np.testing.assert_allclose(SpatialSoftmax()(feature_maps), [[1, -1, -0.5, 1]], atol=1e-6)
