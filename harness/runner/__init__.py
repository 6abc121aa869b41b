"""Expands a suite into jobs, and runs one job to produce one record."""
