"""Gradients as values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from polytape._base.errors import GradientError
from polytape._tensor import autograd
from polytape._tensor.context import grad_enabled, setting
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor

_nested = ContextVar("nested", default=False)  # Within a function that is being differentiated.


def grad(
    of: Tensor | Callable[..., Tensor],
    wrt: Tensor | Sequence[Tensor] | int | Sequence[int] = 0,
    *,
    gradient: ArrayLike | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Any:
    """Gradients that are returned, and added to no `.grad`.

    `grad(y, x)` is the gradient of the scalar `y` for the tensor `x`. `grad(f, i)` is a function
    that gives the gradient of `f` for its argument `i`. For a sequence, either gives a tuple.
    They can be differentiated in turn with `create_graph`, or within such a function `f`.
    """
    items: list[Any] = list(wrt) if isinstance(wrt, Sequence) else [wrt]

    def creates() -> bool:
        return create_graph or (_nested.get() and grad_enabled.get())

    def answer(output: Tensor, inputs: list[Tensor], given: list[Tensor], create: bool) -> Any:
        if not isinstance(output, Tensor):
            raise GradientError(
                f"grad needs a tensor to differentiate, not {type(output).__name__}"
            )
        edges = [x._live()._edge() if isinstance(x, Tensor) else None for x in inputs]
        targets = [x for x in edges if x is not None and x is not autograd.FIRST_ORDER]
        if len(targets) != len(inputs):
            raise GradientError("grad is taken for tensors with requires_grad=True")
        seed = output._seed(gradient, create=create)
        # Whether the result depends on anything that a later backward pass could ask about.
        own = {id(x) for x, source in zip(inputs, given, strict=True) if x is not source}
        depends = not own or any(x._live()._edge() is not None for x in given)
        depends = depends or autograd.reaches_beyond([seed[0]], own)
        depends = depends or (isinstance(gradient, Tensor) and gradient._live()._edge() is not None)
        if gradient is None:
            autograd.check_loss(output, given)
        found = autograd.gradients([seed], targets, retain=retain_graph or create, create=create)
        pairs = zip(autograd.hooked(given, found, added=False, create=create), inputs, strict=True)
        filled = [x._copy().assign(0) if g is None else g for g, x in pairs]
        for tensor in filled:
            if not depends:
                tensor._origin = None
            elif not create and grad_enabled.get():
                tensor._origin = autograd.FIRST_ORDER
            elif create and tensor._origin is None:  # It is constant, and its own gradient is 0.
                tensor._origin = autograd.constant(targets)
        return tuple(filled) if isinstance(wrt, Sequence) else filled[0]

    if not callable(of):
        return answer(of, items, items, creates())

    @functools.wraps(of, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments, create = list(args), creates()
        given = [as_tensor(args[position]) for position in items]
        with setting(grad_enabled, True), setting(_nested, True):
            for position, tensor in zip(items, given, strict=True):
                arguments[position] = x = tensor._copy()
                if create and (edge := tensor._live()._edge()) is not None:
                    x._origin = autograd.passing_on(edge)
                else:
                    x.requires_grad = True
            output = of(*arguments, **kwargs)
        return answer(output, [arguments[position] for position in items], given, create)

    return differentiated
