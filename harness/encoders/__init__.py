"""Image encoders, which map RGB images to the features that a density method receives."""
