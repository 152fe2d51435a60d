# QMIX with EPyMARL's hyperparameters.
extends: qmix_pymarl
optimizer: adam
optim_eps: 1e-8
use_rnn: False
obs_last_action: False
standardise_rewards: True
target_update_unit: updates
test_nepisode: 100

per_env:
  sc2:
    env_args: { state_last_action: False }
  sc2v2: # applies after `sc2`
    env_args: { state_last_action: True }
