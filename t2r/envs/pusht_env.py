"""The PushT task (Florence et al. 2021; Chi et al. 2023), with gym-pusht's interface.

gym-pusht needs pygame and pymunk 6, which have no wheels for Python 3.14. The constants here are
those of the benchmark, so that scores are comparable with published ones.
"""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from PIL import Image

from t2r.envs.pusht_rendering import ARENA_SIZE, draw_action_marker, render_scene
from t2r.errors import T2RError, import_extra

pymunk = import_extra("pymunk", "pusht", "The PushT simulator")
shapely = import_extra("shapely", "pusht", "The PushT simulator")

type Observation = np.ndarray | dict[str, np.ndarray]

_WALL_CORNERS = ((5, 506), (5, 5), (506, 5), (506, 506))
_WALL_RADIUS = 2
_AGENT_RADIUS = 15
_BAR = ((60, 0), (60, 30), (-60, 30), (-60, 0))
_STEM = ((15, 30), (15, 120), (-15, 120), (-15, 30))
_BLOCK_OUTLINE = (_BAR[2], _BAR[3], _BAR[0], _BAR[1], *_STEM)
_BLOCK_CENTER_OF_GRAVITY = (0, 45)
_GOAL_POSE = (256, 256, np.pi / 4)
_SUCCESS_COVERAGE = 0.95
_POSITION_GAIN = 100
_VELOCITY_GAIN = 20
_PHYSICS_STEP_SECONDS = 0.01
_PHYSICS_STEPS_PER_ACTION = 10


