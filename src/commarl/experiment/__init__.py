"""Running a config: training, evaluation, checkpoints, and the export of policies."""
