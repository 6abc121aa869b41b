"""Density estimation on SO(3): its model, batches, metrics, checks and file exchange."""
