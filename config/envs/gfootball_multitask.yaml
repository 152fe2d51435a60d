# The MCS paper's pair: academy_3_vs_1_with_keeper and academy_pass_and_shoot_with_keeper.
env: gfootball
env_args:
  series: football
