"""An environment with large observations and no rules, which fills a replay buffer quickly."""

import numpy as np


class LargeObservationEnv:
    """Has PyMARL's interface. One agent observes 100 kB per step."""

    episode_limit = 50

    def __init__(self) -> None:
        self.observations = np.ones((1, 25_000), np.float32)

    def reset(self) -> None:
        pass

    def step(self, actions: np.ndarray) -> tuple[float, bool, dict]:
        return 0.0, False, {}

    def get_obs(self) -> np.ndarray:
        return self.observations

    def get_state(self) -> np.ndarray:
        return np.zeros(1)

    def get_avail_actions(self) -> np.ndarray:
        return np.ones((1, 2))
