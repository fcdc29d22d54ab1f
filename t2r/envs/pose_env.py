"""A one-step pointing task with a software-rendered camera."""

from typing import override

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from t2r.errors import T2RError

IMAGE_SIZE = 64
_MAX_BLOCK_COORDINATE = 0.8
SUCCESS_DISTANCE = 0.1

_SUPERSAMPLING = 3
_CAMERA_POSITION = np.array([1.1, -2.9, 2.9])
_FOCAL_LENGTH = 1.45
_SQUARE = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
_BLOCK_HALF_SIZE = np.array([0.14, 0.09])
_BLOCK_HEIGHT = 0.14
_TABLE_HEIGHT = 0.7

type _Observation = dict[str, np.ndarray]
type _Info = dict[str, np.ndarray | bool]


class PoseEnv(gymnasium.Env):
    """The task of pointing at a block that has a random position and angle on a table.

    An episode has one step. The observation `state/image` is a 64x64 camera image. The action is a
    position on the table, whose edges are at -1 and 1. The reward is the negative distance to the
    block, whose position is `info["target_pose"]`.

    Args:
        render_mode: None or 'rgb_array'.
        offset: The (x, y) calibration error of the arm, which is not visible in the image. Actions
            and `target_pose` include it.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None, offset: ArrayLike = (0, 0)) -> None:
        self.render_mode = render_mode
        self._offset = np.asarray(offset, np.float32)
        if self._offset.shape != (2,):
            raise T2RError(f"offset must be two numbers, got {offset!r}.")
        image_space = gymnasium.spaces.Box(0, 255, (IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        self.observation_space = gymnasium.spaces.Dict({"state/image": image_space})
        self.action_space = gymnasium.spaces.Box(self._offset - 1, self._offset + 1)
        self._background = _draw_background()

    @override
    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[_Observation, _Info]:
        super().reset(seed=seed)
        rng = self.np_random
        position = rng.uniform(-_MAX_BLOCK_COORDINATE, _MAX_BLOCK_COORDINATE, 2).astype(np.float32)
        self._target = position + self._offset
        self._scene = self._background.copy()
        color = np.array([235, 70, 40]) + rng.uniform(-20, 20, 3)
        _draw_block(ImageDraw.Draw(self._scene), position, rng.uniform(0, np.pi), color)
        pixels = np.asarray(self._scene.reduce(_SUPERSAMPLING))
        brightness = np.float32(rng.uniform(0.7, 1))
        self._image = (pixels * brightness).astype(np.uint8)
        return {"state/image": self._image.copy()}, {"target_pose": self._target.copy()}

    @override
    def step(self, action: np.ndarray) -> tuple[_Observation, float, bool, bool, _Info]:
        distance = float(np.linalg.norm(action - self._target))
        if self.render_mode:
            x, y = _project_points(np.array([action - self._offset]), 0)[0]
            ImageDraw.Draw(self._scene).ellipse(
                [x - 5, y - 5, x + 5, y + 5], outline="blue", width=2
            )
        info: _Info = {
            "target_pose": self._target.copy(),
            "is_success": distance < SUCCESS_DISTANCE,
        }
        return {"state/image": self._image.copy()}, -distance, True, False, info

    def render(self) -> np.ndarray:
        """Returns the scene at three times the camera resolution, with a ring at the action."""
        return np.array(self._scene)


def _compute_camera_axes() -> np.ndarray:
    forward = -_CAMERA_POSITION / np.linalg.norm(_CAMERA_POSITION)
    right = np.cross(forward, [0, 0, 1])
    right /= np.linalg.norm(right)
    return np.stack([right, np.cross(forward, right), forward], 1)


_CAMERA_AXES = _compute_camera_axes()


def _project_points(points: np.ndarray, height: float) -> list[tuple[float, ...]]:
    """Returns the pixel coordinates of (x, y) `points` at `height` above the table."""
    height_offset = (height - _CAMERA_POSITION[2]) * _CAMERA_AXES[2]
    camera_points = (points - _CAMERA_POSITION[:2]) @ _CAMERA_AXES[:2] + height_offset
    image_points = 0.5 + _FOCAL_LENGTH * camera_points[:, :2] / camera_points[:, 2:]
    return list(map(tuple, (image_points * IMAGE_SIZE * _SUPERSAMPLING).tolist()))


def _draw_prism(
    draw: ImageDraw.ImageDraw,
    corners: np.ndarray,
    low: float,
    high: float,
    color: np.ndarray | tuple[int, ...],
) -> None:
    bottom, top = _project_points(corners, low), _project_points(corners, high)
    for start, end in zip(range(4), (1, 2, 3, 0), strict=True):
        is_facing_camera = top[start][0] < top[end][0]
        if is_facing_camera:
            shade = tuple(int(value * (0.6, 0.75)[start % 2]) for value in color)
            draw.polygon([bottom[start], bottom[end], top[end], top[start]], fill=shade)
    draw.polygon(top, fill=tuple(map(int, color)))


def _draw_block(
    draw: ImageDraw.ImageDraw, center: np.ndarray, angle: float, color: np.ndarray
) -> None:
    rotation = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
    _draw_prism(draw, center + _SQUARE * _BLOCK_HALF_SIZE @ rotation, 0, _BLOCK_HEIGHT, color)


def _draw_background() -> Image.Image:
    background = Image.new("RGB", (IMAGE_SIZE * _SUPERSAMPLING,) * 2, (205, 210, 215))
    draw = ImageDraw.Draw(background)
    for x, y in np.ndindex(10, 9):
        if (x + y) % 2:
            tile = _project_points(_SQUARE / 2 + [x - 6, y - 2], -_TABLE_HEIGHT)
            draw.polygon(tile, fill=(150, 165, 185))
    for corner in _SQUARE:
        _draw_prism(draw, 0.88 * corner + 0.06 * _SQUARE, -_TABLE_HEIGHT, -0.08, (110, 85, 60))
    _draw_prism(draw, _SQUARE, -0.08, 0, (215, 185, 140))
    return background
