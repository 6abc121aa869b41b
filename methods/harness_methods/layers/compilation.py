"""Helpers for methods that compile a function once and call it with any number of points."""

from collections.abc import Callable

import torch
from torch import Tensor

import harness


class CompilableMethod(harness.Method):
    """A method that passes its `compiled` flag to `call_maybe_compiled`."""

    compiled = False
    replayable = True

    def compile(self) -> None:
        self.compiled = True


def call_maybe_compiled[T](
    compiled: bool, function: Callable[..., T], *args: object, dynamic_dim: int = -1
) -> T:
    """Return `function(*args)`, through `harness.compiled` if `compiled` is true.

    Args:
        dynamic_dim: The dimension that indexes points in every tensor of `args`, including those
            inside tuples. It is marked dynamic, so a new point count does not recompile.
    """
    if not compiled:
        return function(*args)
    for argument in args:
        for value in argument if isinstance(argument, tuple) else [argument]:
            if isinstance(value, Tensor):
                torch._dynamo.maybe_mark_dynamic(value, dynamic_dim % value.ndim)
    compiled_function: Callable[..., T] = harness.compiled(function)
    return compiled_function(*args)


def repeat_rows(values: Tensor, points: Tensor) -> Tensor:
    """Tile per-image rows `(B, F)` to `(N, F)`, one row for each of `points` `(N, ...)`.

    `N` is a multiple of `B`, and point `n` belongs to image `n % B`.
    """
    return values.repeat(len(points) // len(values), 1)
