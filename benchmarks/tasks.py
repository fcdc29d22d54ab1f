"""The tasks of the training benchmarks. It imports no framework."""

import dataclasses

BATCH_SIZE = 64
WIDE_CONVOLUTIONS = [(64, 1), (64, 2), (128, 1), (128, 2), (256, 1), (256, 2)]  # Channels, stride.
POSE_CONVOLUTIONS = [(3, 2), (3, 2), (3, 1), (3, 1), (3, 1), (1, 1)]  # Size, stride.


@dataclasses.dataclass(frozen=True)
class Task:
    """The feature `x` is a vector, or a JPEG if it has three axes. The label `y` is a vector."""

    x_shape: tuple[int, ...]
    y_size: int
    example_count: int
    steps_per_round: int

    @property
    def has_images(self) -> bool:
        return len(self.x_shape) == 3


TASKS = {
    "mlp": Task((32,), 7, 51_200, 2400),
    "pose": Task((64, 64, 3), 2, 3200, 50),
    "wide_conv": Task((32, 32, 3), 2, 640, 10),
}


def get_record_path(directory: str) -> str:
    return f"{directory}/data/train/data-00000-of-00001.tfrecord"
