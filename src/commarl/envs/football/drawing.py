"""Top-down rendering of a football pitch. The agents attack to the right."""

import numpy as np
from PIL import Image, ImageDraw

from commarl.envs.football.layout import PitchLayout
from commarl.envs.interface import RenderedFrame
from commarl.utils.arrays import FloatArray

IMAGE_SIZE = np.array([900, 600])
PIXELS_PER_UNIT = np.array([410, 630])  # the engine's unit is 54.4 m along the pitch and 83.6 m across it
LINE_COLOR, AGENT_COLOR, TEAMMATE_COLOR, OPPONENT_COLOR = "#adbac7", "#539bf5", "#9cc3f0", "#e5534b"


def draw_pitch(pitch: PitchLayout, frame: FloatArray) -> RenderedFrame:
    image = Image.new("RGB", (int(IMAGE_SIZE[0]), int(IMAGE_SIZE[1])), "#1f4429")
    image_draw = ImageDraw.Draw(image)

    def compute_box(x0: float, x1: float, half_width: float) -> list[float]:
        return (
            (np.array([[min(x0, x1), -half_width], [max(x0, x1), half_width]]) * PIXELS_PER_UNIT + IMAGE_SIZE / 2)
            .ravel()
            .tolist()
        )

    image_draw.ellipse(compute_box(-0.168, 0.168, 0.109), outline=LINE_COLOR)
    for side in (-1, 1):
        for marking in (
            compute_box(0, side, 0.42),
            compute_box(0.7 * side, side, 0.24),
            compute_box(side, 1.04 * side, 0.044),
        ):
            image_draw.rectangle(marking, outline=LINE_COLOR)

    positions = (pitch.get_entities(frame[None])[0, :, :2] * PIXELS_PER_UNIT + IMAGE_SIZE / 2).astype(np.float32)
    for index, position in enumerate(positions[:-1].tolist()):
        if index >= pitch.scenario.left:
            image_draw.circle(position, 9, OPPONENT_COLOR)
        elif index >= pitch.n_agents:
            image_draw.circle(position, 9, TEAMMATE_COLOR)
        else:
            image_draw.circle(position, 9, AGENT_COLOR)
            image_draw.text(position, str(index), "white", anchor="mm", font_size=13)
    image_draw.circle(positions[-1].tolist(), 4, "white", "black")
    return RenderedFrame(image, positions[: pitch.n_agents])
