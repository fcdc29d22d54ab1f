"""Sequential composition of preprocessors."""

import itertools
from collections.abc import Callable, Sequence
from typing import Self, override

from t2r.errors import T2RError, raise_problems
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import (
    AbstractPreprocessor,
    Batch,
    Labels,
    SpecificationFn,
    join_specs,
)
from t2r.preprocessors.composite_preprocessor import CompositePreprocessor
from t2r.specs import TensorSpecStruct
from t2r.specs.transforms import add_auxiliary_specs
from t2r.specs.validation import find_mismatches

PreprocessorFactory = Callable[[SpecificationFn, SpecificationFn], AbstractPreprocessor]


class ChainedPreprocessor(CompositePreprocessor):
    """Applies preprocessors in order.

    Args:
        preprocessors: At least one preprocessor.

    Raises:
        T2RError: The out-specs of a preprocessor do not match the in-specs of the next one.
    """

    def __init__(self, preprocessors: Sequence[AbstractPreprocessor]) -> None:
        if not preprocessors:
            raise T2RError("ChainedPreprocessor requires at least one preprocessor, got none.")
        super().__init__(preprocessors)
        for producer, consumer in itertools.pairwise(preprocessors):
            in_fns = consumer.get_in_feature_specification, consumer.get_in_label_specification
            validate_compatibility(producer, *in_fns, consumer)

    @classmethod
    def from_factories(
        cls,
        factories: Sequence[PreprocessorFactory],
        feature_specification_fn: SpecificationFn,
        label_specification_fn: SpecificationFn,
    ) -> Self:
        """Builds a chain backwards, so that each step outputs the in-specs of the next step.

        Args:
            factories: Preprocessor classes, or other callables that take the two spec functions.
            feature_specification_fn: Takes a mode and returns the model's feature specs.
            label_specification_fn: Takes a mode and returns the model's label specs.
        """
        steps: list[AbstractPreprocessor] = []
        for factory in reversed(factories):
            steps.insert(0, factory(feature_specification_fn, label_specification_fn))
            feature_specification_fn = steps[0].get_in_feature_specification
            label_specification_fn = steps[0].get_in_label_specification
        return cls(steps)

    @override
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.children[0].get_in_feature_specification(mode)

    @override
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.children[0].get_in_label_specification(mode)

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        for child in self.children:
            features, labels = child.preprocess(features, labels, mode)
        return features, labels


def validate_compatibility(
    producer: AbstractPreprocessor,
    feature_specification_fn: SpecificationFn,
    label_specification_fn: SpecificationFn,
    consumer: object,
) -> None:
    """Raises a T2RError unless `producer` outputs the specs of `consumer` in every mode."""
    for mode in ModeKeys:
        expected_specs = join_specs(feature_specification_fn, label_specification_fn, mode)
        raise_problems(
            f"The out-specs of {type(producer).__name__} do not match the specs that "
            f"{type(consumer).__name__} requires in mode '{mode}'",
            find_mismatches(expected_specs, add_auxiliary_specs(producer.get_out_specs(mode))),
        )
