# A SMAC map, in the simulator or the real game.
env: sc2
env_args:
  map_name: 3m
