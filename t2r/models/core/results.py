"""Calls a model's methods, and validates and reduces their results."""

import contextvars
from collections.abc import Collection, Iterable, Mapping

import keras
import tensorflow as tf

from t2r.errors import T2RError
from t2r.models.abstract_model import AbstractT2RModel, Metrics, Tensors
from t2r.modes import ModeKeys
from t2r.specs import TensorSpecStruct

LOSS = "loss"

# The keys of the labels that `inference_network_fn` receives in bfloat16, like its features.
bfloat16_label_keys = contextvars.ContextVar[Collection[str]]("bfloat16_label_keys", default=())


def compute_outputs(
    model: AbstractT2RModel, features: Tensors, labels: Tensors | None, mode: ModeKeys
) -> TensorSpecStruct:
    """Calls `inference_network_fn`, and casts its bfloat16 outputs to float32."""
    labels = None if labels is None else TensorSpecStruct(labels)
    # A wrapper needs exact labels, because this method also computes the wrapped model's loss.
    if labels and not model.wrapped_attribute:
        keys = [key for key in bfloat16_label_keys.get() if key in labels]
        labels |= {key: tf.cast(labels[key], tf.bfloat16) for key in keys}
    outputs = model.inference_network_fn(TensorSpecStruct(features), labels, mode)
    if not isinstance(outputs, Mapping):
        raise T2RError(
            f"{type(model).__name__}.inference_network_fn must return a dict, "
            f"got {type(outputs).__name__}."
        )
    return upcast_tensors(outputs)


def compute_losses(
    model: AbstractT2RModel,
    features: Tensors,
    labels: Tensors | None,
    outputs: TensorSpecStruct,
    mode: ModeKeys,
) -> tuple[dict[str, tf.Tensor], dict[str, tf.Tensor]]:
    """Calls `model_train_fn`. Returns the losses, as 'loss' or 'loss/<name>', and the metrics."""
    result = model.model_train_fn(upcast_tensors(features), upcast_tensors(labels), outputs, mode)
    loss, metrics = result if isinstance(result, tuple) else (result, {})
    if not isinstance(loss, Mapping):
        return {LOSS: loss}, dict(metrics)
    if not loss:
        raise T2RError(f"{type(model).__name__}.model_train_fn returned no loss.")
    return {f"{LOSS}/{name}": value for name, value in loss.items()}, dict(metrics)


def get_batch_size(tensors: Tensors) -> int | tf.Tensor:
    """Returns the size of axis 0 of the first tensor, as an integer if it is static."""
    return keras.ops.shape(tf.nest.flatten(tensors)[0])[0]


def compute_batch_means(values: Tensors, features: Tensors) -> dict[str, tf.Tensor]:
    """Returns the float32 mean of each value.

    Raises:
        T2RError: A value is neither a scalar nor has the same batch size as `features`.
    """
    batch_size = tf.nest.flatten(features)[0].shape[0]
    means = {}
    for name, value in values.items():
        if value is None:
            raise T2RError(f"The model returned None for '{name}'.")
        value = tf.cast(value, tf.float32)
        if value.shape.rank and not value.shape[:1].is_compatible_with([batch_size]):
            raise T2RError(
                f"'{name}' must be a scalar mean or have one value for each of the {batch_size} "
                f"examples, but its shape is {value.shape}."
            )
        means[name] = tf.reduce_mean(value)
    return means


def split_metrics(metrics: Metrics) -> tuple[dict[str, keras.Metric], Tensors]:
    """Returns the Keras metrics and the tensors among `metrics`, as separate dicts."""
    tensors = dict(metrics)
    names = [name for name, value in metrics.items() if isinstance(value, keras.Metric)]
    return {name: tensors.pop(name) for name in names}, tensors


def sum_penalties(penalties: Iterable[tf.Tensor]) -> tf.Tensor:
    """Returns the float32 sum of the losses from regularizers and from `add_loss`."""
    return tf.add_n([tf.reduce_sum(tf.cast(penalty, tf.float32)) for penalty in penalties])


def upcast_tensor(x: tf.Tensor) -> tf.Tensor:
    """Casts a bfloat16 tensor to float32, and returns any other value unchanged."""
    return tf.cast(x, tf.float32) if tf.is_tensor(x) and x.dtype == tf.bfloat16 else x


def upcast_tensors(tensors: Tensors | None) -> TensorSpecStruct:
    """Applies `upcast_tensor` to a structure. Losses use float32 at any network precision."""
    return TensorSpecStruct({key: upcast_tensor(x) for key, x in TensorSpecStruct(tensors).items()})
