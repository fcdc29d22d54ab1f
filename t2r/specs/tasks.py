"""The layout of a meta-learning task's examples in one batch element.

The features contain `condition/features/*` and `condition/labels/*`, to which a model adapts, and
`inference/features/*`, for which it then predicts. The labels are those of the inference examples.
Each tensor has an example axis after the task axis.
"""

import dataclasses
from collections.abc import Mapping
from typing import Self

import tensorflow as tf

from t2r.errors import T2RError
from t2r.specs.struct import TensorSpecStruct
from t2r.specs.structure import flatten_specs
from t2r.specs.tensor_spec import ExtendedTensorSpec
from t2r.specs.transforms import collect_auxiliary_specs

Examples = tuple[TensorSpecStruct, TensorSpecStruct | None]  # Features and labels, unprefixed.

# In a task, `x_length` is the example count, so the length of each example needs another key.
_PER_EXAMPLE_SUFFIX = "_per_example"
_LABEL_PREFIX = "inference/labels"


class _StackedSpec(ExtendedTensorSpec):
    """A spec with an example axis.

    Attributes:
        example: The spec of one example, which generators parse. None for an auxiliary tensor.
    """

    example: ExtendedTensorSpec | None = None


@dataclasses.dataclass(frozen=True)
class ExampleGroup:
    """The condition examples or the inference examples of a task.

    Attributes:
        feature_spec: The feature specs of one example.
        label_spec: The label specs of one example, or None if there are no labels.
        example_count: The number of examples per task. None allows any number.
    """

    feature_spec: TensorSpecStruct
    label_spec: TensorSpecStruct | None
    example_count: int | None


class TaskLayout:
    """Translates between the keys and specs of a task and those of its examples.

    Attributes:
        groups: The `condition` group and the `inference` group.
        paths: For a prefix such as 'condition/labels', the task's key for each key of an example.
        feature_spec: The feature specs of one task.
        label_spec: The label specs of one task.
    """

    def __init__(self, condition: ExampleGroup, inference: ExampleGroup) -> None:
        self.groups = self.condition, self.inference = condition, inference
        self.paths: dict[str, dict[str, str]] = {}
        specs = TensorSpecStruct()
        for name, group in (("condition", condition), ("inference", inference)):
            specs |= self._stack_specs(f"{name}/features", group.feature_spec, group.example_count)
            specs |= self._stack_specs(f"{name}/labels", group.label_spec, group.example_count)
        self.feature_spec, self.label_spec = _extract_labels(specs)

    @classmethod
    def from_specs(
        cls, feature_spec: TensorSpecStruct, label_spec: TensorSpecStruct | None
    ) -> Self:
        """Reconstructs the layout from its `feature_spec` and `label_spec`.

        Raises:
            T2RError: A spec describes single examples instead of tasks.
        """
        specs = _merge_labels(feature_spec, label_spec)
        for key, spec in specs.items():
            if not isinstance(spec, _StackedSpec):
                raise T2RError(
                    "The input generator yields tasks, but the model declares "
                    f"'{key.split('/')[-1]}' for single examples. Wrap the model in a MAMLModel, "
                    "or use another input generator."
                )
        return cls(_unstack_specs(specs.condition), _unstack_specs(specs.inference))

    def split_groups(
        self, features: Mapping[str, tf.Tensor], labels: Mapping[str, tf.Tensor] | None
    ) -> tuple[Examples, Examples]:
        """Returns the condition examples and the inference examples. No shape changes."""
        task = _merge_labels(features, labels)
        condition_features, condition_labels, inference_features, inference_labels = (
            TensorSpecStruct((key, task[path]) for key, path in paths.items() if path in task)
            for paths in self.paths.values()
        )
        inference = inference_features, None if labels is None else inference_labels
        return (condition_features, condition_labels), inference

    def join_groups(
        self, condition: Examples, inference: Examples
    ) -> tuple[TensorSpecStruct, TensorSpecStruct]:
        """Inverts `split_groups`."""
        task = TensorSpecStruct(
            (path, tensors[key])
            for paths, tensors in zip(self.paths.values(), (*condition, *inference), strict=True)
            for key, path in paths.items()
            if tensors and key in tensors
        )
        return _extract_labels(task)

    def get_example_counts(self, features: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Returns the example count of each task, by name of each group that may be padded."""
        keys = collect_auxiliary_specs(self.feature_spec)
        return {key.partition("/")[0]: features[key] for key in keys if key in features}

    def create_length_tensors(
        self, example_counts: Mapping[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """Inverts `get_example_counts`."""
        group_names = {
            key: key.partition("/")[0] for key in collect_auxiliary_specs(self.feature_spec)
        }
        return {
            key: example_counts[name] for key, name in group_names.items() if name in example_counts
        }

    def _stack_specs(
        self, prefix: str, example_specs: TensorSpecStruct | None, example_count: int | None
    ) -> dict[str, _StackedSpec]:
        """Returns the specs with an example axis, and records their keys in `paths`."""
        example_specs = flatten_specs(example_specs)
        auxiliary_specs = collect_auxiliary_specs(example_specs)
        stacked_specs = {}
        self.paths[prefix] = {}
        for key, spec in (example_specs | auxiliary_specs).items():
            suffix = _PER_EXAMPLE_SUFFIX if key in auxiliary_specs else ""
            path = self.paths[prefix][key] = f"{prefix}/{key}{suffix}"
            stacked_specs[path] = _StackedSpec(
                [example_count, *spec.example_shape],
                spec.dtype,
                f"{prefix}/{spec.name or key}{suffix}",
                data_format=spec.data_format,
                dataset_key=spec.dataset_key,
            )
            stacked_specs[path].example = example_specs.get(key)
        return stacked_specs


def _unstack_specs(stacked_specs: TensorSpecStruct) -> ExampleGroup:
    example_specs = TensorSpecStruct(
        (key.removesuffix(_PER_EXAMPLE_SUFFIX), spec.example)
        for key, spec in stacked_specs.items()
        if spec.example is not None
    )
    example_count = next(iter(stacked_specs.values())).shape[0]
    return ExampleGroup(
        flatten_specs(example_specs.get("features")), example_specs.get("labels"), example_count
    )


def _merge_labels(
    features: Mapping[str, object], labels: Mapping[str, object] | None
) -> TensorSpecStruct:
    return TensorSpecStruct(features) | {
        f"{_LABEL_PREFIX}/{key}": value for key, value in (labels or {}).items()
    }


def _extract_labels(task: TensorSpecStruct) -> tuple[TensorSpecStruct, TensorSpecStruct]:
    features = (item for item in task.items() if not item[0].startswith(f"{_LABEL_PREFIX}/"))
    return TensorSpecStruct(features), TensorSpecStruct(task.get(_LABEL_PREFIX, {}))
