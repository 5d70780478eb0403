"""Gradients as values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from polytape._base.errors import GradientError
from polytape._tensor import autograd
from polytape._tensor.context import grad_enabled, setting
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor


def grad(
    of: Tensor | Callable[..., Tensor],
    wrt: Tensor | Sequence[Tensor] | int | Sequence[int] = 0,
    *,
    gradient: ArrayLike | None = None,
    retain_graph: bool = False,
) -> Any:
    """Gradients that are returned, and added to no `.grad`.

    `grad(y, x)` is the gradient of the scalar `y` for the tensor `x`. `grad(f, i)` is a function
    that gives the gradient of `f` for its argument `i`. For a sequence, either gives a tuple.
    """
    items: list[Any] = list(wrt) if isinstance(wrt, Sequence) else [wrt]

    def answer(output: Tensor, inputs: list[Tensor], given: list[Tensor]) -> Any:
        if not isinstance(output, Tensor):
            raise GradientError(
                f"grad needs a tensor to differentiate, not {type(output).__name__}"
            )
        edges = [x._live()._edge() if isinstance(x, Tensor) else None for x in inputs]
        targets = [edge for edge in edges if edge is not None]
        if len(targets) != len(inputs):
            raise GradientError("grad is taken for tensors with requires_grad=True")
        found = autograd.gradients([output._seed(gradient)], targets, retain=retain_graph)
        pairs = zip(autograd.hooked(given, found, added=False), inputs, strict=True)
        filled = [x.detach().assign(0) if g is None else g for g, x in pairs]
        return tuple(filled) if isinstance(wrt, Sequence) else filled[0]

    if not callable(of):
        return answer(of, items, items)

    @functools.wraps(of, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments = list(args)
        given = [as_tensor(args[position]) for position in items]
        for position, tensor in zip(items, given, strict=True):
            arguments[position] = tensor.detach()
            arguments[position].requires_grad = True
        inputs = [arguments[position] for position in items]
        with setting(grad_enabled, True):
            return answer(of(*arguments, **kwargs), inputs, given)

    return differentiated
