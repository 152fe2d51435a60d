"""Examples of user-defined environments, for `gymma` to load."""

import numpy as np


class Corridor:
    """PyMARL's signature. Two agents win by both taking action 1; action 2 is masked for the second."""

    def __init__(self, seed, map_name="short", bonus=1.0, noisy=True):
        self.rng = np.random.default_rng(seed)
        self.bonus = bonus
        self.noisy = noisy
        self.episode_limit = {"short": 3, "long": 5, "7": 7}[map_name]

    def reset(self):
        self.steps = 0
        self.noise = self.rng.random() if self.noisy else 0.0

    def step(self, actions):
        assert actions[1] != 2
        self.steps += 1
        won = bool((actions == 1).all())
        timed_out = self.steps == self.episode_limit and not won
        reward = self.bonus if won else 0.0
        return reward, won or timed_out, {"battle_won": won, "episode_limit": timed_out, "note": "text"}

    def get_obs(self):
        return [np.array([self.noise, self.steps]), np.array([-1.0])]

    def get_state(self):
        return np.array([self.steps, 7, 7])

    def get_avail_actions(self):
        return [[1, 1, 1], [1, 1, 0]]

    def close(self):
        raise NotImplementedError


class EpymarlCorridor(Corridor):
    """EPyMARL's signature, with a reward per agent."""

    def __init__(self, common_reward, reward_scalarisation, **kwargs):
        assert common_reward is True and reward_scalarisation in ("sum", "mean")
        super().__init__(**kwargs)

    def reset(self, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        super().reset()
        return self.get_obs(), {}

    def step(self, actions):
        reward, _, info = super().step(actions)
        return self.get_obs(), [reward, 0.0], info["battle_won"], info.pop("episode_limit"), info


class TupleSpacesEnv:
    """Gymnasium's tuples, with masks in the info, unequal spaces, actions that start at 1, and no time limit."""

    def __init__(self):
        from gymnasium import spaces

        self.action_space = spaces.Tuple([spaces.Discrete(3, start=1), spaces.Discrete(2)])
        self.observation_space = spaces.Tuple([spaces.Discrete(4), spaces.Box(0, 9, (1, 2))])

    def reset(self, seed=None):
        return (0, np.zeros((1, 2))), {"action_mask": [[1, 0, 1], [1, 1]]}

    def step(self, actions):
        return (actions[0], np.full((1, 2), actions[1])), [1.0, 2.0], [False, False], False, {}


class FlagsOnly:
    """PettingZoo's parallel API, with `agents` never emptied. "first" is done after 2 steps and "second" after 4."""

    max_cycles = 20

    def __init__(self, flag="terminations", **ignored_arguments):
        self.flag = flag
        self.possible_agents = ["first", "second"]

    def observation_space(self, agent):
        from gymnasium import spaces

        return spaces.Discrete(2)

    action_space = observation_space

    def reset(self, seed=None):
        self.agents = list(self.possible_agents)
        self.step_count = 0
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.step_count += 1
        done = {"first": self.step_count >= 2, "second": self.step_count >= 4}
        flags = (done, {}) if self.flag == "terminations" else ({}, done)
        return dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 1.0), *flags, {}


class OldGym:
    """Gym's API before 0.26. The first agent observes the seed, and an episode lasts 3 steps."""

    def __init__(self, truncates):
        from gymnasium import spaces

        self.truncates = truncates
        self.observation_space = spaces.Tuple([spaces.Box(0, np.inf, (1,))] * 2)
        self.action_space = spaces.Tuple([spaces.Discrete(2)] * 2)

    def seed(self, seed):
        self.observations = np.array([seed]), np.zeros(1)

    def reset(self):
        self.step_count = 0
        return self.observations

    def step(self, actions):
        self.step_count += 1
        done = self.step_count == 3
        return self.observations, [1, 2], [done, done], {"TimeLimit.truncated": done and self.truncates}
