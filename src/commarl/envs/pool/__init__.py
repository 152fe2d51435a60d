"""A `BatchedEnv` that runs unbatched environments in worker processes."""
