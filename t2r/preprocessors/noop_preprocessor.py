"""The default preprocessor."""

from typing import override

import gin

from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.specs import TensorSpecStruct


@gin.configurable
class NoOpPreprocessor(SpecTransformationPreprocessor):
    """Validates batches against the model's specs, and returns them unchanged.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
    """

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        return features, labels

    @property
    @override
    def is_example_wise(self) -> bool:
        return type(self)._preprocess_fn is NoOpPreprocessor._preprocess_fn

    @property
    @override
    def in_specs_owner(self) -> str:
        model = getattr(self.model_feature_specification_fn, "__self__", None)
        return "the model" if model is None else type(model).__name__
