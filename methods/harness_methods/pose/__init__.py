"""Pose methods: six backbones that lift 2D keypoints to joint rotations, and a baseline."""
