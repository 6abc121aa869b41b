"""VideoPose3D (Pavllo et al. 2019)."""

from typing import Annotated

from pydantic import Field
from torch import Tensor, nn

from harness.skeleton.joints import JOINT_COUNT
from harness_methods.layers.linear import Linear
from harness_methods.pose.layers.temporal import TemporalBlock, create_dense_block, unfold_frames
from harness_methods.pose.lifter import Ablation, DropProbability, Lifter, LossWeight, Size


class VideoPose3D(Lifter):
    """Dilated temporal convolutions, with all joints of a frame as the channels.

    Args:
        levels: The number of temporal convolutions. The receptive field is 3^levels frames.
    """

    small = {"width": 16, "levels": 2, "classifier": 8}

    def __init__(
        self,
        ablation: Ablation = "d",
        width: Size = 1024,
        levels: Annotated[int, Field(ge=1, le=6)] = 5,
        dropout: DropProbability = 0.25,
        classifier: Size = 128,
        bce: LossWeight = 1.0,
    ) -> None:
        super().__init__(ablation, classifier, bce)
        self.context = 3**levels // 2
        self.stem = create_dense_block(3 * JOINT_COUNT * self.inputs, width, dropout)
        self.blocks = nn.ModuleList(
            TemporalBlock(width, dilation=3**level, dropouts=(dropout, dropout))
            for level in range(1, levels)
        )
        self.head = Linear(width, JOINT_COUNT * self.outputs)

    def lift(self, x: Tensor) -> Tensor:
        is_single_window = x.shape[1] == 2 * self.context + 1
        x = self.stem(unfold_frames(x.flatten(2), dilation=1, strided=is_single_window))
        for block in self.blocks:
            x = block(x, strided=is_single_window)
        return self.head.forward(x)
