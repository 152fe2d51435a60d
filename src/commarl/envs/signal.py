"""A minimal task that requires communication: one agent observes a symbol, and all agents must output it."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from commarl.envs.interface import (
    NO_INDEX,
    BatchedEnv,
    EntityIndex,
    EntityLayout,
    EnvSettings,
    RenderedFrame,
    TaskSpec,
    View,
)
from commarl.errors import format_unknown_name
from commarl.runtime.jit_random import random_integer
from commarl.utils.arrays import BoolArray, FloatArray, IntArray, SeedArray

N_SYMBOLS = 4  # without communication, the win rate is 1/4
AGENT_COUNTS = {"pair": 2, "trio": 3}


class SignalSettings(EnvSettings):
    SERIES: ClassVar = {"all": list(AGENT_COUNTS)}

    @classmethod
    def get_task_name(cls, task: str) -> str:
        if task not in AGENT_COUNTS:
            raise ValueError(format_unknown_name("map", task, AGENT_COUNTS))
        return task

    def get_backend_label(self) -> str:
        return "signal-v1"

    def make(self, task: str, seeds: SeedArray) -> BatchedEnv:
        return Signal(task, seeds)


class Signal(BatchedEnv):
    """A frame is the symbol. The state and agent 0's observation are its one-hot; other agents observe zeros."""

    def __init__(self, task: str, seeds: SeedArray) -> None:
        n_agents = AGENT_COUNTS[task]
        source = np.full((n_agents, N_SYMBOLS + 1), NO_INDEX)
        source[0, :N_SYMBOLS] = range(N_SYMBOLS)
        constant = np.zeros((n_agents, N_SYMBOLS + 1), np.float32)
        constant[0, N_SYMBOLS] = 1
        rows = EntityIndex(source, constant, present=np.full(n_agents, NO_INDEX))
        layout = EntityLayout(
            observed=rows,
            state=rows,
            position_columns=(0, 1),
            n_untargeted_actions=N_SYMBOLS,
            targets=np.zeros(0, np.int64),
        )
        spec = TaskSpec(
            task,
            n_agents,
            n_actions=N_SYMBOLS,
            obs_size=N_SYMBOLS,
            state_size=N_SYMBOLS,
            episode_limit=1,
            entities=layout,
        )
        super().__init__(spec, len(seeds), frame_size=1)
        self.rng_states = seeds.copy()

    def reset(self, which: BoolArray) -> None:
        self.frame[which, 0] = [
            random_integer(self.rng_states, env_index, N_SYMBOLS) for env_index in np.flatnonzero(which).tolist()
        ]
        self.terminated[which] = False
        for destination, source_array in zip(self.view, self.expand(self.frame), strict=True):
            destination[...] = source_array

    def step(self, actions: IntArray) -> None:
        running = self.check_actions(actions)
        self.reward[:] = running & (actions == self.frame).all(1)
        self.info["battle_won"][running] = self.reward[running]
        self.terminated[:] = True

    def expand(self, frames: FloatArray) -> View:
        view = View.empty(self.spec, len(frames))
        view.obs[:, 0] = view.state[:] = frames == np.arange(N_SYMBOLS)
        view.avail[:] = view.alive[:] = True
        return view

    def draw(self, index: int) -> RenderedFrame:
        image = Image.new("RGB", (480, 320), "#14181d")
        image_draw = ImageDraw.Draw(image)
        centers = np.array([(120, 160), (360, 80), (360, 240)], np.float32)[: self.spec.n_agents]
        for agent, (x, y) in enumerate(centers.tolist()):
            image_draw.ellipse([x - 30, y - 30, x + 30, y + 30], "#f0f3f6")
            image_draw.text(
                (x, y), "?" if agent else f"{self.frame[index, 0]:.0f}", "#14181d", anchor="mm", font_size=30
            )
        return RenderedFrame(image, centers)

    def get_internal_arrays(self) -> dict[str, NDArray[Any]]:
        return {"streams": self.rng_states}
