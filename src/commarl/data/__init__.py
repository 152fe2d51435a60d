"""Batches, episodes, the replay buffer and the rollout buffer."""
