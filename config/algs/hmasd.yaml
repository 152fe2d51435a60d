# HMASD (Yang et al., 2023) for dense rewards, with the PPO settings of `mappo`.
extends: mappo
agent: hmasd

skill_interval: 5
team_skills: 3
individual_skills: 3
skill_entropy_coef: 0.1
extrinsic_coef: 5 # a win is then rewarded with 100, as in the paper
team_skill_coef: 0.1
individual_skill_coef: 0.5
