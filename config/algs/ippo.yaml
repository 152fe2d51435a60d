# IPPO: MAPPO with a critic that sees only what its actor sees.
extends: mappo
critic_input: observation
