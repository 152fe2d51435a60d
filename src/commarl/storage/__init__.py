"""The stored formats: run directories, checkpoints and datasets."""
