"""SMACv2's extended partial observability (EPO): battles with `prob_obs_enemy` below 1.

Shapes: B environments, M frames, N agents, E enemies. An enemy's spotter is the first agent to have it in sight, and
the agents' order is shuffled at each step. `rights` [E,N] is 1 where an agent may observe an enemy.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from commarl.envs.battle.compiling import jit_inline
from commarl.envs.battle.features import get_enemy_row_offset, is_alive, is_in_sight
from commarl.envs.battle.records import NO_UNIT, Record, Records
from commarl.envs.battle.scenario import Scenario
from commarl.envs.battle.settings import BattleSettings
from commarl.envs.battle.shared_view import share_view
from commarl.envs.interface import View
from commarl.envs.simulator.env import BattleEnv, validate_shape
from commarl.runtime.jit import jit_kernel
from commarl.runtime.jit_random import random_integer, random_uniform
from commarl.utils.arrays import BoolArray, FloatArray, IntArray, SeedArray

# Derives the rights' random streams from the seeds, so that the battles' own streams do not depend on EPO.
RIGHTS_SEED_MASK = np.uint64(0xA5A5_A5A5_A5A5_A5A5)


class EpoEnv(BattleEnv):
    """A frame is a `BattleEnv` frame followed by the flattened rights."""

    def __init__(self, scenario: Scenario, settings: BattleSettings, seeds: SeedArray) -> None:
        # Agents share only what their rights let them observe, so this class applies `shared_view` itself.
        super().__init__(scenario, settings.model_copy(update={"shared_view": False}), seeds)
        self.shared_view = settings.shared_view
        n_agents, n_enemies = scenario.sizes
        self.spotters = np.full((self.n_envs, n_enemies), NO_UNIT, np.int64)
        self.rights = np.zeros((self.n_envs, n_enemies, n_agents), np.float32)
        self.rights_rng_states = np.array(seeds, np.uint64) ^ RIGHTS_SEED_MASK
        self.epo_frame_size = self.unit_frame.shape[1] + n_enemies * n_agents
        self.frame = self.epo_frame = np.zeros((self.n_envs, self.epo_frame_size), np.float32)

    def reset(self, which: BoolArray) -> None:
        super().reset(which)
        reset_mask = np.array(which, np.bool_)
        self.spotters[reset_mask] = NO_UNIT
        self.rights[reset_mask] = 0
        self._update_views(reset_mask)

    def step(self, actions: IntArray) -> None:
        running_mask = ~(self.terminated | self.truncated)
        super().step(actions)
        self._update_views(running_mask)

    def expand(self, frames: FloatArray, sight_ratios: FloatArray | None = None) -> View:
        """Return the views of `frames`. Other `sight_ratios` [M] do not change the rights that the frames store."""
        validate_shape(frames, "frames", len(frames), self.epo_frame_size)
        unit_frames = self._extract_unit_frames(frames)
        rights = np.array(frames[:, unit_frames.shape[1] :], np.float32).reshape(len(frames), *self.rights.shape[1:])
        frame_ratios = self._broadcast_sight_ratios(sight_ratios, len(frames))
        view = super().expand(unit_frames, frame_ratios)
        frame_mask = np.ones(len(frames), np.bool_)
        apply_rights(
            self.rules, self.type_table, unit_frames, frame_ratios, frame_mask, rights, self.shared_view, view.obs
        )
        return view

    def get_internal_arrays(self) -> dict[str, NDArray[Any]]:
        # Saved states depend on these keys.
        return super().get_internal_arrays() | {
            "unit_frame": self.unit_frame,
            "spotters": self.spotters,
            "rights": self.rights,
            "rights_streams": self.rights_rng_states,
        }

    def _update_views(self, env_mask: BoolArray) -> None:
        """Update the rights, observations and frames of the environments in `env_mask` [B], which have new units."""
        battles = (self.rules, self.type_table, self.unit_frame, self.sight_ratios, env_mask)
        agent_orders = sample_agent_orders(env_mask, self.rights_rng_states, self.spec.n_agents)
        update_rights(*battles, agent_orders, self.rights_rng_states, self.spotters, self.rights)
        apply_rights(*battles, self.rights, self.shared_view, self.view.obs)
        np.concatenate([self.unit_frame, self.rights.reshape(self.n_envs, -1)], axis=1, out=self.epo_frame)


@jit_kernel()
def sample_agent_orders(env_mask: BoolArray, rng_states: SeedArray, n_agents: int) -> IntArray:
    """Return a uniform permutation of the agents [B,N] for each environment in `env_mask` [B], and zeros elsewhere."""
    agent_orders = np.zeros((len(env_mask), n_agents), np.int64)
    for env_index in range(len(env_mask)):
        if env_mask[env_index]:
            for agent in range(n_agents):  # inside-out Fisher-Yates shuffle
                index = random_integer(rng_states, env_index, agent + 1)
                agent_orders[env_index, agent] = agent_orders[env_index, index]
                agent_orders[env_index, index] = agent
    return agent_orders


@jit_kernel()
def update_rights(
    rule_table: Records,
    type_table: Records,
    frames: FloatArray,
    sight_ratios: FloatArray,
    env_mask: BoolArray,
    agent_orders: IntArray,
    rng_states: SeedArray,
    spotters: IntArray,
    rights: FloatArray,
) -> None:
    """Update `spotters` [B,E] and `rights` [B,E,N] for the new `frames` of the environments in `env_mask` [B]."""
    rules = rule_table[0]
    for env_index in range(len(frames)):
        if not env_mask[env_index]:
            continue
        frame = frames[env_index]
        sight_ratio = np.float64(sight_ratios[env_index])
        for enemy in range(spotters.shape[1]):
            spotter = spotters[env_index, enemy]
            if spotter != NO_UNIT and is_alive(frame, spotter):
                continue
            spotter = _find_spotter(rules, type_table, frame, enemy, agent_orders[env_index], sight_ratio)
            spotters[env_index, enemy] = spotter
            rights[env_index, enemy] = 0
            if spotter == NO_UNIT:
                continue
            for agent in range(rules.n_agents):
                if agent == spotter or random_uniform(rng_states, env_index) < rules.prob_obs_enemy:
                    rights[env_index, enemy, agent] = 1


@jit_inline
def _find_spotter(
    rules: Record, type_table: Records, frame: FloatArray, enemy: int, agent_order: IntArray, sight_ratio: float
) -> int:
    """Return the first living agent in `agent_order` [N] that has the living `enemy` in sight, or NO_UNIT."""
    unit_index = rules.n_agents + enemy
    if is_alive(frame, unit_index):
        for agent in agent_order:
            if is_alive(frame, agent) and is_in_sight(type_table, frame, agent, unit_index, sight_ratio):
                return agent
    return NO_UNIT


@jit_kernel()
def apply_rights(
    rule_table: Records,
    type_table: Records,
    frames: FloatArray,
    sight_ratios: FloatArray,
    frame_mask: BoolArray,
    rights: FloatArray,
    shared_view: bool,
    obs: FloatArray,
) -> None:
    """Zero the enemy rows of `obs` [M,N,obs_size] for which `rights` [M,E,N] is 0, then apply `shared_view`."""
    rules = rule_table[0]
    for index in range(len(frames)):
        if not frame_mask[index]:
            continue
        for enemy in range(rights.shape[1]):
            start, stop = get_enemy_row_offset(rules, enemy), get_enemy_row_offset(rules, enemy + 1)
            for agent in range(rules.n_agents):
                if rights[index, enemy, agent] == 0:
                    for column in range(start, stop):
                        obs[index, agent, column] = 0
        if shared_view:
            share_view(rules, type_table, frames[index], sight_ratios[index], obs[index])
