"""`shared_view` on both backends: each living agent observes every unit that a living agent observes."""

import numpy as np

from commarl.envs.battle.compiling import jit_inline
from commarl.envs.battle.features import (
    ROW_HEALTH,
    get_enemy_row_offset,
    get_offset_divisor,
    get_teammate_row_offset,
    is_alive,
    is_valid_target,
    write_unit_row,
)
from commarl.envs.battle.records import Record, Records
from commarl.runtime.jit import jit_kernel
from commarl.utils.arrays import FloatArray


@jit_kernel()
def share_views(
    rule_table: Records, type_table: Records, frames: FloatArray, sight_ratio: float, obs: FloatArray
) -> None:
    """Apply `share_view` to the observations `obs` [M,N,obs_size] of `frames` [M,frame_size]."""
    for index in range(len(frames)):
        share_view(rule_table[0], type_table, frames[index], sight_ratio, obs[index])


@jit_kernel(_nrt=False)
def share_view(rules: Record, type_table: Records, frame: FloatArray, sight_ratio: float, obs: FloatArray) -> None:
    """Fill the empty rows of living teammates, and of enemies that any agent observes, in `obs` [N,obs_size]."""
    for agent in range(rules.n_agents):
        if not is_alive(frame, agent):
            continue
        divisor = get_offset_divisor(rules, type_table, frame, agent, np.float64(sight_ratio))
        for teammate in range(rules.n_agents):
            offset = get_teammate_row_offset(rules, agent, teammate)
            if teammate != agent and is_alive(frame, teammate) and obs[agent, offset + ROW_HEALTH] == 0:
                write_unit_row(rules, type_table, frame, agent, teammate, True, divisor, obs[agent], offset)
        for enemy in range(rules.n_units - rules.n_agents):
            offset = get_enemy_row_offset(rules, enemy)
            if obs[agent, offset + ROW_HEALTH] == 0 and _is_row_observed(obs, offset):
                flag = is_valid_target(rules, type_table, frame, agent, enemy, True)
                unit_index = rules.n_agents + enemy
                write_unit_row(rules, type_table, frame, agent, unit_index, flag, divisor, obs[agent], offset)


@jit_inline
def _is_row_observed(obs: FloatArray, offset: int) -> bool:
    """Return whether the enemy row at `offset` is filled in any agent's observation."""
    for agent in range(len(obs)):  # noqa: SIM110 (Numba does not compile generator expressions)
        if obs[agent, offset + ROW_HEALTH] > 0:
            return True
    return False
