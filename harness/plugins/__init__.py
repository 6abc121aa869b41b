"""Finds, validates and instantiates method and dataset plugins."""
