"""SO(3) geometry that roma does not provide: Euler angles, grids and symmetry groups."""
