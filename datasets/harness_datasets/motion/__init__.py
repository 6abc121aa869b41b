"""Human motion datasets for the pose problem."""
