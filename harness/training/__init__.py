"""The training loop, train step, optimizer, learning rate schedule and checkpoint."""
