"""Sweeps: parse a study file, plan its jobs, and run them locally or on Slurm."""
