"""Parallelizes a TensorFlow step across CPU cores by splitting its batch."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf
from absl import logging

from t2r.layers import SpatialSoftmaxTower
from t2r.models import AbstractT2RModel
from t2r.models.core.tracking import find_instances
from t2r.patching import patch_attribute

_layers = keras.layers
_LOW_COST_LAYERS = (keras.Sequential, _layers.LayerNormalization, _layers.ReLU, _layers.Activation)
_MAX_LOW_COST_DENSE_UNITS = 256
_MIN_IMAGES_PER_SPLIT = 16
_MAX_SPLIT_COUNT = 4


@contextlib.contextmanager
def split_tower_batches(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Patches each SpatialSoftmaxTower in `layers` to encode batch splits in parallel.

    Its ops are too small for intra-op parallelism to use all cores. The patch applies to functions
    that are traced inside the context.
    """
    with contextlib.ExitStack() as stack:
        for layer in layers:
            if type(layer).call is SpatialSoftmaxTower.call:
                call_fn = functools.partial(_call_on_splits, layer)
                stack.enter_context(patch_attribute(layer, "call", call_fn))
        yield


def limit_threads_per_op(model: AbstractT2RModel, batch_size: int) -> None:
    """Sets one intra-op thread, if towers dominate `model` and there is one batch split per core.

    The activations of each split then stay in one core's cache, and no split waits for a thread.
    The setting is process-wide. Nothing changes if the user has configured it, or if TensorFlow
    has already created a tensor.
    """
    thread_count = tf.config.threading.get_intra_op_parallelism_threads()
    if thread_count > 0 or "TF_NUM_INTRAOP_THREADS" in os.environ:
        return
    towers = tuple(f"{key}/" for key in find_instances(model, SpatialSoftmaxTower))
    layers = find_instances(model, keras.Layer)
    other_layers = [layer for key, layer in layers.items() if not f"{key}/".startswith(towers)]
    if (
        towers
        and all(map(_is_low_cost, other_layers))
        and _count_splits(batch_size) == os.cpu_count()
    ):
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)
            logging.info("Using one intra-op thread in this process: batch splits use all cores.")


def _call_on_splits(tower: SpatialSoftmaxTower, images: tf.Tensor) -> tf.Tensor:
    split_count = _count_splits(images.shape[0] or 0)
    if split_count == 1:
        return SpatialSoftmaxTower.call(tower, images)
    splits = tf.split(images, split_count)
    return tf.concat([SpatialSoftmaxTower.call(tower, split) for split in splits], 0)


def _count_splits(batch_size: int) -> int:
    max_count = min(os.cpu_count() or 1, _MAX_SPLIT_COUNT, batch_size // _MIN_IMAGES_PER_SPLIT)
    return max((count for count in range(1, max_count + 1) if batch_size % count == 0), default=1)


def _is_low_cost(layer: keras.Layer) -> bool:
    is_narrow = isinstance(layer, _layers.Dense) and layer.units <= _MAX_LOW_COST_DENSE_UNITS
    return is_narrow or isinstance(layer, _LOW_COST_LAYERS)
