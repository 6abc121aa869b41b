"""The separable convolutions and the Mish activation of Attention3DHumanPose, optimized for CPUs.

Tensors have shape `(N, T, C)`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

GROUP_COUNT = 8


def subsample_frames(x: Tensor, stride: int) -> Tensor:
    """Return the middle frame of each group of `stride` consecutive frames."""
    return x[:, stride // 2 :: stride]


def _get_outer_taps(dilation: int) -> list[tuple[int, slice, slice]]:
    """Return `(tap index, output frames, input frames)` for the first and last taps of a kernel.

    Each tap has a second entry for the end of the sequence, which is padded by replication.
    """
    return [
        (0, slice(1), slice(1)),
        (0, slice(1, None), slice(4 - dilation, -2, 3)),
        (2, slice(-1), slice(1 + dilation, -1, 3)),
        (2, slice(-1, None), slice(-1, None)),
    ]


class _DepthwiseConvFunction(torch.autograd.Function):
    """A strided depthwise convolution. The backward pass of torch's is several times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.outer_taps = _get_outer_taps(dilation)
        output = subsample_frames(x, 3) * weight[1]
        for tap, output_frames, input_frames in ctx.outer_taps:
            output[:, output_frames].addcmul_(x[:, input_frames], weight[tap])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad_x = x.new_zeros(x.shape) if ctx.needs_input_grad[0] else None
        grad_weight = torch.zeros_like(weight)
        center_tap = (1, slice(None), slice(1, None, 3))
        for tap, output_frames, input_frames in [center_tap, *ctx.outer_taps]:
            grad_weight[tap] += (x[:, input_frames] * grad_output[:, output_frames]).sum((0, 1))
            if grad_x is not None:
                grad_x[:, input_frames].addcmul_(grad_output[:, output_frames], weight[tap])
        return grad_x, grad_weight, None


class _MishFunction(torch.autograd.Function):
    """Mish, `x g`, with one exponential: `g = tanh(softplus(x)) = 2 / (1 + (1 − σ(x))²) − 1`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        sigmoid = x.sigmoid()
        gate = (1 - sigmoid).square_().add_(1).reciprocal_().mul_(2).sub_(1)
        if ctx.needs_input_grad[0]:
            # The derivative x σ(x) (1 − g²) + g, computed in place.
            derivative = sigmoid.mul_(x)
            derivative.addcmul_(derivative * gate, gate, value=-1).add_(gate)
            ctx.save_for_backward(derivative)
        return gate.mul_(x)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        derivative: Tensor = ctx.saved_tensors[0]
        return grad_output * derivative


_apply_depthwise_conv: Callable[..., Tensor] = _DepthwiseConvFunction.apply
_apply_mish: Callable[[Tensor], Tensor] = _MishFunction.apply


class Mish(nn.Mish):
    """A drop-in replacement for `torch.nn.Mish` that is faster on a CPU."""

    def forward(self, x: Tensor) -> Tensor:
        return _apply_mish(x) if x.is_cpu else super().forward(x)


class DepthwiseConv(nn.Module):
    """A depthwise convolution over time, with kernel size 3, stride 3 and `dilation` 1 to 3."""

    def __init__(self, width: int, dilation: int = 1) -> None:
        super().__init__()
        self.dilation = dilation
        self.weight = nn.Parameter(torch.empty(3, width).uniform_(-(3**-0.5), 3**-0.5))

    def forward(self, x: Tensor) -> Tensor:
        return _apply_depthwise_conv(x, self.weight, self.dilation)


class GroupedPointwiseConv(nn.Conv2d):
    """A 1×1 convolution with `GROUP_COUNT` groups."""

    def __init__(self, width: int) -> None:
        super().__init__(width, width, 1, groups=GROUP_COUNT, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        image = x[:, :, None].permute(0, 3, 1, 2)  # A channels-last view, without a copy.
        return super().forward(image).permute(0, 2, 3, 1).squeeze(2)
