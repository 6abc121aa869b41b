"""Runs jobs in a local process pool or on a SLURM cluster, and reports their states."""
