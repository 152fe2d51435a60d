"""Rendering of AliceBob's grid: agents are circles, keys are squares and goals are diamonds."""

import numpy as np
from PIL import Image, ImageDraw

from commarl.envs.alice_bob.rules import GRID_SIZE, PRESENT
from commarl.envs.interface import RenderedFrame
from commarl.utils.arrays import FloatArray, IntArray

CELL_PIXELS = 56
PAIR_COLORS = ("#e5534b", "#539bf5", "#57ab5a", "#daaa3f")


def draw_grid(entities: FloatArray, identities: IntArray, n_agents: int, radius: int) -> RenderedFrame:
    """`entities` [E,3] holds x, y and presence."""
    image = Image.new("RGB", ((GRID_SIZE + 2) * CELL_PIXELS,) * 2, "#14181d")
    image_draw = ImageDraw.Draw(image, "RGBA")
    for x, y in np.ndindex(GRID_SIZE, GRID_SIZE):
        image_draw.rectangle(
            [
                (x + 1) * CELL_PIXELS + 1,
                (y + 1) * CELL_PIXELS + 1,
                (x + 2) * CELL_PIXELS - 1,
                (y + 2) * CELL_PIXELS - 1,
            ],
            "#2d333b",
        )
    centers = (entities[:, :2] + 0.5) * CELL_PIXELS
    n_pairs = (len(entities) - n_agents) // 2
    for index, (x, y) in enumerate(centers.tolist()):
        if index < n_agents:
            if radius < GRID_SIZE:
                half_width = (radius + 0.5) * CELL_PIXELS
                image_draw.rectangle(
                    [x - half_width, y - half_width, x + half_width, y + half_width], "#ffffff14", "#ffffff50"
                )
            image_draw.ellipse([x - 20, y - 20, x + 20, y + 20], "#f0f3f6")
            image_draw.text((x, y), "ABCDE"[identities[index]], "#14181d", anchor="mm", font_size=24)
        elif entities[index, PRESENT]:
            is_goal, pair = divmod(index - n_agents, n_pairs)
            image_draw.regular_polygon((x, y, 22), n_sides=4, rotation=45 if is_goal else 0, fill=PAIR_COLORS[pair])
    return RenderedFrame(image, centers[:n_agents])
