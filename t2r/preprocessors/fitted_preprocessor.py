"""The base class for invertible transformations that depend on training data statistics."""

import abc
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass
from typing import override

import tensorflow as tf

from t2r.errors import T2RError, format_suggestion
from t2r.modes import ModeKeys
from t2r.preprocessors.abstract_preprocessor import Batch, Labels
from t2r.preprocessors.deferred import materialize_deferred
from t2r.preprocessors.spec_transformation_preprocessor import SpecTransformationPreprocessor
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, data_mask


@dataclass(eq=False, repr=False)
class FittedPreprocessor(SpecTransformationPreprocessor):
    """Transforms each dimension of the last axis of selected tensors. Padding stays unchanged.

    Args:
        keys: The keys or paths of the tensors. The default is every supported feature.

    Raises:
        T2RError: An entry of `keys` matches no supported spec.
    """

    keys: InitVar[Sequence[str] | None] = None

    is_example_wise = True
    _accepts_deferred = True

    def __post_init__(self, keys: Sequence[str] | None) -> None:
        self._resolve_keys(keys, include_labels=False)

    def _resolve_keys(self, keys: Sequence[str] | None, include_labels: bool) -> None:
        specs = self.get_out_specs(ModeKeys.TRAIN)
        keys_by_path = {
            path: path.partition("/")[2] for path, spec in specs.items() if self._is_supported(spec)
        }
        if keys is None:
            keys = [path for path in keys_by_path if include_labels or path.startswith("features/")]
        self._paths: list[str] = []  # Checkpoints record this attribute as a setting.
        for key in [keys] if isinstance(keys, str) else keys:
            matches = [path for path in keys_by_path if key in (path, keys_by_path[path])]
            if not matches:
                raise T2RError(
                    f"{type(self).__name__}.keys contains '{key}', which matches no spec of a "
                    f"supported dtype. {format_suggestion(key, keys_by_path.values())}"
                )
            self._paths += [path for path in matches if path not in self._paths]

    @abc.abstractmethod
    def _is_supported(self, spec: ExtendedTensorSpec) -> bool:
        """Returns whether this preprocessor can output a tensor with `spec`."""

    @abc.abstractmethod
    def _transform_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        """Converts the values of `path` from the units of the data to those of the model."""

    @abc.abstractmethod
    def _restore_values(self, values: tf.Tensor, path: str) -> tf.Tensor:
        """Inverts `_transform_values`."""

    def _get_input_dtype(self, path: str, spec: ExtendedTensorSpec) -> tf.DType:
        return tf.float64 if spec.dtype == tf.float64 else tf.float32

    def inverse(self, path: str, values: tf.Tensor) -> tf.Tensor:
        """Converts transformed values back to the units of the data.

        Args:
            path: The path of the tensor, such as 'labels/action'.
            values: A tensor or array in the units of the model, such as a prediction.
        """
        return self._restore_values(tf.convert_to_tensor(values), path)

    @property  # type: ignore[misc]
    @override
    def statistics_paths(self) -> list[str]:  # type: ignore[override]
        return self._paths

    @override
    def get_accessed_paths(self) -> set[str]:
        return set(self._paths)

    @override
    def postprocess(self, outputs: Mapping[str, tf.Tensor]) -> TensorSpecStruct:
        outputs = TensorSpecStruct(outputs)
        for key, path in self._select_paths("labels", outputs):
            outputs[key] = self.inverse(path, outputs[key])
        return outputs

    @override
    def _transform_in_feature_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        return self._set_input_dtypes("features", specs)

    @override
    def _transform_in_label_specification(self, specs: TensorSpecStruct) -> TensorSpecStruct:
        return self._set_input_dtypes("labels", specs)

    @override
    def _preprocess_fn(self, features: TensorSpecStruct, labels: Labels, mode: ModeKeys) -> Batch:
        specs = self.get_out_specs(mode)
        for group, tensors in (("features", features), ("labels", labels or TensorSpecStruct())):
            for key, path in self._select_paths(group, tensors):
                values = tf.convert_to_tensor(materialize_deferred(tensors[key]))
                result = tf.cast(self._transform_values(values, path), specs[path].dtype)
                if (mask := data_mask(tensors, key, include_repeated_steps=True)) is not None:
                    result = tf.where(mask, result, tf.cast(values, result.dtype))
                tensors[key] = result
        return features, labels

    def _set_input_dtypes(self, group: str, specs: TensorSpecStruct) -> TensorSpecStruct:
        for key, path in self._select_paths(group, specs):
            self.update_spec(specs, key, dtype=self._get_input_dtype(path, specs[key]))
        return specs

    def _select_paths(self, group: str, entries: Mapping[str, object]) -> list[tuple[str, str]]:
        """Returns (key, path) of the entries to transform. `group` is 'features' or 'labels'."""
        return [(key, path) for key in entries if (path := f"{group}/{key}") in self._paths]
