"""Regression and classification models, which need only a network and specs."""

import math
from collections.abc import Callable
from typing import Any, override

import gin
import tensorflow as tf

from t2r.errors import T2RError
from t2r.graphs.rows import select_per_row
from t2r.models.abstract_model import AbstractT2RModel, SpecStructure, Tensors
from t2r.models.masking.network import Operation, call_masked
from t2r.modes import ModeKeys
from t2r.schema.auxiliary_keys import Auxiliary
from t2r.specs import ExtendedTensorSpec, TensorSpecStruct, data_mask, flatten_specs
from t2r.specs.masks import create_length_mask, mean_over_data
from t2r.specs.transforms import remove_auxiliary_specs

gin.register(ExtendedTensorSpec)


class SupervisedModel(AbstractT2RModel):
    """The base class of models that take a network and specs as arguments.

    A subclass can omit an argument and override the method that uses it.

    Args:
        network: A Keras layer, used by `a_func`. It receives the only feature, or the concatenation
            of all flattened features. For sequences, each layer that takes a `mask` receives one.
        feature_spec: The specs of the features.
        label_spec: The specs of the labels.
        **kwargs: The arguments of AbstractT2RModel.
    """

    def __init__(
        self,
        network: Operation | None = None,
        feature_spec: SpecStructure | None = None,
        label_spec: SpecStructure | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.network = network
        self._feature_spec = feature_spec
        self._label_spec = label_spec

    @override
    def get_feature_specification(self, mode: ModeKeys) -> SpecStructure:
        method = "get_feature_specification"
        return flatten_specs(self._require_argument(self._feature_spec, "feature_spec", method))

    @override
    def get_label_specification(self, mode: ModeKeys) -> SpecStructure:
        method = "get_label_specification"
        return flatten_specs(self._require_argument(self._label_spec, "label_spec", method))

    def a_func(self, features: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor | Tensors:
        """Returns the output of `network` for a batch. Override it to combine features freely."""
        keys = self._get_feature_keys(features, mode)
        if self._has_only_sequences(features, mode):
            frames = features[keys[0]] if len(keys) == 1 else self.join_frames(features, mode)
            return self.run_network(frames, self.count_frames(features, mode))
        if len(keys) == 1:
            return self.run_network(features[keys[0]])
        vectors = [_flatten_tensor(features[key], 1, key) for key in keys]
        return self.run_network(tf.concat(vectors, -1))

    def run_network(self, inputs: tf.Tensor, lengths: tf.Tensor | None = None) -> tf.Tensor:
        """Calls `network`. If `lengths` is set, the steps after each row's length are masked."""
        network = self._require_argument(self.network, "network", "a_func")
        return network(inputs) if lengths is None else call_masked(network, inputs, lengths)

    def join_frames(self, features: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor:
        """Concatenates the features to float32 `(batch, time, size)`, with zeros for padding.

        Raises:
            T2RError: A feature is not a sequence, or its steps vary in size.
        """
        keys = self._get_feature_keys(features, mode)
        if not self._has_only_sequences(features, mode):
            raise T2RError(f"{type(self).__name__} requires each of {keys} to be a sequence.")
        frames = _concatenate_sequences([_flatten_tensor(features[key], 2, key) for key in keys])
        mask = create_length_mask(self.count_frames(features, mode), tf.shape(frames)[1])
        return tf.where(tf.expand_dims(mask, -1), frames, 0)

    def count_frames(self, features: TensorSpecStruct, mode: ModeKeys) -> tf.Tensor:
        """Returns the int32 length of the longest sequence feature of each example."""
        keys = self._get_feature_keys(features, mode)
        batch_size, padded_length = tf.unstack(tf.shape(features[keys[0]])[:2])
        default_lengths = tf.fill([batch_size], padded_length)
        lengths = [features.get(Auxiliary.LENGTH.build_key(key), default_lengths) for key in keys]
        return tf.reduce_max([tf.cast(length, tf.int32) for length in lengths], 0)

    def _align_output(
        self, output: tf.Tensor, label_key: str, features: TensorSpecStruct, mode: ModeKeys
    ) -> tf.Tensor:
        """Selects the last unpadded step of a sequence output, if its label has no time axis."""
        spec = self._get_label_specs()[label_key]
        has_time_axis = output.shape.rank == 2 + max(spec.shape.rank, 1)
        if spec.is_unbounded or not has_time_axis or not self._has_only_sequences(features, mode):
            return output
        sizes = [features[key].shape[1] for key in self._get_feature_keys(features, mode)]
        if None not in sizes and output.shape[1] not in (None, max(sizes)):
            raise T2RError(
                f"The network maps {max(sizes)} steps to {output.shape[1]}, so the last unpadded "
                f"step is unknown. Override a_func to return one row for '{label_key}'."
            )
        return select_per_row(output, tf.maximum(self.count_frames(features, mode) - 1, 0))

    def _get_feature_keys(self, features: Tensors, mode: ModeKeys) -> list[str]:
        return [
            key for key in flatten_specs(self.get_feature_specification(mode)) if key in features
        ]

    def _has_only_sequences(self, features: Tensors, mode: ModeKeys) -> bool:
        specs = flatten_specs(self.get_feature_specification(mode))
        return all(spec.is_unbounded for key, spec in specs.items() if key in features)

    def _get_label_specs(self) -> dict[str, ExtendedTensorSpec]:
        """Returns the specs of the labels, without those of auxiliary tensors."""
        return remove_auxiliary_specs(self.get_label_specification(ModeKeys.TRAIN))

    def _get_label_key(self) -> str:
        keys = list(self._get_label_specs())
        if len(keys) != 1:
            raise T2RError(f"{type(self).__name__} predicts one label, but declares {keys}.")
        return keys[0]

    def _require_argument[T](self, value: T | None, name: str, method: str) -> T:
        if value is None:
            raise T2RError(f"Pass {name} to {type(self).__name__}, or override {method}.")
        return value


@gin.configurable
class RegressionModel(SupervisedModel):
    """Minimizes the mean squared error. Its outputs have the keys and shapes of its labels.

    With several labels, `a_func` returns a dict by label key, and all labels have equal weight.
    Padding and absent optional labels do not contribute. Evaluation reports `mse` and `mae`.

    Args:
        network: A Keras layer. It receives the only feature, or the concatenation of all flattened
            features. Omit it if a subclass overrides `a_func`.
        feature_spec: The specs of the features, unless `get_feature_specification` is overridden.
        label_spec: The specs of the labels, unless `get_label_specification` is overridden.
        **kwargs: The arguments of AbstractT2RModel.
    """

    @override
    def inference_network_fn(
        self, features: TensorSpecStruct, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        outputs = self.a_func(features, mode)
        if not isinstance(outputs, dict):
            outputs = {self._get_label_key(): outputs}
        keys = [key for key in self._get_label_specs() if key in outputs]
        return outputs | {
            key: self._align_output(outputs[key], key, features, mode) for key in keys
        }

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tf.Tensor:
        return self._compute_mean_error(tf.square, labels, inference_outputs)

    @override
    def model_eval_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> Tensors:
        return {
            "mse": self._compute_mean_error(tf.square, labels, inference_outputs),
            "mae": self._compute_mean_error(tf.abs, labels, inference_outputs),
        }

    def _compute_mean_error(
        self, error_fn: Callable[[tf.Tensor], tf.Tensor], labels: Tensors, outputs: Tensors
    ) -> tf.Tensor:
        keys = [key for key in self._get_label_specs() if key in labels]
        if not keys:
            raise T2RError(f"{type(self).__name__} received none of its labels.")
        errors = []
        for key in keys:
            output = outputs[key]
            label = tf.cast(labels[key], output.dtype)
            if output.shape[label.shape.rank :] == [1]:
                output = output[..., 0]
            if not output.shape.is_compatible_with(label.shape):
                raise T2RError(
                    f"{type(self).__name__} predicts the shape {output.shape[1:]} for the label "
                    f"'{key}', whose shape is {label.shape[1:]}."
                )
            mask = data_mask(labels, key)
            residual = output - label if mask is None else tf.where(mask, output - label, 0)
            errors.append(mean_over_data(error_fn(residual), mask))
        return tf.add_n(errors) / len(errors)


@gin.configurable
class ClassificationModel(SupervisedModel):
    """Minimizes the softmax cross-entropy. Its outputs are `logits`, `probabilities` and `classes`.

    A sequence label has one class per frame, and its padding does not contribute to the loss.
    Training and evaluation report `accuracy`.

    Args:
        network: A Keras layer that returns one logit per class, or a single logit for two classes.
            It receives the only feature, or the concatenation of all flattened features.
        feature_spec: The specs of the features, unless `get_feature_specification` is overridden.
        label_spec: The spec of one required label: a class index, or a probability per class.
        **kwargs: The arguments of AbstractT2RModel.
    """

    @override
    def inference_network_fn(
        self, features: TensorSpecStruct, labels: Tensors | None, mode: ModeKeys
    ) -> Tensors:
        key = self._get_label_key()
        output = self._align_output(self.a_func(features, mode), key, features, mode)
        logits = tf.cast(output, tf.float32)
        axes = ["batch", "time"] if self._get_label_specs()[key].is_unbounded else ["batch"]
        if logits.shape.rank != len(axes) + 1:
            raise T2RError(
                f"Expected logits of shape ({', '.join(axes)}, classes), got {logits.shape}."
            )
        if logits.shape[-1] == 1:
            logits = tf.concat([tf.zeros_like(logits), logits], -1)
        probabilities = tf.nn.softmax(logits)
        return {"logits": logits, "probabilities": probabilities, "classes": tf.argmax(logits, -1)}

    @override
    def model_train_fn(
        self, features: Tensors, labels: Tensors, inference_outputs: Tensors, mode: ModeKeys
    ) -> tuple[tf.Tensor, Tensors]:
        key = self._get_label_key()
        label = labels[key]
        if Auxiliary.PRESENT.build_key(key) in labels:
            raise T2RError(f"The label '{key}' of a classifier cannot be optional.")
        if label.dtype.is_floating and f"labels/{key}" in self.preprocessor.rescaled_paths:
            raise T2RError(f"The label '{key}' of a classifier cannot be normalized.")
        logits = inference_outputs["logits"]
        mask = data_mask(labels, key) if logits.shape.rank == 3 else None
        if mask is not None:
            label = tf.where(mask, label, 0)
            mask = tf.reduce_any(mask, list(range(2, mask.shape.rank)))
        targets = _convert_to_probabilities(label, logits.shape)
        loss = tf.nn.softmax_cross_entropy_with_logits(targets, logits)
        accuracy = tf.cast(inference_outputs["classes"] == tf.argmax(targets, -1), tf.float32)
        return mean_over_data(loss, mask), {"accuracy": mean_over_data(accuracy, mask)}


def _flatten_tensor(x: tf.Tensor, start_axis: int, key: str) -> tf.Tensor:
    """Flattens the axes `start_axis:` of `x`, and casts it to float32. `key` is for errors."""
    if not x.shape[start_axis:].is_fully_defined():
        raise T2RError(f"'{key}' varies in size, so it cannot be flattened. Override a_func.")
    if x.shape.rank != start_axis + 1:
        x = tf.reshape(x, [*tf.unstack(tf.shape(x))[:start_axis], math.prod(x.shape[start_axis:])])
    return tf.cast(x, tf.float32)


def _concatenate_sequences(sequences: list[tf.Tensor]) -> tf.Tensor:
    """Pads `(batch, time, size)` tensors to the same length, and concatenates their last axes."""
    if len(sequences) > 1:
        sizes = [x.shape[1] or tf.shape(x)[1] for x in sequences]
        max_size = tf.reduce_max(sizes) if any(map(tf.is_tensor, sizes)) else max(sizes)
        pairs = zip(sequences, sizes, strict=True)
        sequences = [tf.pad(x, [[0, 0], [0, max_size - size], [0, 0]]) for x, size in pairs]
    return tf.concat(sequences, -1)


def _convert_to_probabilities(label: tf.Tensor, logits_shape: tf.TensorShape) -> tf.Tensor:
    class_axis = logits_shape.rank - 1
    class_count = logits_shape[class_axis]
    label_size = math.prod(label.shape[class_axis:])
    if label_size == class_count:
        return tf.cast(label, tf.float32)
    if label_size != 1 or (label.dtype.is_floating and class_count != 2):
        raise T2RError(
            f"With {class_count} classes, expected an integer label or {class_count} "
            f"probabilities, got {label.dtype.name} {label.shape[1:]}."
        )
    class_index = _flatten_tensor(label, class_axis, "label")
    # A fractional index is interpolated between two classes. An index out of range gives NaN.
    weights = tf.nn.relu(1 - tf.abs(class_index - tf.range(class_count, dtype=tf.float32)))
    return weights / tf.reduce_sum(weights, -1, keepdims=True)
