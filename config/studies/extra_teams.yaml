# claims_sight for the other races and for teams of 10 and 20.
extends: claims_sight
grid:
  env_args.map_name:
    [
      protoss_5_vs_5, zerg_5_vs_5,
      protoss_10_vs_10, terran_10_vs_10, zerg_10_vs_10,
      protoss_20_vs_20, terran_20_vs_20, zerg_20_vs_20,
    ]