class PushTEnv(gymnasium.Env[Observation, np.ndarray]):
    """A circular agent pushes a T-shaped block onto a fixed goal pose.

    The action is the agent's target position, in [0, 512] on each axis. The reward is the fraction
    of the goal that the block covers, divided by 0.95 and clipped to 1. Coverage above 0.95 is a
    success, and ends the episode.

    Args:
        obs_type: 'state' is the agent's position, the block's position and the block's angle.
            'pixels' is an image. 'pixels_agent_pos' is a dict of `pixels` and `agent_pos`.
            'environment_state_agent_pos' has the block's eight corners instead of the image.
        render_mode: 'rgb_array' or None.
        block_cog: The block's center of gravity, in its own frame.
        damping: The fraction of the block's velocity that remains after a second. The default is 0.
        observation_width: The width of `pixels`.
        observation_height: The height of `pixels`.
        visualization_width: The width of the image that `render` returns.
        visualization_height: The height of that image.

    Raises:
        T2RError: `obs_type` is unknown.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(
        self,
        obs_type: str = "state",
        render_mode: str | None = "rgb_array",
        block_cog: Sequence[float] | None = None,
        damping: float | None = None,
        observation_width: int = 96,
        observation_height: int = 96,
        visualization_width: int = 680,
        visualization_height: int = 680,
    ) -> None:
        position = spaces.Box(0, ARENA_SIZE, (2,), np.float64)
        corners = spaces.Box(0, ARENA_SIZE, (16,), np.float64)
        pixels = spaces.Box(0, 255, (observation_height, observation_width, 3), np.uint8)
        observation_spaces: dict[str, spaces.Space] = {
            "state": spaces.Box(0, np.array([*[ARENA_SIZE] * 4, 2 * np.pi]), dtype=np.float64),
            "pixels": pixels,
            "pixels_agent_pos": spaces.Dict(pixels=pixels, agent_pos=position),
            "environment_state_agent_pos": spaces.Dict(
                environment_state=corners, agent_pos=position
            ),
        }
        if obs_type not in observation_spaces:
            raise T2RError(f"obs_type must be one of {list(observation_spaces)}, got {obs_type!r}.")
        self.observation_space = observation_spaces[obs_type]
        self.action_space = spaces.Box(0, ARENA_SIZE, (2,), np.float32)
        self.obs_type = obs_type
        self.render_mode = render_mode
        self._center_of_gravity = _BLOCK_CENTER_OF_GRAVITY if block_cog is None else block_cog
        self._damping = damping or 0.0
        self._observation_size = observation_width, observation_height
        self._visualization_size = visualization_width, visualization_height
        self._goal = shapely.Polygon(_transform_points(_BLOCK_OUTLINE, _GOAL_POSE))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Sequence[float]] | None = None
    ) -> tuple[Observation, dict[str, object]]:
        """Starts from a random state, or from the five values of `options['reset_to_state']`."""
        super().reset(seed=seed)
        state = (options or {}).get("reset_to_state")
        if state is None:
            rng = self.np_random
            limits = [(50, 450), (50, 450), (100, 400), (100, 400)]
            state = [*(float(rng.integers(*limit)) for limit in limits), rng.uniform(-np.pi, np.pi)]
        self._create_space()
        self.agent.position, self.block.position = tuple(state[:2]), tuple(state[2:4])
        # The block rotates about its center of gravity, which moves `position`. The benchmark's
        # initial states depend on this order.
        self.block.angle = state[4]
        self.space.step(_PHYSICS_STEP_SECONDS)
        self._last_action: np.ndarray | None = None
        return self._get_observation(), self._get_info() | {"is_success": False}

    def step(self, action: np.ndarray) -> tuple[Observation, float, bool, bool, dict[str, object]]:
        """Moves the agent toward `action` with a PD controller, for a tenth of a second."""
        self._last_action = np.array(action, np.float64)
        target = pymunk.Vec2d(*self._last_action.tolist())
        agent = self.agent
        for _ in range(_PHYSICS_STEPS_PER_ACTION):
            velocity = agent.velocity
            acceleration = _POSITION_GAIN * (target - agent.position) - _VELOCITY_GAIN * velocity
            agent.velocity = velocity + acceleration * _PHYSICS_STEP_SECONDS
            self.space.step(_PHYSICS_STEP_SECONDS)
        block = shapely.Polygon(self._get_block_points(_BLOCK_OUTLINE))
        coverage = self._goal.intersection(block).area / self._goal.area
        is_success = coverage > _SUCCESS_COVERAGE
        info = self._get_info() | {"is_success": is_success, "coverage": coverage}
        reward = min(coverage / _SUCCESS_COVERAGE, 1.0)
        return self._get_observation(), reward, is_success, False, info

    def render(self) -> np.ndarray:
        """Returns an RGB image of the scene, with a marker at the last action."""
        image = self._render_scene(self._visualization_size)
        if self._last_action is not None:
            draw_action_marker(image, self._last_action)
        return np.array(image)

    def _create_space(self) -> None:
        self.space = pymunk.Space()
        self.space.damping = self._damping
        for index, corner in enumerate(_WALL_CORNERS):
            end = _WALL_CORNERS[(index + 1) % len(_WALL_CORNERS)]
            self.space.add(pymunk.Segment(self.space.static_body, corner, end, _WALL_RADIUS))
        self.agent = pymunk.Body(body_type=pymunk.Body.KINEMATIC)
        self.agent.position = (256, 400)
        self.space.add(self.agent, pymunk.Circle(self.agent, _AGENT_RADIUS))
        # The benchmark counts the bar's moment of inertia twice, and omits the stem's.
        self.block = pymunk.Body(1, 2 * pymunk.moment_for_poly(1, _BAR))
        self.block.center_of_gravity = tuple(self._center_of_gravity)
        self.block.position = (256, 300)
        self.space.add(self.block, pymunk.Poly(self.block, _BAR), pymunk.Poly(self.block, _STEM))

    def _get_block_points(self, points: Sequence[Sequence[float]]) -> np.ndarray:
        return _transform_points(points, (*self.block.position, self.block.angle))

    def _get_observation(self) -> Observation:
        position = np.array(self.agent.position)
        if self.obs_type == "state":
            return np.array([*position, *self.block.position, self.block.angle % (2 * np.pi)])
        if self.obs_type == "environment_state_agent_pos":
            corners = [point for part in (_BAR, _STEM) for point in (part[-1], *part[:-1])]
            return {
                "environment_state": self._get_block_points(corners).ravel(),
                "agent_pos": position,
            }
        pixels = np.array(self._render_scene(self._observation_size))
        return pixels if self.obs_type == "pixels" else {"pixels": pixels, "agent_pos": position}

    def _get_info(self) -> dict[str, object]:
        return {
            "pos_agent": np.array(self.agent.position),
            "vel_agent": np.array(self.agent.velocity),
            "block_pose": np.array([*self.block.position, self.block.angle]),
            "goal_pose": np.array(_GOAL_POSE),
        }

    def _render_scene(self, image_size: tuple[int, int]) -> Image.Image:
        contacts: list[tuple[Sequence[float], Sequence[float]]] = []

        def append_contacts(arbiter: Any) -> None:
            contact_set = arbiter.contact_point_set
            margin = 2 * contact_set.normal
            for point in contact_set.points:
                contacts.append((point.point_a - margin, point.point_b + margin))

        self.block.each_arbiter(append_contacts)
        return render_scene(
            image_size,
            walls=np.array(_WALL_CORNERS),
            goal_parts=[_transform_points(part, _GOAL_POSE) for part in (_BAR, _STEM)],
            block_parts=[self._get_block_points(part) for part in (_BAR, _STEM)],
            agent_position=np.array(self.agent.position),
            agent_radius=_AGENT_RADIUS,
            contacts=np.array(contacts),
        )


def _transform_points(points: Sequence[Sequence[float]], pose: Sequence[float]) -> np.ndarray:
    """Maps points from the frame of a body with the pose (x, y, angle) to the arena's frame."""
    cosine, sine = np.cos(pose[2]), np.sin(pose[2])
    return np.array(points) @ [[cosine, sine], [-sine, cosine]] + pose[:2]
