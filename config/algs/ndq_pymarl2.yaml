# NDQ with the hyperparameters of qmix and tactic, so that a comparison shows the method alone.
extends: qmix
agent: ndq
