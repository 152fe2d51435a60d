# MCS with and without messages on AliceBob-233, where agents see only their surroundings.
extends: claims_alicebob
with:
  env_args.view_radius: 3
variants:
  mcs:
  mcs_muted: { config: mcs, channel.mute: True }
