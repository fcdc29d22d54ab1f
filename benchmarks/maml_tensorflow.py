"""tf.map_fn over the tasks, with the waves drawn in the graph and a round's steps in one call."""

import math

import keras
import tensorflow as tf

from benchmarks.maml_task import (
    INNER_LEARNING_RATE,
    KERNEL_SHAPES,
    SHOT_COUNT,
    STEPS_PER_ROUND,
    TASK_COUNT,
)
from benchmarks.subjects import run_rounds


def _compute_loss(weights: list, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
    for index in range(0, len(weights), 2):
        x = tf.nn.bias_add((tf.nn.relu(x) if index else x) @ weights[index], weights[index + 1])
    return tf.reduce_mean(tf.square(x - y))


def train(directory: str, jit_compile: bool = False) -> None:
    initializer = keras.initializers.GlorotUniform()
    variables = [
        tf.Variable(x) for size in KERNEL_SHAPES for x in (initializer(size), tf.zeros(size[1]))
    ]
    optimizer = keras.optimizers.Adam()
    optimizer.build(variables)

    def run_step() -> None:
        amplitude = tf.random.uniform([TASK_COUNT, 1, 1], 0.1, 5)
        xs = tf.random.uniform([TASK_COUNT, 2 * SHOT_COUNT, 1], -5, 5)
        ys = amplitude * tf.sin(xs - tf.random.uniform([TASK_COUNT, 1, 1], 0, math.pi))
        with tf.GradientTape() as tape:
            weights = [tf.identity(variable) for variable in variables]

            def compute_task_loss(task: tuple) -> tf.Tensor:
                x, y = task
                gradients = tf.gradients(
                    _compute_loss(weights, x[:SHOT_COUNT], y[:SHOT_COUNT]), weights
                )
                adapted_weights = [
                    weight - INNER_LEARNING_RATE * gradient
                    for weight, gradient in zip(weights, gradients, strict=True)
                ]
                return _compute_loss(adapted_weights, x[SHOT_COUNT:], y[SHOT_COUNT:])

            loss = tf.reduce_mean(
                tf.map_fn(compute_task_loss, (xs, ys), fn_output_signature=tf.float32)
            )
        optimizer.apply(tape.gradient(loss, variables), variables)

    @tf.function(jit_compile=jit_compile)
    def run_round() -> tf.Tensor:
        for _ in tf.range(STEPS_PER_ROUND):
            run_step()
        return tf.identity(optimizer.iterations)

    run_rounds(lambda: run_round().numpy(), STEPS_PER_ROUND)
