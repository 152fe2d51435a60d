# A series of SMAC maps.
env: sc2
env_args:
  series: marine
