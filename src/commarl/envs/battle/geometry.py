"""Geometry that the simulator's rules and the observation features share."""

import math

from commarl.envs.battle.compiling import jit_fastmath


@jit_fastmath
def compute_length(x: float, y: float) -> float:
    return math.sqrt(x * x + y * y)
