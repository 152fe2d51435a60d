# IQL: each agent learns from the team reward by itself.
extends: qmix
mixer: null
