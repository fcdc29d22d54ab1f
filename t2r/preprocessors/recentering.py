"""Converts float64 data to float32 without losing variation that is small relative to its mean."""

from typing import override

import numpy as np
import tensorflow as tf

from t2r.preprocessors import float64_ops
from t2r.preprocessors.abstract_preprocessor import OffsetFn
from t2r.preprocessors.fitted_preprocessor import FittedPreprocessor
from t2r.specs import ExtendedTensorSpec

# At this ratio of mean to standard deviation, float32 resolves about 1e-4 standard deviations.
_MAX_MEAN_TO_STD_RATIO = 1024
_MIN_STD = 1e-12


class Recenter(FittedPreprocessor):
    """Reads float64, subtracts the mean where float32 would round the data, and outputs float32.

    Postprocessing returns float64 for a label with any such dimension. A path without statistics
    is read as float32 and left unchanged.
    """

    has_optional_statistics = True

    def get_offset(self, path: str) -> np.ndarray | None:
        """Returns the offset subtracted from each dimension of `path`, or None if all are 0."""
        if path not in self.statistics_paths or path in self.omitted_paths:
            return None
        statistics = self.get_statistics(path)
        std = np.where(statistics.min < statistics.max, np.clip(statistics.std, _MIN_STD, 1), 1)
        needs_offset = np.abs(statistics.mean) > _MAX_MEAN_TO_STD_RATIO * std
        return np.where(needs_offset, statistics.mean, 0) if needs_offset.any() else None

    @override
    def propagate_offsets(self, get_offset: OffsetFn | None = None) -> OffsetFn:
        return self.get_offset

    @override
    def _is_supported(self, spec: ExtendedTensorSpec) -> bool:
        return spec.dtype == tf.float32

    @override
    def _get_input_dtype(self, path: str, spec: ExtendedTensorSpec) -> tf.DType:
        return spec.dtype if path in self.omitted_paths else tf.float64

    @override
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        offset = self.get_offset(path)
        return values if offset is None else float64_ops.subtract_offset(values, offset)

    @override
    def _restore_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        offset = self.get_offset(path)
        return values if offset is None else float64_ops.add_offset(values, offset)
