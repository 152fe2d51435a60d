# TACTIC (Yu et al., 2025): QMIX on frozen communication modules. Unless pretrained_path names some, they are
# pre-trained first, on collected episodes, and later runs share them.
extends: qmix
agent: tactic
obs_agent_id: False
