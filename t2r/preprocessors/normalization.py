"""Normalization by statistics of the training data."""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass
from typing import override

import gin
import numpy as np
import tensorflow as tf

from t2r.errors import T2RError
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import OffsetFn
from t2r.preprocessors.fitted_preprocessor import FittedPreprocessor
from t2r.preprocessors.scaling import Scaling
from t2r.specs import ExtendedTensorSpec


@gin.configurable
@dataclass(eq=False, repr=False)
class Normalize(FittedPreprocessor):
    """Shifts and scales each dimension of the last axis by statistics of the training data.

    A near-constant feature is compressed outside its training range. Postprocessing restores a
    constant label exactly.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
        keys: The keys or paths of float features or labels. The default is every float feature
            with fewer than three axes, which excludes images.
        method: 'mean_std' gives mean 0 and standard deviation 1. 'quantile' maps `quantiles` to
            -1 and 1, and compresses a tail that would exceed 10.
        quantiles: The lower and upper rank, in [0, 1], for the method 'quantile'.
        labels: Whether the default `keys` include the float labels, as needed for regression.

    Raises:
        T2RError: An argument is invalid, or an entry of `keys` matches no float spec.
    """

    method: str = "mean_std"
    quantiles: tuple[float, float] = (0.01, 0.99)
    labels: InitVar[bool] = False

    def __post_init__(self, keys: Sequence[str] | None, labels: bool) -> None:
        if self.method not in ("mean_std", "quantile"):
            raise T2RError(f"method must be 'mean_std' or 'quantile', got {self.method!r}.")
        if not 0 <= self.quantiles[0] < self.quantiles[1] <= 1:
            raise T2RError(f"quantiles must be 2 increasing ranks in [0, 1], got {self.quantiles}.")
        self._takes_images = keys is not None  # Checkpoints record this attribute as a setting.
        self.get_offset: OffsetFn | None = None
        self._resolve_keys(keys, include_labels=labels)

    @override
    def propagate_offsets(self, get_offset: OffsetFn | None = None) -> OffsetFn | None:
        """Stores `get_offset`, which gives the original magnitude of recentered features."""
        self.get_offset = get_offset
        return get_offset

    @override
    def _is_supported(self, spec: ExtendedTensorSpec) -> bool:
        return spec.dtype.is_floating and (self._takes_images or spec.shape.rank < 3)

    @override
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        return self._create_scaling(path).normalize(values)

    @override
    def _restore_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        values = values if values.dtype == tf.float64 else tf.cast(values, tf.float32)
        return self._create_scaling(path).denormalize(values, path.startswith("labels/"))

    def _create_scaling(self, path: str) -> Scaling:
        statistics = self.get_statistics(path)
        is_feature = path.startswith("features/")
        offset = np.zeros_like(statistics.mean)
        if is_feature and self.get_offset and (input_offset := self.get_offset(path)) is not None:
            offset[: len(input_offset)] = input_offset  # Intermediate steps may append dimensions.
        ranks = self.quantiles if self.method == "quantile" else None
        dtype = self.get_in_specs(ModeKeys.TRAIN)[path].dtype
        return Scaling.from_statistics(statistics, ranks, dtype, is_feature, offset)
