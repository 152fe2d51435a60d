"""The features of a frame's units, and their rows in SMAC's observations.

An observation holds the move features, a row for each enemy, a row for each teammate, then the agent's own features.
"""

from commarl.envs.battle.compiling import jit_inline
from commarl.envs.battle.frame import COOLDOWN, ENERGY, HEALTH, SHIELD, TYPE, X, Y, get_action_index, read_unit_value
from commarl.envs.battle.geometry import compute_length
from commarl.envs.battle.records import ALLIES, ENEMIES, HEAL, MOVE_DIRECTIONS, Record, Records
from commarl.utils.arrays import FloatArray

# The columns of another unit's row. The shield is optional. The type bits and a teammate's last action follow.
ROW_FLAG, ROW_DISTANCE, ROW_X, ROW_Y, ROW_HEALTH, ROW_SHIELD = range(6)


@jit_inline
def is_alive(frame: FloatArray, unit_index: int) -> bool:
    return read_unit_value(frame, unit_index, HEALTH) > 0


@jit_inline
def compute_displacement(frame: FloatArray, unit_index: int, other_index: int) -> tuple[float, float, float]:
    """Return the distance, dx and dy from unit `unit_index` to unit `other_index`."""
    x = read_unit_value(frame, other_index, X) - read_unit_value(frame, unit_index, X)
    y = read_unit_value(frame, other_index, Y) - read_unit_value(frame, unit_index, Y)
    return compute_length(x, y), x, y


@jit_inline
def get_unit_type(type_table: Records, frame: FloatArray, unit_index: int) -> Record:
    return type_table[int(read_unit_value(frame, unit_index, TYPE))]


@jit_inline
def get_normalized_vitals(type_table: Records, frame: FloatArray, unit_index: int) -> tuple[float, float, float]:
    """Return the health, shield, and cooldown or a healer's energy, normalized as in SMAC."""
    unit_type = get_unit_type(type_table, frame, unit_index)
    health = read_unit_value(frame, unit_index, HEALTH) / unit_type.max_health
    shield = read_unit_value(frame, unit_index, SHIELD) / unit_type.max_shield if unit_type.max_shield > 0 else 0.0
    cooldown = read_unit_value(frame, unit_index, ENERGY if unit_type.effect == HEAL else COOLDOWN)
    return health, shield, cooldown / unit_type.cooldown_divisor


@jit_inline
def is_in_sight(type_table: Records, frame: FloatArray, agent: int, other_index: int, sight_ratio: float) -> bool:
    distance, _, _ = compute_displacement(frame, agent, other_index)
    return distance < get_unit_type(type_table, frame, agent).sight * sight_ratio


@jit_inline
def is_valid_target(
    rules: Record, type_table: Records, frame: FloatArray, agent: int, target_index: int, requires_range: bool
) -> bool:
    """Return whether `agent` can attack enemy `target_index`, or if it is a healer, heal agent `target_index`."""
    agent_type = get_unit_type(type_table, frame, agent)
    if agent_type.effect == HEAL:
        unit_index = target_index
        if unit_index >= rules.n_agents or get_unit_type(type_table, frame, unit_index).effect == HEAL:
            return False
    else:
        unit_index = rules.n_agents + target_index
        if unit_index >= rules.n_units:
            return False
    if not is_alive(frame, unit_index):
        return False
    distance, _, _ = compute_displacement(frame, agent, unit_index)
    return distance <= agent_type.shoot_range or not requires_range


@jit_inline
def write_type_one_hot(rules: Record, frame: FloatArray, unit_index: int, row: FloatArray, start: int) -> None:
    if rules.n_type_bits > 0:
        team = get_team(rules, unit_index)
        row[start + rules.type_bit[team, int(read_unit_value(frame, unit_index, TYPE))]] = 1


@jit_inline
def write_action_one_hot(rules: Record, frame: FloatArray, agent: int, row: FloatArray, start: int) -> None:
    action = int(frame[get_action_index(rules, agent)])
    if action >= 0:
        row[start + action] = 1


@jit_inline
def get_team(rules: Record, unit_index: int) -> int:
    return ALLIES if unit_index < rules.n_agents else ENEMIES


@jit_inline
def get_row_width(rules: Record, team: int) -> int:
    width = ROW_SHIELD + rules.shield_bit[team] + rules.n_type_bits
    if rules.obs_last_action and team == ALLIES:
        width += rules.n_actions
    return width


@jit_inline
def get_enemy_row_offset(rules: Record, enemy: int) -> int:
    """Return the index at which the row of `enemy`, counted from 0, starts in an observation."""
    return len(MOVE_DIRECTIONS) + enemy * get_row_width(rules, ENEMIES)


@jit_inline
def get_teammate_row_offset(rules: Record, agent: int, teammate: int) -> int:
    """Return the index at which the row of agent `teammate` starts in the observation of `agent`."""
    row_index = teammate - 1 if teammate > agent else teammate
    return get_enemy_row_offset(rules, rules.n_units - rules.n_agents) + row_index * get_row_width(rules, ALLIES)


@jit_inline
def get_offset_divisor(rules: Record, type_table: Records, frame: FloatArray, agent: int, sight_ratio: float) -> float:
    base_sight_range = get_unit_type(type_table, frame, agent).sight
    return base_sight_range * sight_ratio if rules.scaled_sight else base_sight_range


@jit_inline
def write_unit_row(
    rules: Record,
    type_table: Records,
    frame: FloatArray,
    agent: int,
    other_index: int,
    flag: bool,
    divisor: float,
    obs: FloatArray,
    offset: int,
) -> None:
    """Write the row of the living unit `other_index` at `offset` in the observation of `agent`."""
    team = get_team(rules, other_index)
    distance, x, y = compute_displacement(frame, agent, other_index)
    health, shield, _ = get_normalized_vitals(type_table, frame, other_index)
    obs[offset + ROW_FLAG] = flag
    obs[offset + ROW_DISTANCE] = distance / divisor
    obs[offset + ROW_X] = x / divisor
    obs[offset + ROW_Y] = y / divisor
    obs[offset + ROW_HEALTH] = health
    if rules.shield_bit[team]:
        obs[offset + ROW_SHIELD] = shield
    type_offset = offset + ROW_SHIELD + rules.shield_bit[team]
    write_type_one_hot(rules, frame, other_index, obs, type_offset)
    if rules.obs_last_action and team == ALLIES:
        write_action_one_hot(rules, frame, other_index, obs, type_offset + rules.n_type_bits)
