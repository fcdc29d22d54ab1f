"""Flax and Optax: one compiled scan per epoch, with donated state and device-resident data."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from benchmarks.devices import tasks
from benchmarks.devices.tasks import Task
from benchmarks.subjects import run_rounds
from benchmarks.tasks import POSE_CONVOLUTIONS


class _Network(nn.Module):
    """Creates layers that compute in `task.precision`, with float32 weights and statistics."""

    task: Task

    def _apply_dense(self, x: jax.Array, width: int) -> jax.Array:
        return nn.Dense(width, dtype=self.task.precision)(x)

    def _apply_convolution(
        self, x: jax.Array, channel_count: int, kernel_size: int, stride: int, padding: int
    ) -> jax.Array:
        kernel_shape = (kernel_size, kernel_size)
        dtype = self.task.precision
        return nn.Conv(channel_count, kernel_shape, stride, padding, use_bias=False, dtype=dtype)(x)

    def _apply_layer_norm(self, x: jax.Array, axes: tuple[int, ...] = (-1,)) -> jax.Array:
        return nn.LayerNorm(tasks.NORM_EPSILON, self.task.precision, reduction_axes=axes)(x)


class _MLP(_Network):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(self._apply_dense(x, 256))
        return self._apply_dense(x, self.task.label_size)


class _ResNet18(_Network):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.astype(self.task.precision) * (1 / 255)
        x = nn.relu(self._apply_normalized_convolution(x, 64, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for channel_count, stride in tasks.RESNET_BLOCKS:
            residual = nn.relu(self._apply_normalized_convolution(x, channel_count, 3, stride))
            residual = self._apply_normalized_convolution(residual, channel_count, 3, 1)
            if stride > 1:
                x = self._apply_normalized_convolution(x, channel_count, 1, stride)
            x = nn.relu(x + residual)
        return self._apply_dense(x.mean((1, 2)), self.task.label_size)

    def _apply_normalized_convolution(
        self, x: jax.Array, channel_count: int, kernel_size: int, stride: int
    ) -> jax.Array:
        x = self._apply_convolution(x, channel_count, kernel_size, stride, kernel_size // 2)
        return nn.BatchNorm(
            use_running_average=False,
            momentum=tasks.BATCH_NORM_MOMENTUM,
            epsilon=tasks.NORM_EPSILON,
            dtype=self.task.precision,
        )(x)


class _Transformer(_Network):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width = tasks.TRANSFORMER_WIDTH
        create_dropout = functools.partial(
            nn.Dropout, tasks.TRANSFORMER_DROPOUT_RATE, deterministic=False
        )
        x = self._apply_dense(tokens, width)
        x += self.param("positions", nn.initializers.normal(0.02), x.shape[1:]).astype(x.dtype)
        for _ in range(tasks.TRANSFORMER_LAYER_COUNT):
            x += create_dropout()(self._apply_attention(self._apply_layer_norm(x)))
            hidden = self._apply_dense(self._apply_layer_norm(x), tasks.TRANSFORMER_MLP_WIDTH)
            x += create_dropout()(self._apply_dense(nn.gelu(hidden, approximate=False), width))
        return self._apply_dense(x.mean(1), self.task.label_size)

    def _apply_attention(self, x: jax.Array) -> jax.Array:
        """One fused projection for query, key and value, and cuDNN's flash attention on a GPU."""
        projections = jnp.split(self._apply_dense(x, 3 * x.shape[-1]), 3, -1)
        head_shape = (*x.shape[:2], tasks.TRANSFORMER_HEAD_COUNT, -1)
        attention_output = jax.nn.dot_product_attention(
            *(projection.reshape(head_shape) for projection in projections),
            implementation="cudnn" if self.task.platform == "gpu" else "xla",
        )
        return self._apply_dense(attention_output.reshape(x.shape), x.shape[-1])


class _PoseNetwork(_Network):
    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = images.astype(self.task.precision)
        x -= x.mean((1, 2, 3), keepdims=True)  # SpatialSoftmaxTower centers and does not scale.
        for kernel_size, stride in POSE_CONVOLUTIONS:
            x = self._apply_convolution(x, 32, kernel_size, stride, 0)
            x = nn.relu(self._apply_layer_norm(x, (1, 2, 3)))
        batch_size, height, width, channel_count = x.shape
        grid = np.meshgrid(np.linspace(-1, 1, width), np.linspace(-1, 1, height))
        positions = np.stack(grid, -1).reshape(-1, 2).astype(np.float32)
        weights = nn.softmax(x.reshape(batch_size, -1, channel_count).astype(jnp.float32), 1)
        x = jnp.einsum("bpc,pd->bcd", weights, positions).reshape(batch_size, -1)
        for _ in range(2):
            x = nn.relu(self._apply_layer_norm(self._apply_dense(x, 100)))
        return self._apply_dense(x, self.task.label_size)


