"""The learning rate as a function of the step. It has no state, so a checkpoint stores none."""

import math

from harness.config.settings import EpochDecay, Settings

LINEAR_DECAY_FRACTION = 0.7
"""Linear decay covers this last fraction of the steps. Cosine decay covers all of them."""


def compute_learning_rate(settings: Settings, step: int, step_count: int) -> float:
    """Return the learning rate at `step` of a stage of `step_count` steps: warmup times decay."""
    match settings.decay:
        case EpochDecay(epochs=epochs, factor=factor):
            decay = factor ** (step * epochs // step_count)
        case "linear":
            decay = min(1.0, (1 - step / step_count) / LINEAR_DECAY_FRACTION)
        case "cosine":
            decay = (1 + math.cos(math.pi * step / step_count)) / 2
        case "none":
            decay = 1.0
    warmup = min(1.0, (step + 1) / max(settings.warmup * step_count, 1))
    return settings.lr * warmup * decay
