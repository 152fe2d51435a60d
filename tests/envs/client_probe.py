"""Gets a map's sizes from a client. It runs in a worker, since the test process must not import either client."""

import pickle
import sys

from commarl.envs.starcraft.client import Client, build_client


class Probe:
    def __init__(self, package):
        self.package = package

    def describe(self, arguments):
        info = build_client(self.package, arguments).get_env_info()
        return info, [name for name in ("smac", "smacv2", "torch") if name in sys.modules]

    def close(self):
        pass


class RecordingClient(Client):
    """Appends to `log_path`, for each frame, the order in which the client's agents observed, and its EPO state."""

    def __init__(self, log_path, *arguments):
        super().__init__(*arguments)
        self.log_path = log_path
        self.observing_agents = []
        get_obs_agent = self.game.get_obs_agent

        def record_and_get_obs(agent, **options):
            self.observing_agents.append(agent)
            return get_obs_agent(agent, **options)

        self.game.get_obs_agent = record_and_get_obs

    def _create_frame(self, actions):
        frame = super()._create_frame(actions)
        game = self.game
        # Only the first observation after a step or reset assigns spotters.
        agent_order = self.observing_agents[: game.n_agents]
        with self.log_path.open("ab") as file:
            pickle.dump({"agent_order": agent_order, "spotters": game.enemy_tags, "rights": game.obs_enemies}, file)
        self.observing_agents = []
        return frame
