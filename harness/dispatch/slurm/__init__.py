"""Runs sweeps on a SLURM cluster, through Submitit."""
