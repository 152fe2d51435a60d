# A one-step task that only a team that communicates can win more than a quarter of.
env: signal
env_args:
  map_name: pair # or trio
