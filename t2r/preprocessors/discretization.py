"""Binning by statistics of the training data."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import override

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError, require_positive
from t2r.preprocessors.fitted_preprocessor import FittedPreprocessor
from t2r.specs import ExtendedTensorSpec


@gin.configurable
@dataclass(eq=False, repr=False)
class Discretize(FittedPreprocessor):
    """Converts floats to bin indices. Postprocessing converts indices to bin centers.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
        keys: The keys or paths of features or labels that the model declares as integers.
        bins: The number of bins. Values outside the training range fall into the outermost bins.
        method: 'uniform' gives bins of equal width, and 'quantile' bins of equal frequency.

    Raises:
        T2RError: An argument is invalid, or an entry of `keys` matches no integer spec that can
            represent `bins - 1`.
    """

    keys: InitVar[Sequence[str]] = gin.REQUIRED
    bins: int = 256
    method: str = "uniform"

    def __post_init__(self, keys: Sequence[str]) -> None:
        require_positive(bins=self.bins)
        if self.method not in ("uniform", "quantile"):
            raise T2RError(f"method must be 'uniform' or 'quantile', got {self.method!r}.")
        super().__post_init__(keys)

    @override
    def _is_supported(self, spec: ExtendedTensorSpec) -> bool:
        return spec.dtype.is_integer and spec.dtype.max >= self.bins - 1

    @override
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        inner_edges = tf.constant(self._compute_edges_and_centers(path)[2:-1:2].T, tf.float32)
        columns = tf.transpose(tf.reshape(values, [-1, inner_edges.shape[0]]))
        indices = tf.transpose(tf.searchsorted(inner_edges, columns, side="right"))
        return tf.ensure_shape(tf.reshape(indices, tf.shape(values)), values.shape)

    @override
    def _restore_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        if not values.dtype.is_integer:
            raise T2RError(f"Expected integer bin indices for '{path}', got {values.dtype.name}.")
        centers = self._compute_edges_and_centers(path)[1::2].T
        indices = tf.clip_by_value(tf.cast(values, tf.int32), 0, self.bins - 1)
        row_starts = tf.range(len(centers)) * self.bins
        return tf.gather(tf.constant(centers.ravel(), tf.float32), row_starts + indices)

    def _compute_edges_and_centers(self, path: str) -> np.ndarray:
        """Returns alternating bin edges and centers, with the shape (2 * bins + 1, dimensions)."""
        statistics = self.get_statistics(path)
        ranks = np.linspace(0, 1, 2 * self.bins + 1)
        if self.method == "quantile":
            return statistics.estimate_quantiles(ranks)
        return statistics.min + ranks[:, None] * (statistics.max - statistics.min)
