"""Parametric densities: matrix Fisher, Bingham and von Mises distributions and their mixtures."""
