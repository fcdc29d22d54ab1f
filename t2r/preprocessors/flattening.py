"""Flattens observations of any shape into vectors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import override

import tensorflow as tf

from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.specs import TensorSpecStruct


@dataclass(eq=False, repr=False, kw_only=True)
class FlattenSteps(SpecTransformationPreprocessor):
    """Flattens each time step of selected features into the last axis that the model declares.

    Args:
        shapes: The stored shape of one time step, by feature key.
    """

    shapes: Mapping[str, Sequence[int]]

    is_example_wise = True
    _accepts_deferred = True

    @override
    def get_accessed_paths(self) -> set[str]:
        return {f"features/{key}" for key in self.shapes}

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key, shape in self.shapes.items():
            self.update_spec(specs, key, shape=[*specs[key].shape[:-1], *shape])
        return specs

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        specs = self.get_out_feature_specification(mode)
        for key in self.shapes:
            features[key] = tf.reshape(features[key], [-1, *specs[key].shape])
        return features, labels
