"""Applies a preprocessor for single examples to batches of meta-learning tasks."""

from collections.abc import Iterator, Mapping
from typing import override

import tensorflow as tf

from t2r.graphs.assertions import assert_in_graph
from t2r.modes import UNADAPTED, ModeKeys
from t2r.preprocessors.abstract_preprocessor import (
    AbstractPreprocessor,
    Batch,
    Labels,
    SpecificationFn,
)
from t2r.preprocessors.composite_preprocessor import CompositePreprocessor
from t2r.preprocessors.task_axes import get_examples_per_task, merge_task_axis, split_task_axis
from t2r.specs import TensorSpecStruct, flatten_specs
from t2r.specs.tasks import ExampleGroup, TaskLayout


class MetaPreprocessor(CompositePreprocessor):
    """Applies `base` to the condition examples and then to the inference examples of each task.

    Args:
        base: The preprocessor for single examples.
        num_condition_samples: The number of examples per task that the model adapts to.
        num_inference_samples: The number of examples per task that the loss is computed on. The
            mode PREDICT accepts any number.
        predict_from_any_number: Whether the mode PREDICT accepts any number of condition examples.
    """

    def __init__(
        self,
        base: AbstractPreprocessor,
        num_condition_samples: int,
        num_inference_samples: int,
        predict_from_any_number: bool = False,
    ) -> None:
        super().__init__([base])
        self.model_feature_specification_fn = lambda mode: self.get_out_layout(mode).feature_spec
        self.model_label_specification_fn = lambda mode: self.get_out_layout(mode).label_spec
        self.base = base
        self._example_counts = num_condition_samples, num_inference_samples
        self._predict_from_any_number = predict_from_any_number

    def get_in_layout(self, mode: ModeKeys) -> TaskLayout:
        """Returns the mapping between the in-specs of a task and those of `base`."""
        return self._create_layout(
            self.base.get_in_feature_specification, self.base.get_in_label_specification, mode
        )

    def get_out_layout(self, mode: ModeKeys) -> TaskLayout:
        """Returns the mapping between the out-specs of a task and those of `base`."""
        return self._create_layout(
            self.base.get_out_feature_specification, self.base.get_out_label_specification, mode
        )

    @override
    def get_in_feature_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.get_in_layout(mode).feature_spec

    @override
    def get_in_label_specification(self, mode: ModeKeys) -> TensorSpecStruct:
        return self.get_in_layout(mode).label_spec

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        input_layout, output_layout = self.get_in_layout(mode), self.get_out_layout(mode)
        condition, inference = input_layout.split_groups(features, labels)
        if input_layout.condition.example_count is None:
            counts = tf.stack([get_examples_per_task(x) for x in tf.nest.flatten(condition)])
            assert_in_graph(
                counts == counts[0], "The condition tensors differ in their number of examples."
            )
        out_features, out_labels = output_layout.join_groups(
            self._preprocess_examples(condition, get_condition_mode(mode)),
            self._preprocess_examples(inference, mode),
        )
        out_features |= output_layout.create_length_tensors(
            input_layout.get_example_counts(features)
        )
        return out_features, None if labels is None else out_labels

    @override
    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
        outputs = TensorSpecStruct(outputs)
        adapted_outputs = TensorSpecStruct(
            (key, tensor) for key, tensor in outputs.items() if not key.startswith(f"{UNADAPTED}/")
        )
        unadapted_outputs = self._postprocess_examples(outputs[UNADAPTED].copy())
        return self._postprocess_examples(adapted_outputs) | {UNADAPTED: unadapted_outputs}

    @override
    def adapt_to_input_layout(self, preprocessor: AbstractPreprocessor) -> MetaPreprocessor:
        return MetaPreprocessor(preprocessor, *self._example_counts, self._predict_from_any_number)

    @override
    def iterate_example_batches(self, batch: Batch) -> Iterator[Batch]:
        return map(merge_task_axis, self.get_out_layout(ModeKeys.TRAIN).split_groups(*batch))

    def _preprocess_examples(self, examples: Batch, mode: ModeKeys) -> Batch:
        batch = self.base.preprocess(*merge_task_axis(examples), mode)
        return split_task_axis(batch, get_examples_per_task(examples))

    def _postprocess_examples(self, outputs: TensorSpecStruct) -> TensorSpecStruct:
        merged_outputs = self.base.postprocess(merge_task_axis(outputs))
        return split_task_axis(merged_outputs, get_examples_per_task(outputs))

    def _create_layout(
        self, feature_fn: SpecificationFn, label_fn: SpecificationFn, mode: ModeKeys
    ) -> TaskLayout:
        def create_group(mode: ModeKeys, example_count: int | None) -> ExampleGroup:
            label_specs = None if mode == ModeKeys.PREDICT else flatten_specs(label_fn(mode))
            return ExampleGroup(flatten_specs(feature_fn(mode)), label_specs, example_count)

        condition_count, inference_count = self._example_counts
        is_predicting = mode == ModeKeys.PREDICT
        is_any_count = is_predicting and self._predict_from_any_number
        return TaskLayout(
            create_group(get_condition_mode(mode), None if is_any_count else condition_count),
            create_group(mode, None if is_predicting else inference_count),
        )


def get_condition_mode(mode: ModeKeys) -> ModeKeys:
    """Returns the mode of the condition examples, which have labels even in the mode PREDICT."""
    return ModeKeys.EVAL if mode == ModeKeys.PREDICT else mode
