"""Renders PushT with the colors and the sampling of the benchmark's recorded images."""

import numpy as np
from PIL import Image, ImageDraw

ARENA_SIZE = 512

_WALL_COLOR, _GOAL_COLOR, _CONTACT_COLOR = (211, 211, 211), (144, 238, 144), (231, 76, 60)
_BLOCK_OUTLINE_COLOR, _BLOCK_FILL_COLOR = (119, 136, 153), (143, 163, 184)
_AGENT_OUTLINE_COLOR, _AGENT_FILL_COLOR = (65, 105, 225), (78, 126, 255)
_OUTLINE_WIDTH, _AGENT_OUTLINE_WIDTH = 5, 4


def render_scene(
    image_size: tuple[int, int],
    walls: np.ndarray,
    goal_parts: list[np.ndarray],
    block_parts: list[np.ndarray],
    agent_position: np.ndarray,
    agent_radius: int,
    contacts: np.ndarray,
) -> Image.Image:
    """Returns an RGB image of the (width, height) `image_size`.

    The geometry is in arena coordinates. Polygons have the shape (corners, 2), and `contacts` has
    the shape (segments, 2, 2).
    """
    image = Image.new("RGB", (ARENA_SIZE, ARENA_SIZE), "white")
    draw = ImageDraw.Draw(image)
    for part in goal_parts:
        draw.polygon(_round_points(part), _GOAL_COLOR)
    for part in block_parts:
        draw.polygon(_round_points(part), _BLOCK_FILL_COLOR)
        _draw_outline(draw, part, _BLOCK_OUTLINE_COLOR)
    x, y = np.round(agent_position)
    for radius, color in (
        (agent_radius, _AGENT_OUTLINE_COLOR),
        (agent_radius - _AGENT_OUTLINE_WIDTH, _AGENT_FILL_COLOR),
    ):
        draw.ellipse((x - radius, y - radius, x + radius - 1, y + radius - 1), color)
    _draw_outline(draw, walls, _WALL_COLOR)
    for segment in contacts:
        draw.line(_round_points(segment), _CONTACT_COLOR)
    # Unlike `resize`, `transform` does not antialias, and neither do the recorded images.
    extent = (0, 0, ARENA_SIZE, ARENA_SIZE)
    return image.transform(image_size, Image.Transform.EXTENT, extent, Image.Resampling.BILINEAR)


def draw_action_marker(image: Image.Image, action: np.ndarray) -> None:
    """Draws a red cross at `action`, which is in arena coordinates."""
    x, y = action / ARENA_SIZE * image.size
    draw = ImageDraw.Draw(image)
    arm_length = min(image.size) / 24
    width = min(image.size) // 96
    draw.line((x - arm_length, y, x + arm_length, y), "red", width)
    draw.line((x, y - arm_length, x, y + arm_length), "red", width)


def _draw_outline(draw: ImageDraw.ImageDraw, polygon: np.ndarray, color: tuple[int, ...]) -> None:
    closed = np.concatenate([polygon, polygon[:2]])  # The repeated edge rounds the first corner.
    draw.line(_round_points(closed), color, _OUTLINE_WIDTH, "curve")


def _round_points(points: np.ndarray) -> list[tuple[int, int]]:
    return [(round(x), round(y)) for x, y in points.tolist()]
