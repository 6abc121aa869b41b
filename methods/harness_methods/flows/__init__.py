"""Normalizing flows on SO(3) and on the torus of Euler angles."""
