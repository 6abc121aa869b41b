"""Plots as data URLs, and skeletons as SVG paths."""
