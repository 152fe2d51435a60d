"""Third-party and user-defined environments: Gymnasium, PettingZoo and PyMARL's MultiAgentEnv."""
