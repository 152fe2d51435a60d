"""A small environment that fails on request, for the pool's workers to import."""

import os
import signal
import subprocess
import sys
import tempfile
import time

import numpy as np

from commarl.envs.interface import TaskSpec
from commarl.envs.pool.env import PooledEnv
from commarl.envs.pool.serial import EnvFactory, SerialEnv, StepResult, pack_view
from commarl.errors import UserError

SPEC = TaskSpec("drift", n_agents=2, n_actions=9, obs_size=3, state_size=1, episode_limit=4, entities=None)
WAIT, WIN, RAISE, DIE, HANG, USER_ERROR, NAN_OBS, NAN_REWARD, FORBIDDEN = range(9)


class FaultyEnv(SerialEnv):
    """Returns random observations. The first agent's action selects the outcome or fault."""

    def __init__(self, broken=False):
        if broken:
            print("opening the license file", flush=True)
            raise RuntimeError("no license")

    def reset(self, seed):
        self.rng = np.random.default_rng(seed)
        self.steps = 0
        return self.create_frame()

    def step(self, actions):
        action = actions[0]
        self.steps += 1
        if action == RAISE:
            raise ZeroDivisionError("error from the environment")
        if action == DIE:
            os.kill(os.getpid(), signal.SIGKILL)
        if action == HANG:
            time.sleep(3600)
        if action == USER_ERROR:
            raise UserError("fix the configuration")
        frame = self.create_frame(np.nan if action == NAN_OBS else 1)
        return StepResult(
            frame, np.inf if action == NAN_REWARD else 1, action == WIN, False, {"battle_won": action == WIN}
        )

    def create_frame(self, scale=1):
        return pack_view(self.rng.random((2, 3)) * scale, [self.steps], [np.arange(9) != FORBIDDEN] * 2, [True, True])

    def get_process_info(self):
        return {"pid": os.getpid(), "torch": "torch" in sys.modules}

    def start_game(self):
        subprocess.Popen(["sleep", "120"], cwd=tempfile.mkdtemp())


def create_pooled_env(seeds, **factory_options):
    env = PooledEnv(SPEC, EnvFactory(FaultyEnv, **factory_options), np.array(seeds, np.uint64))
    env.reset(np.ones(len(seeds), bool))
    return env


def step_with_actions(env, *actions):
    env.step(np.array([[action, WAIT] for action in actions]))


def run_until_hung():
    env = create_pooled_env([1])
    env.call("start_game")
    print("game started", flush=True)
    step_with_actions(env, HANG)
