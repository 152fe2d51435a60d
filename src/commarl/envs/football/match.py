"""One football engine, in a worker process."""

import importlib
import math
import sys
from types import ModuleType
from typing import Any

import numpy as np

from commarl.envs.football.layout import (
    N_ENTITY_FEATURES,
    N_GAME_MODES,
    POSITION_COLUMNS,
    POSSESSION_COLUMN,
    VELOCITY_COLUMNS,
    VELOCITY_SCALE,
    PitchLayout,
)
from commarl.envs.pool.serial import SerialEnv, StepResult
from commarl.utils.arrays import FloatArray, IntArray

# The checkpoint reward is 0.1 for each of these distances from the goal that the team reaches with the ball.
CHECKPOINTS = np.linspace(0.99, 0.19, 10)


class FootballMatchEnv(SerialEnv):
    """Runs gfootball's core directly, since its Gym wrapper would only add a deep copy of every observation."""

    def __init__(self, name: str, n_agents: int, checkpoints: bool) -> None:
        from gfootball.env.config import Config
        from gfootball.env.football_env_core import FootballEnvCore

        self.pitch = PitchLayout(name, n_agents)
        self.checkpoints = checkpoints
        self.config = Config(
            {"level": register_fixed_player_scenario(name, n_agents), "players": [f"agent:left_players={n_agents}"]}
        )
        team = self.config.ScenarioConfig().left_team
        self.players = [index for index, player in enumerate(team) if player.controllable]
        other_entities = [index for index in range(self.pitch.n_entities) if index not in self.players]
        self.entity_order = self.players + other_entities
        self.core = FootballEnvCore(self.config)

    def reset(self, seed: int) -> FloatArray:
        self.config.update({"game_engine_random_seed": seed, "reverse_team_processing": bool(seed % 2)})
        self.core.reset()
        observation = self.core.observation()
        # Checkpoints behind the initial ball position are not rewarded, or a team would learn not to kick at its first
        # touch.
        self.checkpoint_progress = _compute_checkpoint_progress(observation)
        return self._create_frame(observation)

    def step(self, actions: IntArray) -> StepResult:
        observation, score, done, _ = self.core.step(actions.tolist())
        checkpoint_reward = self._update_checkpoint_progress(observation, score)
        reward = score + checkpoint_reward if self.checkpoints else float(score)
        timed_out = done and not score and observation["steps_left"] <= 0
        info = {"battle_won": score > 0, "score_reward": score}
        return StepResult(self._create_frame(observation), reward, done and not timed_out, timed_out, info)

    def _update_checkpoint_progress(self, observation: dict[str, Any], score: int) -> float:
        """Update the fraction of checkpoints passed, and return its increase. A goal passes all remaining ones.

        gfootball counts checkpoints per agent. With those rewards shared, a team learns to pass instead of shooting.
        """
        previous_progress = self.checkpoint_progress
        if score > 0:
            self.checkpoint_progress = 1.0
        elif observation["ball_owned_team"] == 0 and observation["ball_owned_player"] in self.players:
            self.checkpoint_progress = max(previous_progress, _compute_checkpoint_progress(observation))
        return self.checkpoint_progress - previous_progress

    def _create_frame(self, observation: dict[str, Any]) -> FloatArray:
        entities = np.zeros((self.pitch.n_entities, N_ENTITY_FEATURES))
        entities[:, POSITION_COLUMNS] = np.concatenate(
            [observation["left_team"], observation["right_team"], observation["ball"][None, :2]]
        )
        velocities = (
            observation["left_team_direction"],
            observation["right_team_direction"],
            observation["ball_direction"][None, :2],
        )
        entities[:, VELOCITY_COLUMNS] = np.concatenate(velocities) * VELOCITY_SCALE
        if observation["ball_owned_team"] >= 0:
            owner_index = observation["ball_owned_team"] * self.pitch.scenario.left + observation["ball_owned_player"]
            entities[owner_index, POSSESSION_COLUMN] = 1
        ball = [observation["ball"][2], observation["ball_direction"][2], self.checkpoint_progress]
        mode = np.arange(N_GAME_MODES) == observation["game_mode"]
        sticky = observation["left_agent_sticky_actions"]
        return np.concatenate([entities[self.entity_order], ball, mode, *sticky], axis=None, dtype=np.float32)


def _compute_checkpoint_progress(observation: dict[str, Any]) -> float:
    """Return the fraction of the checkpoints that lie behind the ball."""
    return float(np.mean(math.hypot(observation["ball"][0] - 1, observation["ball"][1]) <= CHECKPOINTS))


def register_fixed_player_scenario(name: str, n_agents: int) -> str:
    """Register a copy of scenario `name` with a fixed set of controllable players, and return the copy's name.

    These are the `n_agents` outfield players nearest the ball. If a controllable player had no agent, the engine would
    switch agents between players, including the goalkeeper.
    """
    stock_scenario = importlib.import_module(f"gfootball.scenarios.{name}")

    def build_scenario(builder: Any) -> None:
        stock_scenario.build_scenario(builder)
        team = builder.config().left_team
        ball = builder.config().ball_position
        distances = [math.hypot(player.position[0] - ball[0], player.position[1] - ball[1]) for player in team]
        controlled_indices = sorted(range(1, len(team)), key=distances.__getitem__)[:n_agents]
        for index in range(len(team)):
            team[index].controllable = index in controlled_indices

    module = ModuleType(f"gfootball.scenarios.{name}_for_{n_agents}")
    vars(module)["build_scenario"] = build_scenario
    sys.modules[module.__name__] = module
    return module.__name__.rpartition(".")[2]
