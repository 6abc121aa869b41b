"""Datasets read from user-provided rotation files and image directories."""
