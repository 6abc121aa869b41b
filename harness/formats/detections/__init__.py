"""Readers for the output of 2D keypoint detectors."""
