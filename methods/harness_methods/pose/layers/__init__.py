"""Building blocks of the pose backbones. Tensors are channels-last."""
