"""Distributions that several method families share."""
