"""The sizes, hyperparameters and data that all subjects share. It imports no framework."""

import dataclasses
import math

import numpy as np

LEARNING_RATE = 1e-3  # Of Adam. The loss is the mean squared error.
ADAM_EPSILON = 1e-7  # Keras's default.
NORM_EPSILON = 1e-5
BATCH_NORM_MOMENTUM = 0.9  # The decay of the moving statistics.

# The channel count and stride of each residual block.
RESNET_BLOCKS = [(64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)]

TRANSFORMER_LAYER_COUNT = 4
TRANSFORMER_WIDTH = 512
TRANSFORMER_HEAD_COUNT = 8
TRANSFORMER_MLP_WIDTH = 2048
TRANSFORMER_DROPOUT_RATE = 0.1


@dataclasses.dataclass(frozen=True)
class Task:
    """A regression task, sized for one platform.

    Attributes:
        name: The name of the network.
        platform: "cpu" or "gpu".
        input_shape: The shape of one example. Images are channels-last.
        input_dtype: The NumPy dtype name of the inputs.
        label_size: The length of one example's float32 label.
        batch_size: The global batch size, which is divided among the devices.
        batch_count: The number of batches in the pool. An epoch is one pass over the pool.
        steps_per_round: The number of steps in one timed round, a multiple of `batch_count`.
    """

    name: str
    platform: str
    input_shape: tuple[int, ...]
    input_dtype: str
    label_size: int
    batch_size: int
    batch_count: int
    steps_per_round: int

    @property
    def precision(self) -> str:
        """The compute dtype. Weights, normalization statistics and the loss are always float32."""
        return "bfloat16" if self.platform == "gpu" else "float32"

    @property
    def epochs_per_round(self) -> int:
        return self.steps_per_round // self.batch_count


TASKS = {
    (task.name, task.platform): task
    for task in [
        Task("mlp", "cpu", (32,), "float32", 7, 64, 256, 4096),
        Task("mlp", "gpu", (32,), "float32", 7, 256, 256, 8192),
        Task("resnet18", "cpu", (64, 64, 3), "uint8", 7, 16, 4, 4),
        Task("resnet18", "gpu", (224, 224, 3), "uint8", 7, 64, 16, 64),
        Task("transformer", "cpu", (32, 64), "float32", 7, 8, 4, 4),
        Task("transformer", "gpu", (128, 64), "float32", 7, 64, 32, 128),
        Task("pose", "cpu", (64, 64, 3), "uint8", 2, 64, 16, 32),
        Task("pose", "gpu", (64, 64, 3), "uint8", 2, 64, 64, 1024),
    ]
}


def get_task(name: str, platform: str) -> Task:
    return TASKS[name, platform]


def create_batch_pool(task: Task, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Returns random inputs and labels, each with the leading axes (batch_count, batch_size)."""
    rng = np.random.default_rng(seed)
    pool_shape = (task.batch_count, task.batch_size)
    if task.input_dtype == "uint8":
        inputs = rng.integers(0, 256, (*pool_shape, *task.input_shape), np.uint8)
    else:
        inputs = rng.standard_normal((*pool_shape, *task.input_shape), np.float32)
    return inputs, rng.standard_normal((*pool_shape, task.label_size), np.float32)


def require_finite_loss(loss: float) -> None:
    """Raises FloatingPointError if `loss` is not finite, so that a diverged run reports no rate."""
    if not math.isfinite(loss):
        raise FloatingPointError(f"The training loss is {loss}.")
