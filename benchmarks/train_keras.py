"""Keras `fit`: with its defaults, and as an expert would tune it."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from benchmarks import tasks
from benchmarks.subjects import end_round
from benchmarks.tasks import BATCH_SIZE, TASKS, Task


def create_network(
    name: str, pose_tower: Callable[[], keras.Layer] | None = None
) -> keras.Sequential:
    if name == "mlp":
        return keras.Sequential(
            [layers.Dense(256, "relu"), layers.Dense(256, "relu"), layers.Dense(7)]
        )
    stack = [layers.Rescaling(1 / 255)]
    if name == "wide_conv":
        for channels, stride in tasks.WIDE_CONVOLUTIONS:
            convolution = layers.Conv2D(channels, 3, stride, "same", use_bias=False)
            stack += [convolution, layers.BatchNormalization(), layers.ReLU()]
        return keras.Sequential([*stack, layers.GlobalAveragePooling2D(), layers.Dense(2)])
    for size, stride in tasks.POSE_CONVOLUTIONS:
        convolution = layers.Conv2D(32, size, stride, use_bias=False)
        stack += [convolution, layers.GroupNormalization(1, epsilon=1e-5), layers.ReLU()]
    stack = [pose_tower()] if pose_tower else [*stack, layers.Lambda(_apply_spatial_softmax)]
    for _ in range(2):
        stack += [layers.Dense(100), layers.LayerNormalization(), layers.ReLU()]
    return keras.Sequential([*stack, layers.Dense(2)])


def _apply_spatial_softmax(feature_maps: tf.Tensor) -> tf.Tensor:
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 9, dtype="float32")] * 2), -1).reshape(81, 2)
    weights = tf.nn.softmax(tf.reshape(tf.transpose(feature_maps, [0, 3, 1, 2]), [-1, 81]))
    return tf.reshape(weights @ grid, [-1, 64])


def train_default(directory: str, name: str) -> None:
    dataset = _read_examples(directory, TASKS[name]).shuffle(10_000).repeat().batch(BATCH_SIZE)
    model = create_network(name)
    model.compile("adam", "mse")
    _fit_model(model, dataset.prefetch(tf.data.AUTOTUNE), TASKS[name])


def train_tuned(directory: str, name: str, replicas: int = 1) -> None:
    """On a CPU, XLA helps only the MLP. Replicas fail with it, or with steps_per_execution > 1."""
    task = TASKS[name]
    strategy = tf.distribute.get_strategy()
    if replicas > 1:
        cpu = tf.config.list_physical_devices("CPU")[0]
        logical_devices = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(cpu, logical_devices)
        strategy = tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(replicas)])
    dataset = _read_examples(directory, task).cache().shuffle(10_000).repeat()
    dataset = dataset.batch(BATCH_SIZE, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    with strategy.scope():
        model = create_network(name)
        model.compile(
            "adam",
            "mse",
            steps_per_execution=min(task.steps_per_round, 100) if replicas == 1 else 1,
            jit_compile=name == "mlp" and replicas == 1,
        )
    _fit_model(model, dataset, task)


def _read_examples(directory: str, task: Task) -> tf.data.Dataset:
    x_feature = ([], tf.string) if task.has_images else (task.x_shape, tf.float32)
    features = {
        "x": tf.io.FixedLenFeature(*x_feature),
        "y": tf.io.FixedLenFeature([task.y_size], tf.float32),
    }

    def parse_record(record: tf.Tensor) -> tuple:
        example = tf.io.parse_single_example(record, features)
        x = tf.io.decode_jpeg(example["x"], 3) if task.has_images else example["x"]
        return tf.ensure_shape(x, task.x_shape), example["y"]

    return tf.data.TFRecordDataset(tasks.get_record_path(directory)).map(
        parse_record, tf.data.AUTOTUNE
    )


def _fit_model(model: keras.Model, dataset: tf.data.Dataset, task: Task) -> None:
    end_round_callback = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: end_round(task.steps_per_round)
    )
    model.fit(
        dataset,
        epochs=100,
        steps_per_epoch=task.steps_per_round,
        callbacks=[end_round_callback],
        verbose=0,
    )
