"""The device, CUDA graphs, JIT compilation, threads, memory, signals and random streams."""
