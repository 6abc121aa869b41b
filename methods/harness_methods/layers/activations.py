"""Elementwise functions with faster implementations for compiled float32 code on a CPU.

In all other cases they call torch's implementations. The polynomial approximations are within 2e-7
of their functions, which is the precision of float32.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor


def _fit_polynomial(function: Any, degree: int) -> list[float]:
    """Return the coefficients, highest degree first, of a near-minimax polynomial on [0, 1]."""
    series = Chebyshev.interpolate(function, degree, domain=[0, 1]).convert(kind=Polynomial)
    return [float(coefficient) for coefficient in series.coef[::-1]]


ATAN_COEFFICIENTS = _fit_polynomial(lambda square: np.arctan(square**0.5) / square**0.5, 8)
"""`atan(x) / x` as a polynomial in `x²`."""

LOG1P_COEFFICIENTS = _fit_polynomial(lambda x: np.log1p(x) / x, 8)
"""`log1p(x) / x` as a polynomial in `x`."""


def _evaluate_polynomial(coefficients: Sequence[float], x: Tensor) -> Tensor:
    """Apply Horner's rule to `coefficients`, highest degree first."""
    total = coefficients[0] * x + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def _is_compiling_for_cpu_float32(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and x.is_cpu and x.dtype == torch.float32


def atan(x: Tensor) -> Tensor:
    """Return `torch.atan(x)`. Requires `|x| ≤ 1`."""
    if not _is_compiling_for_cpu_float32(x):
        return x.atan()
    return x * _evaluate_polynomial(ATAN_COEFFICIENTS, x * x)


def softplus(x: Tensor) -> Tensor:
    if not _is_compiling_for_cpu_float32(x):
        return torch.nn.functional.softplus(x)
    tail = (-x.abs()).exp()
    return x.relu() + tail * _evaluate_polynomial(LOG1P_COEFFICIENTS, tail)


class _ReluFunction(torch.autograd.Function):
    """ReLU whose backward pass derives its mask from the output.

    The compiler would save a boolean mask, which takes longer to write than the layer's matrix
    multiplication takes to run.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        output = x.relu()
        ctx.save_for_backward(output)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        output: Tensor = ctx.saved_tensors[0]
        return grad_output * (1e38 * output).clamp_max(1)


_apply_relu_function: Callable[[Tensor], Tensor] = _ReluFunction.apply


def relu(x: Tensor) -> Tensor:
    return _apply_relu_function(x) if _is_compiling_for_cpu_float32(x) else x.relu()
