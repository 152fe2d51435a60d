"""AliceBob's rules, on an 8 x 8 grid surrounded by walls.

A frame holds (x, y, present) for the agents, the keys and the goals, then the step count. Key k opens goal k.
An observation holds the codes of the 3 x 3 cells around the agent, its position, and (code, dx, dy) for
every other entity, or zeros if it is not visible. The state is the frame without the step count.
"""

from numba import prange

from commarl.runtime.jit import jit_kernel
from commarl.runtime.jit_random import random_integer
from commarl.utils.arrays import BoolArray, FloatArray, IntArray, SeedArray

GRID_SIZE = 8
EPISODE_LIMIT = 50
MOVES = ((0, -1), (0, 1), (-1, 0), (1, 0), (0, 0))  # up, down, left, right, stay
EMPTY, WALL, FIRST_CODE = 0, 1, 2  # a cell's code; an entity's is FIRST_CODE plus its identity
N_COLUMNS = 3  # per entity in a frame
X, Y, PRESENT = range(N_COLUMNS)
STEP = -1
CENTER_CELL, OBS_POSITION, OBS_OTHERS = 4, 9, 11  # indices in an observation

WIN_REWARD = 5.0
PAIR_REWARD = 1.0
STEP_COST = 0.1
COLLISION_COST = 0.5


@jit_kernel()
def _find_occupant(frame: FloatArray, start: int, stop: int, x: float, y: float) -> int:
    """Return the first entity in range(start, stop) that occupies cell (x, y), or -1."""
    for entity in range(start, stop):
        if (
            frame[N_COLUMNS * entity + X] == x
            and frame[N_COLUMNS * entity + Y] == y
            and frame[N_COLUMNS * entity + PRESENT] > 0
        ):
            return entity
    return -1


@jit_kernel()
def _is_wall(x: float, y: float) -> bool:
    return min(x, y) < 1 or max(x, y) > GRID_SIZE


@jit_kernel()
def _compute_offset(frame: FloatArray, agent: int, entity: int) -> tuple[float, float]:
    """Return the position of `agent` minus that of `entity`."""
    dx = frame[N_COLUMNS * agent + X] - frame[N_COLUMNS * entity + X]
    dy = frame[N_COLUMNS * agent + Y] - frame[N_COLUMNS * entity + Y]
    return dx, dy


@jit_kernel()
def _is_in_view(frame: FloatArray, observers: range, entity: int, radius: int) -> bool:
    """Return whether `entity` is within `radius` cells, along both axes, of one of the agents `observers`."""
    for agent in observers:
        dx, dy = _compute_offset(frame, agent, entity)
        if max(abs(dx), abs(dy)) <= radius:
            return True
    return False


@jit_kernel()
def write_view(
    frame: FloatArray,
    identities: IntArray,
    radius: int,
    shared_view: bool,
    obs: FloatArray,
    state: FloatArray,
    avail: BoolArray,
    alive: BoolArray,
) -> None:
    n_agents, n_entities = len(obs), len(identities)
    state[:] = frame[:STEP]
    alive[:] = True
    obs[:] = 0
    for agent in range(n_agents):
        x, y = frame[N_COLUMNS * agent + X], frame[N_COLUMNS * agent + Y]
        for cell in range(9):
            cell_x, cell_y = x + cell % 3 - 1, y + cell // 3 - 1
            entity = agent if cell == CENTER_CELL else _find_occupant(frame, 0, n_entities, cell_x, cell_y)
            background_code = WALL if _is_wall(cell_x, cell_y) else EMPTY
            obs[agent, cell] = FIRST_CODE + identities[entity] if entity >= 0 else background_code
        obs[agent, OBS_POSITION], obs[agent, OBS_POSITION + 1] = x, y
        observers = range(n_agents) if shared_view else range(agent, agent + 1)
        for entity in range(n_entities):
            dx, dy = _compute_offset(frame, agent, entity)
            if (
                entity != agent
                and frame[N_COLUMNS * entity + PRESENT] > 0
                and _is_in_view(frame, observers, entity, radius)
            ):
                row = entity - 1 if entity > agent else entity  # the agent has no row for itself
                offset = OBS_OTHERS + 3 * row
                obs[agent, offset] = FIRST_CODE + identities[entity]
                obs[agent, offset + 1], obs[agent, offset + 2] = dx, dy
        for action, (move_x, move_y) in enumerate(MOVES):
            next_x, next_y = x + move_x, y + move_y
            avail[agent, action] = (
                not _is_wall(next_x, next_y) and _find_occupant(frame, n_agents, n_entities, next_x, next_y) < 0
            )


