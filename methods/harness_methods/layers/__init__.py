"""Layers and tensor operations that several method families share."""
