"""A batch of StarCraft II games."""

from pathlib import Path

import numpy as np

from commarl.envs.battle import installation
from commarl.envs.battle.entities import FLAG, OBSERVED_OFFSETS, create_task_spec
from commarl.envs.battle.frame import compute_frame_size
from commarl.envs.battle.records import INFO_KEYS, MOVE_DIRECTIONS
from commarl.envs.battle.scenario import Scenario
from commarl.envs.battle.settings import BattleSettings
from commarl.envs.battle.shared_view import share_views
from commarl.envs.battle.tables import create_rule_record, create_type_table
from commarl.envs.interface import View
from commarl.envs.pool.env import PooledEnv
from commarl.envs.pool.serial import EnvFactory, compute_view_size
from commarl.envs.starcraft.arguments import get_client_arguments
from commarl.envs.starcraft.client import Client
from commarl.utils.arrays import FloatArray, SeedArray


class StarCraftEnv(PooledEnv):
    """Has the simulator's spec, so a checkpoint works on both backends. Views and rewards come from the client."""

    def __init__(self, scenario: Scenario, settings: BattleSettings, seeds: SeedArray) -> None:
        package, arguments = get_client_arguments(scenario, settings)
        installation.require_client(package)
        installation.get_game_version()
        installation.require_map(installation.SMACV2_MAP if scenario.random_teams else scenario.name)

        client_args = package, arguments, settings.cure_blanking, str(installation.get_game_directory())
        factory = EnvFactory(
            Client, client_args, dedicated_process=True, capture_output=True, timeout=settings.worker_timeout
        )
        self.rules = create_rule_record(scenario, settings)
        self.type_table = create_type_table(scenario, settings)
        spec = create_task_spec(scenario, self.rules[0], settings)
        frame_size = compute_frame_size(spec.n_agents, sum(scenario.sizes)) + compute_view_size(spec)
        super().__init__(spec, factory, seeds, frame_size, info_keys=INFO_KEYS)
        self.settings = settings
        # Not part of the factory, so that evaluations at different sight ratios reuse the same game processes.
        self.sight_ratio = float(np.float32(settings.sight_ratio))
        self.reset_options = (self.sight_ratio,)

    def expand(self, frames: FloatArray) -> View:
        view = super().expand(frames)
        if self.settings.sight_scaling == "base":  # the client divides offsets by sight_range * sight_ratio
            view.obs[..., self.spec.entities.observed.source[1:, OBSERVED_OFFSETS]] *= self.settings.sight_ratio
        if self.settings.shared_view:
            # The kernel's row offsets exclude the terrain features, which lie between the move features and the rows.
            first_row_offset = self.spec.entities.observed.source[self.spec.n_agents, FLAG]
            terrain_size = first_row_offset - len(MOVE_DIRECTIONS)
            share_views(self.rules, self.type_table, frames, self.sight_ratio, view.obs[..., terrain_size:])
        return view

    def save_replays(self, directory: Path) -> list[Path]:
        """Write one file per match. As in SMAC, a relative `replay_dir` is relative to the game's replay directory."""
        replay_directory = self.settings.replay_dir or str(directory.absolute())
        prefix = "_".join(filter(None, [self.settings.replay_prefix, self.spec.name]))
        calls = {env_index: (replay_directory, f"{prefix}_{env_index}") for env_index in range(self.n_envs)}
        return [Path(path) for paths in self._call("save_replays", calls).values() for path in paths]
