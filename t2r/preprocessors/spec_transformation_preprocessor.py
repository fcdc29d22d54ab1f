"""The base class for preprocessors whose in-specs differ from the model's in a few entries."""

from typing import Any, override

from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, flatten_specs


class SpecTransformationPreprocessor(AbstractPreprocessor):
    """Outputs the model's specs, and derives its in-specs by editing a copy of them.

    A subclass implements `_preprocess_fn`. It overrides `_transform_in_feature_specification` or
    `_transform_in_label_specification` if the stored data differs from the model's specs.

    Args:
        model_feature_specification_fn: Takes a mode and returns the model's feature specs.
        model_label_specification_fn: Takes a mode and returns the model's label specs.
    """

    @override
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = self.get_out_feature_specification(mode)
        return flatten_specs(self._transform_in_feature_specification(specs) or specs)

    @override
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        specs = self.get_out_label_specification(mode)
        return flatten_specs(self._transform_in_label_specification(specs) or specs)

    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        """Returns the feature in-specs. `specs` is a mutable copy of the model's feature specs."""
        return specs

    def _transform_in_label_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        """Returns the label in-specs. `specs` is a mutable copy of the model's label specs."""
        return specs

    def update_spec(self, specs: TensorSpecStruct, key: str, **changes: Any) -> TensorSpecStruct:
        """Replaces fields of one spec, in place.

        Args:
            specs: The argument of a `_transform_in_*_specification` method.
            key: The key of the spec to replace.
            **changes: New values for ExtendedTensorSpec fields, such as `dtype=tf.int64`.

        Returns:
            `specs`.
        """
        specs[key] = ExtendedTensorSpec.from_spec(specs[key], **changes)
        return specs
