# QMIX with the sizes and the amount of learning per step of JaxMARL's recurrent SMAX baseline, to compare speeds.
# That trains on 16 transitions per step collected, 4,096 to an update: about 96 episodes of 2s3z.
extends: qmix
t_max: 10_000_000
batch_size_run: 16
rollout_length: 128
batch_size: 96
updates_per_episode: 0.16667
hidden_dim: 512
mixing_embed_dim: 64
hypernet_embed: 256
obs_last_action: False
lr: 5e-5
td_lambda: 0
td_loss_scale: 1
epsilon_anneal_time: 1_000_000
target_update_unit: updates
target_update_interval: 80
