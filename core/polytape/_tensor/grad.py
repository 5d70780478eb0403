"""`grad`, which returns gradients instead of accumulating them."""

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

# True inside a function that is being differentiated.
_nested = ContextVar("nested", default=False)


def grad(
    of: Tensor | Callable[..., Tensor],
    wrt: Tensor | Sequence[Tensor] | int | Sequence[int] = 0,
    *,
    gradient: ArrayLike | None = None,
    retain_graph: bool = False,
    create_graph: bool = False,
) -> Any:
    """Return gradients without adding them to `.grad`, or turn a function into its gradient.

    A gradient can be differentiated again if `create_graph` is set, or if it is taken inside a
    function that `grad` is differentiating. Otherwise, differentiating through it raises
    `GradientError`. Call `detach()` on it to treat it as a constant.

    Args:
        of: A real scalar tensor, or a function that returns one.
        wrt: For a tensor, the tensors to differentiate with respect to. For a function, the
            positions of those arguments.
        gradient: The gradient with respect to the output, which then need not be a scalar.
        retain_graph: Keep the autograd graph for another backward pass, instead of freeing it.
        create_graph: Make the gradients differentiable. This also retains the graph.

    Returns:
        The gradient, or a tuple of them if `wrt` is a sequence. A tensor that the output does not
        depend on gets zeros. If `of` is a function, the result is a function that returns these.

    Example:
        >>> w = pt.asarray([1.0, 2.0], requires_grad=True)
        >>> pt.grad((w * w).sum(), w).tolist()
        [2.0, 4.0]
        >>> pt.grad(pt.grad(lambda x: x * x * x))(2.0).item()
        12.0
    """
    items: list[Any] = list(wrt) if isinstance(wrt, Sequence) else [wrt]

    def should_create_graph() -> bool:
        return create_graph or (_nested.get() and grad_enabled.get())

    def differentiate(
        output: Tensor, inputs: list[Tensor], given: list[Tensor], create: bool
    ) -> Any:
        if not isinstance(output, Tensor):
            raise GradientError(
                f"grad needs a tensor to differentiate, not {type(output).__name__}"
            )
        edges = [x.traced().grad_edge() if isinstance(x, Tensor) else None for x in inputs]
        targets = [x for x in edges if x is not None and x is not autograd.FIRST_ORDER]
        if len(targets) != len(inputs):
            raise GradientError(
                "grad can differentiate only with respect to tensors with requires_grad=True"
            )
        seed = output._backward_seed(gradient, create=create)
        # The result needs a history only if a later backward pass could reach something through it.
        fresh_leaves = {id(x) for x, source in zip(inputs, given, strict=True) if x is not source}
        depends = not fresh_leaves or any(x.traced().grad_edge() is not None for x in given)
        depends = depends or autograd.reaches_beyond([seed[0]], fresh_leaves)
        depends = depends or (
            isinstance(gradient, Tensor) and gradient.traced().grad_edge() is not None
        )
        if gradient is None:
            autograd.check_loss(output, given)
        found = autograd.gradients([seed], targets, retain=retain_graph or create, create=create)
        pairs = zip(
            autograd.apply_hooks(given, found, added=False, create=create), inputs, strict=True
        )
        filled = [x.shallow_copy().assign(0) if g is None else g for g, x in pairs]
        for tensor in filled:
            if not depends:
                tensor.set_grad_node(None)
            elif not create and grad_enabled.get():
                tensor.set_grad_node(autograd.FIRST_ORDER)
            # The gradient is constant, so its own derivative is zero.
            elif create and tensor.grad_node is None:
                tensor.set_grad_node(autograd.zero_node(targets))
        return tuple(filled) if isinstance(wrt, Sequence) else filled[0]

    if not callable(of):
        return differentiate(of, items, items, should_create_graph())

    @functools.wraps(of, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        arguments, create = list(args), should_create_graph()
        given = [as_tensor(args[position]) for position in items]
        with setting(grad_enabled, True), setting(_nested, True):
            for position, tensor in zip(items, given, strict=True):
                arguments[position] = x = tensor.shallow_copy()
                if create and (edge := tensor.traced().grad_edge()) is not None:
                    x.set_grad_node(autograd.identity_node(edge))
                else:
                    x.requires_grad = True
            output = of(*arguments, **kwargs)
        return differentiate(output, [arguments[position] for position in items], given, create)

    return differentiated
