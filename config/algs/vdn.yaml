# VDN (Sunehag et al., 2018): the team value is the sum of the agents' values.
extends: qmix
mixer: vdn
