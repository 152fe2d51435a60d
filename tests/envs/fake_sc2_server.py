"""A fake StarCraft II executable, which serves the game's protocol on loopback from the simulator.

It appends each simulator step to `DATA/log-PID`, and kills itself during an episode if the file `DATA/crash` exists.
The file `DATA/first_game_loop` sets the loop at which the next match starts.
"""

import base64
import hashlib
import os
import pickle
import re
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import websocket
from pysc2.lib import units as game_units
from s2clientprotocol import sc2api_pb2 as api

from commarl.envs.battle import records
from commarl.envs.battle.catalog import find_scenario
from commarl.envs.battle.frame import N_COLUMNS
from commarl.envs.battle.settings import BattleSettings
from commarl.envs.battle.units import RACES, UNIT_NAMES
from commarl.envs.simulator.env import BattleEnv

STOCK_TYPE_IDS = {
    name: getattr(race, name.title().replace("_", ""))
    for name in UNIT_NAMES
    for race in (game_units.Terran, game_units.Protoss, game_units.Zerg)
    if hasattr(race, name.title().replace("_", ""))
}
FIRST_COPY_TYPE_ID = 1970  # the first type id of a map's unit copies for agents, which are numbered alphabetically
SMACV2_COPIES = sorted(name for race in RACES.values() for name in race)
MOVE, ATTACK, STOP, HEAL = 16, 23, 4, 386
MATCH_LOOP_LIMIT = 2**19


