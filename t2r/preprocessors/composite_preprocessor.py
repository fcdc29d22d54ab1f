"""The base class of chains and wrappers."""

from collections.abc import Mapping, Sequence
from typing import override

import tensorflow as tf

from t2r.preprocessors.abstract_preprocessor import AbstractPreprocessor, OffsetFn
from t2r.specs import TensorSpecStruct


class CompositePreprocessor(AbstractPreprocessor):
    """A preprocessor that runs its `children` in order, and aggregates their properties.

    Its default out-specs are those of the last child.
    """

    _accepts_deferred = True

    def __init__(self, children: Sequence[AbstractPreprocessor]) -> None:
        self.children = tuple(children)
        last_child = self.children[-1]
        self.model_feature_specification_fn = last_child.get_out_feature_specification
        self.model_label_specification_fn = last_child.get_out_label_specification

    @override
    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
        outputs = TensorSpecStruct(outputs)
        for child in reversed(self.children):
            outputs = child.postprocess(outputs)
        return outputs

    @override
    def propagate_offsets(self, get_offset: OffsetFn | None = None) -> OffsetFn | None:
        for child in self.children:
            get_offset = child.propagate_offsets(get_offset)
        return get_offset

    @property
    @override
    def in_specs_owner(self) -> str:
        return self.children[0].in_specs_owner

    @property
    @override
    def is_example_wise(self) -> bool:
        return all(child.is_example_wise for child in self.children)

    @property
    @override
    def rescaled_paths(self) -> list[str]:
        return [path for child in self.children for path in child.rescaled_paths]

    @property
    @override
    def runs_python(self) -> bool:
        return any(child.runs_python for child in self.children)

    @property
    @override
    def is_exportable(self) -> bool:
        return all(child.is_exportable for child in self.children)

    @property
    @override
    def policy_settings(self) -> dict[str, object]:
        return {
            name: value for child in self.children for name, value in child.policy_settings.items()
        }
