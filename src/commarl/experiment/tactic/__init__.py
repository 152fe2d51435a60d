"""TACTIC's offline stages: data collection and pre-training."""
