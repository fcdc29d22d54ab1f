"""A mergeable quantile sketch of one dimension.

fastdigest compresses the values into centroids. The stored form and the interpolation between
centroids are implemented here, so that no library release can change a model's normalization.
"""

import base64
from typing import Self

import fastdigest
import numpy as np
from numpy.typing import ArrayLike

_MAX_CENTROIDS = 300
_STORED_DTYPE = "<f8"


class QuantileSketch:
    """A t-digest, which unlike randomized sketches gives the same quantiles in every run.

    Args:
        centroids: Initial rows of (mean, weight). They are kept exactly, without compression.
    """

    def __init__(self, centroids: ArrayLike = ()) -> None:
        self._initial_centroids = np.reshape(centroids, (-1, 2))
        self._digest = fastdigest.TDigest(_MAX_CENTROIDS)

    def add_values(self, values: np.ndarray) -> None:
        """Adds a vector of finite values."""
        self._digest.batch_update(values.tolist())

    def merge(self, other: QuantileSketch) -> None:
        """Adds the values that `other` summarizes."""
        means, weights = other._get_centroids().T.tolist()
        self._digest.batch_update(means, weights)

    def estimate_quantiles(self, ranks: ArrayLike, minimum: float, maximum: float) -> np.ndarray:
        """Returns the values at `ranks` in [0, 1], given the exact range of the data."""
        means, weights = self._get_centroids().T
        center_ranks = (np.cumsum(weights) - weights / 2) / weights.sum()
        values = np.r_[minimum, np.clip(means, minimum, maximum), maximum]
        return np.interp(np.asarray(ranks, float), np.r_[0, center_ranks, 1], values)

    def encode(self) -> str:
        """Returns the base64 of the (mean, weight) rows, as little-endian float64."""
        return base64.b64encode(self._get_centroids().astype(_STORED_DTYPE).tobytes()).decode()

    @classmethod
    def decode(cls, text: str) -> Self:
        """Inverts `encode`."""
        values = np.frombuffer(base64.b64decode(text, validate=True), _STORED_DTYPE)
        if not values.size or values.size % 2:
            raise ValueError(f"expected (mean, weight) rows in a sketch, got {values.size} values")
        return cls(values)

    def _get_centroids(self) -> np.ndarray:
        digest_centroids = np.reshape(self._digest.centroids, (-1, 2))
        centroids = np.concatenate([self._initial_centroids, digest_centroids])
        return centroids[np.argsort(centroids[:, 0], kind="stable")]
