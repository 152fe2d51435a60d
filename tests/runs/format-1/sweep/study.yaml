env_config: sc2
seeds: [1, 2]
with:
  env_args.backend: sim
  env_args.map_name: duel.yaml
  use_cuda: False
  hidden_dim: 4
  batch_size_run: 2
  rollout_length: 10
  t_max: 60
  test_nepisode: 2
variants: [mappo]
evaluations:
  far_sight:
    with: { env_args.sight_ratio: 2 }
