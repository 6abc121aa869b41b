"""Everything that differs between density estimation and pose estimation. See `base`."""
