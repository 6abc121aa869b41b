"""An example pose backbone. It inherits the ablations A to E from `Lifter`.

python -m harness check examples/my_backbone.py:MyBackbone
python -m harness run --suite pose --budget smoke --method examples/my_backbone.py:MyBackbone
"""

import torch

from harness_methods.pose.lifter import Ablation, Lifter


class MyBackbone(Lifter):
    def __init__(self, ablation: Ablation = "d", width: int = 256, context: int = 2):
        super().__init__(ablation)
        self.context = context
        self.layers = torch.nn.Sequential(
            torch.nn.Conv1d(17 * self.inputs, width, 2 * context + 1),
            torch.nn.ReLU(),
            torch.nn.Conv1d(width, 17 * self.outputs, 1),
        )

    def lift(self, x):  # (B, T + 2 context, 17, inputs) to (B, T, 17 outputs)
        return self.layers(x.flatten(2).mT).mT
