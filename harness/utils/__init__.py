"""Helpers that know nothing about rotations or jobs. This is the lowest layer."""
