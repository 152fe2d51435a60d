"""Defaults shared by the commands that evaluate a trained policy."""

# `test_nepisode` for `commarl evaluate`, `commarl messages` and the evaluations of a study.
EVALUATION_EPISODE_COUNT = 200
