# Uniform over the available actions. There is nothing to train.
agent: random
evaluate: True
test_nepisode: 1000
