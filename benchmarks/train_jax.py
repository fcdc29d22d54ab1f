"""JAX for the MLP: one compiled scan per epoch, over in-memory data."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import tasks
from benchmarks.record_arrays import load_arrays
from benchmarks.subjects import run_rounds


def _compute_loss(weights: list, x: jax.Array, y: jax.Array) -> jax.Array:
    for kernel, bias in weights[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return jnp.mean(jnp.square(x @ weights[-1][0] + weights[-1][1] - y))


def _run_adam_step(state: tuple, batch: tuple) -> tuple:
    weights, first_moment, second_moment, step = state
    loss, gradients = jax.value_and_grad(_compute_loss)(weights, *batch)
    first_moment = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first_moment, gradients)
    second_moment = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second_moment, gradients)
    step_size = 1e-3 * jnp.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    weights = jax.tree.map(
        lambda w, m, v: w - step_size * m / (jnp.sqrt(v) + 1e-7),
        weights,
        first_moment,
        second_moment,
    )
    return (weights, first_moment, second_moment, step + 1), loss


def train(directory: str) -> None:
    task = tasks.TASKS["mlp"]
    rng = np.random.default_rng(0)
    xs, ys = map(jnp.asarray, load_arrays(directory, task))
    weights = [
        (
            jnp.asarray(rng.normal(0, fan_in**-0.5, (fan_in, fan_out)), jnp.float32),
            jnp.zeros(fan_out),
        )
        for fan_in, fan_out in itertools.pairwise([32, 256, 256, 7])
    ]
    zeros = jax.tree.map(jnp.zeros_like, weights)
    state = weights, zeros, zeros, jnp.float32(1)
    run_epoch = jax.jit(
        lambda state, xs, ys, order: jax.lax.scan(_run_adam_step, state, (xs[order], ys[order]))
    )

    def run_round() -> None:
        nonlocal state
        for _ in range(task.steps_per_round * tasks.BATCH_SIZE // len(xs)):
            state, losses = run_epoch(
                state, xs, ys, rng.permutation(len(xs)).reshape(-1, tasks.BATCH_SIZE)
            )
        losses.block_until_ready()

    run_rounds(run_round, task.steps_per_round)