_NETWORKS = {"mlp": _MLP, "resnet18": _ResNet18, "transformer": _Transformer, "pose": _PoseNetwork}


def create_network(task: Task) -> nn.Module:
    """Returns the network of `task` in training mode. It takes unscaled inputs."""
    return _NETWORKS[task.name](task)


def train(directory: str, task_name: str, platform: str, device_count: int) -> None:
    task = tasks.get_task(task_name, platform)
    mesh = _create_mesh(platform, device_count)
    replicated_sharding = NamedSharding(mesh, PartitionSpec())
    initialize_state, run_step = _create_training_functions(task)
    state = jax.jit(initialize_state, out_shardings=replicated_sharding)()
    pool = tasks.create_batch_pool(task)
    # XLA's CPU backend converts gradient convolutions to the layout of its optimized kernels only
    # outside of loops, so convolutional networks run one step per call there.
    uses_scan = platform == "gpu" or task.name not in ("resnet18", "pose")
    if uses_scan:
        chunks, partition_spec = [pool], PartitionSpec(None, "batch")
    else:
        chunks, partition_spec = list(zip(*pool, strict=True)), PartitionSpec("batch")
    chunks = jax.device_put(chunks, NamedSharding(mesh, partition_spec))

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=replicated_sharding)
    def run_chunk(state: tuple, chunk: tuple) -> tuple[tuple, jax.Array]:
        return jax.lax.scan(run_step, state, chunk) if uses_scan else run_step(state, chunk)

    def run_round() -> None:
        nonlocal state
        for chunk in chunks * task.epochs_per_round:
            state, losses = run_chunk(state, chunk)
        jax.block_until_ready(state)
        tasks.require_finite_loss(np.asarray(losses).mean())

    run_rounds(run_round, task.steps_per_round)


def _create_mesh(platform: str, device_count: int) -> Mesh:
    jax.config.update("jax_platforms", "cuda" if platform == "gpu" else "cpu")
    if platform == "cpu":
        jax.config.update("jax_num_cpu_devices", device_count)
    devices = jax.devices()
    if len(devices) < device_count:
        raise ValueError(f"device_count is {device_count}, but JAX has only {devices}.")
    return Mesh(np.array(devices[:device_count]), ("batch",), axis_types=(AxisType.Auto,))


def _create_training_functions(task: Task) -> tuple[Callable, Callable]:
    """Returns a function that creates the training state, and one that runs a step."""
    network = create_network(task)
    optimizer = optax.adam(tasks.LEARNING_RATE, eps=tasks.ADAM_EPSILON)

    def initialize_state() -> tuple:
        inputs = jnp.zeros((task.batch_size, *task.input_shape), task.input_dtype)
        key = jax.random.key(0, impl="rbg")  # XLA's own bit generator, instead of Threefry.
        variables = network.init(key, inputs)
        parameters = variables["params"]
        return parameters, variables.get("batch_stats", {}), optimizer.init(parameters), key

    def compute_loss(parameters: Any, statistics: Any, key: jax.Array, batch: tuple) -> tuple:
        inputs, labels = batch
        outputs, new_variables = network.apply(
            {"params": parameters, "batch_stats": statistics},
            inputs,
            rngs={"dropout": key},
            mutable=["batch_stats"],
        )
        return jnp.mean(jnp.square(outputs.astype(jnp.float32) - labels)), new_variables[
            "batch_stats"
        ]

    def run_step(state: tuple, batch: tuple) -> tuple[tuple, jax.Array]:
        parameters, statistics, optimizer_state, key = state
        # Unlike a split, this is dead code in a network without dropout.
        step_key = jax.random.fold_in(key, optax.tree_utils.tree_get(optimizer_state, "count"))
        (loss, statistics), gradients = jax.value_and_grad(compute_loss, has_aux=True)(
            parameters, statistics, step_key, batch
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return (optax.apply_updates(parameters, updates), statistics, optimizer_state, key), loss

    return initialize_state, run_step
