"""Human pose estimation: its model, batches, metrics, checks and file exchange."""
