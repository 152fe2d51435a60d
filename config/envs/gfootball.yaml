# Google Research Football. Install it with ./install_football.sh.
env: gfootball
env_args:
  map_name: academy_3_vs_1_with_keeper # or any academy scenario
