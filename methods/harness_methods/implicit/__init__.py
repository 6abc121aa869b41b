"""Methods whose network outputs an unnormalized score, which a grid on SO(3) normalizes."""
