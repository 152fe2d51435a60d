"""A frame: one time step of a battle as float32 [U * N_COLUMNS + N + 1], for U units and N agents.

It holds the unit table, allies first; each agent's last action, or -1 before the first step; and the step count.
"""

import numpy as np

from commarl.envs.battle.compiling import jit_inline
from commarl.envs.battle.records import Record, Records
from commarl.utils.arrays import FloatArray

N_COLUMNS = 7
TYPE, X, Y, HEALTH, SHIELD, COOLDOWN, ENERGY = range(N_COLUMNS)  # TYPE indexes UNIT_NAMES; a dead unit has health 0
STEP = -1


def compute_frame_size(n_agents: int, n_units: int) -> int:
    return n_units * N_COLUMNS + n_agents + 1


@jit_inline
def get_action_index(rules: Record, agent: int) -> int:
    return rules.n_units * N_COLUMNS + agent


@jit_inline
def read_unit_value(frame: FloatArray, unit: int, column: int) -> float:
    """Return one value of the unit table as float64, so that range checks on distances are exact to float32."""
    return np.float64(frame[unit * N_COLUMNS + column])


@jit_inline
def write_units(units: Records, frame: FloatArray) -> None:
    for index, unit in enumerate(units):
        # The cooldown is negative during a wind-up, which the game reports as 0.
        row = (float(unit.type), unit.x, unit.y, unit.health, unit.shield, max(unit.cooldown, 0.0), unit.energy)
        for column in range(N_COLUMNS):
            frame[index * N_COLUMNS + column] = row[column]
