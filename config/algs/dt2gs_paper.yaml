# DT2GS at the reference implementation's sizes. Best on a GPU.
agent: dt2gs
t_max: 10_000_000
batch_size_run: 16
rollout_length: 400
chunk_length: 10
epochs: 5
minibatches: 8
lr: 5e-4
lr_decay: True

transformer: { width: 192, heads: 3, feed_forward: 256, blocks: 1 }
hidden_dim: 64
latent_dim: 8
subtasks: 4
critic_input: agent_state

per_env:
  alicebob: # as for MCS
    rollout_length: 50
    minibatches: 10
    test_nepisode: 40
    test_greedy: False
