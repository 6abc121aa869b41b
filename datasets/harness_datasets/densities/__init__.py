"""Unconditional datasets sampled from known densities."""
