"""Battles with a random sight ratio for each episode."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from commarl.envs.battle.scenario import Scenario
from commarl.envs.battle.settings import BattleSettings
from commarl.envs.interface import View
from commarl.envs.simulator.env import BattleEnv
from commarl.envs.simulator.epo import EpoEnv
from commarl.runtime.jit_random import random_uniform
from commarl.utils.arrays import BoolArray, FloatArray, IntArray, SeedArray


class VariedSightEnv(BattleEnv):
    """Sight ratios are log-uniform within `bounds`. A frame is a `BattleEnv` frame followed by its ratio."""

    def __init__(self, scenario: Scenario, settings: BattleSettings, seeds: SeedArray, bounds: list[float]) -> None:
        super().__init__(scenario, settings, seeds)
        self.min_ratio, self.max_ratio = bounds
        self.sight_rng_states = ~np.array(seeds, np.uint64)
        self.base_frame = self.frame  # the array that the base class writes
        self.frame = np.column_stack([self.base_frame, self.sight_ratios])

    def reset(self, which: BoolArray) -> None:
        for env_index in np.flatnonzero(which).tolist():
            self.sight_ratios[env_index] = self.min_ratio * (self.max_ratio / self.min_ratio) ** random_uniform(
                self.sight_rng_states, env_index
            )
        super().reset(which)
        self.frame[:, :-1] = self.base_frame
        self.frame[:, -1] = self.sight_ratios

    def step(self, actions: IntArray) -> None:
        super().step(actions)
        self.frame[:, :-1] = self.base_frame

    def expand(self, frames: FloatArray, sight_ratios: FloatArray | None = None) -> View:
        return super().expand(frames[:, :-1], frames[:, -1] if sight_ratios is None else sight_ratios)

    def get_internal_arrays(self) -> dict[str, NDArray[Any]]:
        # Saved states depend on these keys.
        return super().get_internal_arrays() | {
            "plain_frame": self.base_frame,
            "ratios": self.sight_ratios,
            "sight_streams": self.sight_rng_states,
        }


class VariedSightEpoEnv(VariedSightEnv, EpoEnv):
    """A frame is an `EpoEnv` frame followed by its sight ratio."""
