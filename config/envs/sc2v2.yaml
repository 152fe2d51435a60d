# A SMACv2 scenario, with random teams and starts.
env: sc2
env_args:
  map_name: protoss_5_vs_5
