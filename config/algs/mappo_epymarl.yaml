# MAPPO with EPyMARL's actor network, so that its agent.th files load. The critic and the PPO settings are ours.
extends: mappo
hidden_dim: 128
layers: 1 # 2 for a checkpoint with use_rnn=False
use_layer_norm: False
obs_last_action: False
