# HMASD with the paper's settings for 3m, which go with a reward for winning alone.
agent: hmasd
batch_size_run: 32
rollout_length: 100
epochs: 15
minibatches: 1
lr: 1e-4

skill_interval: 25
team_skills: 3
individual_skills: 3
skill_entropy_coef: 0.001
extrinsic_coef: 100
team_skill_coef: 0.1
individual_skill_coef: 0.5

per_env:
  alicebob: # the paper's settings for its own Alice and Bob game
    t_max: 3_000_000
    lr: 5e-4
    skill_interval: 50
    team_skills: 2
    individual_skills: 4
    skill_entropy_coef: 0.1
    extrinsic_coef: 0
    individual_skill_coef: 0.2
    test_greedy: False
