"""Records the range of the training actions, in the units in which an export returns them."""

from typing import override

import numpy as np
import tensorflow as tf

from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor
from t2r.preprocessors.chained_preprocessor import ChainedPreprocessor
from t2r.preprocessors.fitted_preprocessor import FittedPreprocessor
from t2r.preprocessors.float64_ops import replace_dimensions
from t2r.specs import ExtendedTensorSpec


class ActionRange(FittedPreprocessor):
    """Changes no input. Postprocessing sets each constant action dimension to its exact value.

    `keys` is the path of the action label.
    """

    has_optional_statistics = True
    rescaled_paths = ()

    @property
    @override
    def policy_settings(self) -> dict[str, object]:
        """`action_range`, with `low` and `high` of each dimension, once statistics are fitted."""
        if (statistics := self.statistics.get(self.statistics_paths[0])) is None:
            return {}
        return {"action_range": {"low": statistics.min.tolist(), "high": statistics.max.tolist()}}

    @override
    def _is_supported(self, spec: ExtendedTensorSpec) -> bool:
        return spec.dtype != tf.string

    @override
    def _get_input_dtype(self, path: str, spec: ExtendedTensorSpec) -> tf.DType:
        return spec.dtype

    @override
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        return values

    @override
    def _restore_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        if path in self.omitted_paths:
            return values
        statistics = self.get_statistics(path)
        is_constant = statistics.min == statistics.max
        if not is_constant.any():
            return values
        if (statistics.min.astype(np.float32) != statistics.min)[is_constant].any():
            values = tf.cast(values, tf.float64)
        return replace_dimensions(values, is_constant, statistics.min)


def insert_action_range(chain: AbstractPreprocessor, action_key: str) -> AbstractPreprocessor:
    """Returns `chain` with an ActionRange before the first step that postprocesses the action.

    The actions that enter that step have the units of the export's output. `chain` is returned
    unchanged if no step postprocesses the action, or if that step computes it from other labels.
    """
    path = f"labels/{action_key}"
    for index, step in enumerate(chain.children):
        accessed_paths = step.get_accessed_paths()
        has_postprocess = type(step).postprocess is not AbstractPreprocessor.postprocess
        if not has_postprocess or (accessed_paths is not None and path not in accessed_paths):
            continue
        if path not in step.get_in_specs(ModeKeys.TRAIN):
            break
        range_step = ActionRange(
            step.get_in_feature_specification, step.get_in_label_specification, [path]
        )
        return ChainedPreprocessor([*chain.children[:index], range_step, *chain.children[index:]])
    return chain