@jit_kernel(parallel=True)
def write_views(
    frames: FloatArray,
    which: BoolArray,
    identities: IntArray,
    radius: int,
    shared_view: bool,
    obs: FloatArray,
    state: FloatArray,
    avail: BoolArray,
    alive: BoolArray,
) -> None:
    for env_index in prange(len(frames)):
        if which[env_index]:
            write_view(
                frames[env_index],
                identities,
                radius,
                shared_view,
                obs[env_index],
                state[env_index],
                avail[env_index],
                alive[env_index],
            )


@jit_kernel()
def reset_all(frames: FloatArray, which: BoolArray, rng_states: SeedArray, n_agents: int, n_pairs: int) -> None:
    n_entities = n_agents + 2 * n_pairs
    for env_index in range(len(frames)):
        if not which[env_index]:
            continue
        frame = frames[env_index]
        frame[:] = 0
        for entity in range(n_entities - 1, -1, -1):  # goals along the top, keys along the bottom, then agents
            while frame[N_COLUMNS * entity + PRESENT] == 0:
                x = 1 + random_integer(rng_states, env_index, GRID_SIZE)
                if entity < n_agents:
                    y = 1 + random_integer(rng_states, env_index, GRID_SIZE)
                elif entity < n_agents + n_pairs:
                    y = GRID_SIZE
                else:
                    y = 1
                if _find_occupant(frame, entity + 1, n_entities, x, y) < 0:
                    frame[N_COLUMNS * entity + X], frame[N_COLUMNS * entity + Y] = x, y
                    frame[N_COLUMNS * entity + PRESENT] = 1


@jit_kernel()
def _has_adjacent_agent(frame: FloatArray, n_agents: int, entity: int) -> bool:
    for agent in range(n_agents):
        dx, dy = _compute_offset(frame, agent, entity)
        if abs(dx) + abs(dy) == 1:
            return True
    return False


@jit_kernel(parallel=True)
def step_all(
    frames: FloatArray,
    actions: IntArray,
    n_pairs: int,
    per_pair: bool,
    reward: FloatArray,
    won: BoolArray,
    timed_out: BoolArray,
) -> None:
    n_agents = actions.shape[1]
    for env_index in prange(len(frames)):
        frame = frames[env_index]
        reward[env_index] = 0
        if won[env_index] or timed_out[env_index]:
            continue
        collision_count = 0
        for agent in range(n_agents):
            dx, dy = MOVES[actions[env_index, agent]]
            frame[N_COLUMNS * agent + X] += dx
            frame[N_COLUMNS * agent + Y] += dy
            if _find_occupant(frame, 0, agent, frame[N_COLUMNS * agent + X], frame[N_COLUMNS * agent + Y]) >= 0:
                collision_count += 1
        opened_count = remaining_count = 0
        for key in range(n_agents, n_agents + n_pairs):
            goal = key + n_pairs
            # Keys and goals are seven rows apart, so two different agents must be adjacent to them.
            if (
                frame[N_COLUMNS * key + PRESENT] > 0
                and _has_adjacent_agent(frame, n_agents, key)
                and _has_adjacent_agent(frame, n_agents, goal)
            ):
                frame[N_COLUMNS * key + PRESENT] = frame[N_COLUMNS * goal + PRESENT] = 0
                opened_count += 1
            if frame[N_COLUMNS * key + PRESENT] > 0:
                remaining_count += 1
        frame[STEP] += 1
        won[env_index] = remaining_count == 0
        timed_out[env_index] = remaining_count > 0 and frame[STEP] >= EPISODE_LIMIT
        if won[env_index]:
            task_reward = WIN_REWARD
            if per_pair:
                task_reward += PAIR_REWARD * (opened_count - 1)
        elif per_pair and remaining_count < n_pairs:
            task_reward = PAIR_REWARD * opened_count
        else:
            task_reward = -STEP_COST
        reward[env_index] = task_reward - COLLISION_COST * collision_count
