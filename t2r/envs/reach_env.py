"""A multi-step reaching task with a sparse reward."""

from typing import override

import gymnasium
import numpy as np
from PIL import Image, ImageDraw

_LINK_LENGTH = 0.5
_MAX_ROTATION = 0.3
_SUCCESS_DISTANCE = 0.08
_MIN_START_DISTANCE = 0.4
_IMAGE_SIZE = 256

type _Observation = dict[str, np.ndarray]


class ReachEnv(gymnasium.Env):
    """The task of moving the tip of a planar two-link arm, of length 1, to a target.

    An action in [-1, 1] rotates each joint by up to 0.3 radians. A distance below 0.08 gives the
    reward 1 and ends the episode. The observation `state` contains the cosine and sine of each
    link's direction, the target position, and the vector from the tip to the target.

    Args:
        render_mode: None or 'rgb_array'.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = render_mode
        state_space = gymnasium.spaces.Box(-2, 2, (8,), np.float32)
        self.observation_space = gymnasium.spaces.Dict({"state": state_space})
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    @override
    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[_Observation, dict[str, bool]]:
        super().reset(seed=seed)
        rng = self.np_random
        self._target = rng.uniform(0.3, 0.9) * np.exp(1j * rng.uniform(-np.pi, np.pi))
        while True:
            self._joint_angles = rng.uniform(-np.pi, np.pi, 2)
            if abs(self._target - self._compute_links().sum()) >= _MIN_START_DISTANCE:
                return self._get_observation(), {}

    @override
    def step(self, action: np.ndarray) -> tuple[_Observation, float, bool, bool, dict[str, bool]]:
        self._joint_angles = self._joint_angles + _MAX_ROTATION * np.clip(action, -1, 1)
        is_success = bool(abs(self._target - self._compute_links().sum()) < _SUCCESS_DISTANCE)
        return (
            self._get_observation(),
            float(is_success),
            is_success,
            False,
            {"is_success": is_success},
        )

    @override
    def render(self) -> np.ndarray:
        image = Image.new("RGB", (_IMAGE_SIZE,) * 2, (245, 245, 240))
        draw = ImageDraw.Draw(image)
        scale = _IMAGE_SIZE / 2.2
        points = [self._target, 0j, *np.cumsum(self._compute_links())]
        target, *arm = ((scale * (1.1 + z.real), scale * (1.1 - z.imag)) for z in points)
        draw.circle(target, scale * _SUCCESS_DISTANCE, fill=(235, 70, 40))
        draw.line(arm, fill=(60, 90, 140), width=7, joint="curve")
        return np.array(image)

    def _compute_links(self) -> np.ndarray:
        """Returns the vector of each link, as a complex number."""
        return _LINK_LENGTH * np.exp(1j * np.cumsum(self._joint_angles))

    def _get_observation(self) -> _Observation:
        links = self._compute_links()
        points = np.array(
            [*links / _LINK_LENGTH, self._target, self._target - links.sum()], np.complex64
        )
        return {"state": points.view(np.float32)}