class FakeGame:
    """One method per request type, named after it, which fills in the response."""

    def __init__(self, directory):
        self.directory = directory
        self.status = api.launched
        self.env = None
        self.pending_spawns = []
        self.actions = None
        self.first_tag = 1

    def ping(self, request, response):
        response.base_build = 75689

    def create_game(self, request, response):
        self.map_name = Path(request.local_map.map_path).stem
        self.smacv2 = self.map_name == "32x32_flat"
        self.scenario = find_scenario("zerg_1_vs_1" if self.smacv2 else self.map_name)
        self.agent_type_names = SMACV2_COPIES if self.smacv2 else self.scenario.get_team_types(enemy=False)
        self.rng = np.random.default_rng(request.random_seed)
        self.status = api.init_game
        self.log(seed=request.random_seed, difficulty=request.player_setup[1].difficulty)

    def join_game(self, request, response):
        self.status = api.in_game
        self.game_loop = 0
        with suppress(FileNotFoundError):
            self.game_loop = int((self.directory / "first_game_loop").read_text())
            (self.directory / "first_game_loop").unlink()
        if not self.smacv2:
            self.spawn()

    def game_info(self, request, response):
        start = response.start_raw
        ground = self.scenario.walkable_area
        start.map_size.x = start.map_size.y = 32
        start.playable_area.p1.x = start.playable_area.p1.y = int(ground.extent)
        start.pathing_grid.bits_per_pixel = 1
        start.pathing_grid.data = np.packbits(
            [[ground.is_walkable(x, y) for x in range(32)] for y in range(32)]
        ).tobytes()
        start.terrain_height.data = bytes(32 * 32)

    def data(self, request, response):
        self.log(request="data")
        for type_id in range(FIRST_COPY_TYPE_ID + len(self.agent_type_names)):
            response.units.add(unit_id=type_id)

    def debug(self, request, response):
        for command in request.debug:
            if command.HasField("kill_unit"):
                self.env = None
            else:
                order = command.create_unit
                names = dict(enumerate(self.agent_type_names, FIRST_COPY_TYPE_ID)) | {
                    type_id: name for name, type_id in STOCK_TYPE_IDS.items()
                }
                self.pending_spawns.append((order.owner, names[order.unit_type], order.pos.x, order.pos.y))

    def action(self, request, response):
        n_agents = self.env.spec.n_agents
        self.actions = np.full(n_agents, records.NO_OP)  # a unit without a command keeps its order
        for command in (action.action_raw.unit_command for action in request.actions):
            agent_index = command.unit_tags[0] - self.first_tag
            if command.ability_id == MOVE:
                goal = command.target_world_space_pos
                unit = self.env.unit_records[0, agent_index]
                alignments = np.dot(records.MOVE_DIRECTIONS, [goal.x - unit["x"], goal.y - unit["y"]])
                self.actions[agent_index] = records.NORTH + alignments.argmax()
            elif command.ability_id == STOP:
                self.actions[agent_index] = records.STOP
            else:
                first_target_index = {ATTACK: n_agents, HEAL: 0}[command.ability_id]
                self.actions[agent_index] = (
                    records.FIRST_TARGET + command.target_unit_tag - self.first_tag - first_target_index
                )

    def step(self, request, response):
        self.game_loop += request.count
        if self.game_loop >= MATCH_LOOP_LIMIT:
            self.status = api.ended
            return
        if self.env is None:
            if self.pending_spawns or not self.smacv2:
                self.spawn()
            return
        if self.env.frame[0, -1] == 3:
            with suppress(FileNotFoundError):
                (self.directory / "crash").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
        self.env.rules["step_mul"] = request.count
        self.env.view.avail[:] = True  # the game accepts any order
        self.env.step(self.actions[None])
        self.log_step()

    def observation(self, request, response):
        response.observation.game_loop = self.game_loop
        if self.env is None:
            return
        rows = self.env.get_unit_tables(self.env.frame)[0].tolist()
        for unit_index, (type_index, x, y, health, shield, cooldown, energy) in enumerate(rows):
            if health > 0:
                name = UNIT_NAMES[int(type_index)]
                unit = self.env.unit_records[0, unit_index]
                response.observation.raw_data.units.add(
                    tag=self.first_tag + unit_index,
                    owner=2 if unit["enemy"] else 1,
                    unit_type=STOCK_TYPE_IDS[name]
                    if unit["enemy"]
                    else FIRST_COPY_TYPE_ID + self.agent_type_names.index(name),
                    pos={"x": x, "y": y},
                    health=health,
                    health_max=unit["max_health"],
                    shield=shield,
                    shield_max=unit["max_shield"],
                    weapon_cooldown=cooldown,
                    energy=energy,
                )

    def save_replay(self, request, response):
        response.data = f"replay of {self.map_name}".encode()

    def spawn(self):
        if self.smacv2:
            race = next(race for race, names in RACES.items() if self.pending_spawns[0][1] in names)
            owners = [owner for owner, *_ in self.pending_spawns]
            self.scenario = find_scenario(f"{race}_{owners.count(1)}_vs_{owners.count(2)}")
        settings = BattleSettings(map_name="3m", backend="sim")
        self.env = env = BattleEnv(self.scenario, settings, self.rng.integers(2**63, size=1, dtype=np.uint64))
        # The client has sampled the teams, so the simulator must treat them as fixed teams.
        for index, (_, name, x, y) in enumerate(self.pending_spawns):
            env.initial_spawns[index] = x, y, UNIT_NAMES.index(name)
        env.rules["smacv2"] = False
        env.reset(np.ones(1, bool))
        if self.smacv2:
            env.rules["smacv2"] = True
            env.unit_records["order"] = records.IDLE
        self.pending_spawns = []
        self.first_tag += 1000
        self.sort_agents()
        self.log_step()

    def sort_agents(self):
        """Sort the agents as the client does, by their positions one game loop after the simulator sorts them."""
        units = self.env.unit_records[0]
        n_agents = self.env.spec.n_agents
        table = self.env.frame[0, : n_agents * N_COLUMNS].reshape(n_agents, N_COLUMNS)
        order = np.lexsort((table[:, 2], table[:, 1], units["sort_rank"][:n_agents]))
        units[:n_agents], table[:] = units[order], table[order]
        for unit in units[n_agents:]:
            for field in ("target", "hit_target"):
                if 0 <= unit[field] < n_agents:
                    unit[field] = order.argsort()[unit[field]]

    def log_step(self):
        env = self.env
        self.log(frame=env.frame[0], reward=env.reward[0], ended=env.terminated[0], won=env.info["battle_won"][0])

    def log(self, **fields):
        with (self.directory / f"log-{os.getpid()}").open("ab") as file:
            pickle.dump(fields, file)


def accept(port):
    """Accept the first client and return its websocket."""
    with socket.create_server(("127.0.0.1", port)) as server:
        connection, _ = server.accept()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    key = re.search(rb"Sec-WebSocket-Key: (\S+)", connection.recv(4096))[1]
    accept_key = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest())
    connection.sendall(
        b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\nSec-WebSocket-Accept: %s\r\n\r\n" % accept_key
    )
    web_socket = websocket.WebSocket(skip_utf8_validation=True)
    web_socket.sock, web_socket.connected = connection, True
    return web_socket


def main():
    options = dict(zip(sys.argv[1::2], sys.argv[2::2], strict=False))
    web_socket = accept(int(options["-port"]))
    game = FakeGame(Path(options["-dataDir"]))
    while (request := api.Request.FromString(web_socket.recv_data()[1])).WhichOneof("request") != "quit":
        request_type = request.WhichOneof("request")
        response = api.Response(id=request.id)
        getattr(response, request_type).SetInParent()
        getattr(game, request_type)(getattr(request, request_type), getattr(response, request_type))
        response.status = game.status
        web_socket.send_binary(response.SerializeToString())


if __name__ == "__main__":
    main()
