"""An op's vector-Jacobian product (VJP), from its gradient rule or through its decomposition."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.errors import GradientError
from polytape._base.op import Attrs, ControlFlow, Decomposition, Op
from polytape._base.symbolic.bounds import identical
from polytape._tape.origin import Origin
from polytape._tensor import autograd, context
from polytape._tensor.recorder import Recorded
from polytape._tensor.tensor import Tensor, call


class OpVjp:
    """The VJP of one op call. It saves copies of the operands, so later writes do not affect it."""

    def __init__(
        self,
        op: Op,
        operands: Sequence[Tensor | np.ndarray],
        attrs: Attrs,
        results: Sequence[Tensor],
    ) -> None:
        self.op, self.attrs = op, attrs
        self.operands = [x.shallow_copy() if isinstance(x, Tensor) else x.copy() for x in operands]
        self.results = [result.shallow_copy() for result in results]

    def __call__(
        self, node: autograd.Node, incoming: list[Tensor | None], wanted: list[bool]
    ) -> list[Tensor | None]:
        owner = (data := self.results[0].impl).executor
        operands = [
            x if isinstance(x, Tensor) else Tensor(Spec(x.shape, x.dtype), owner.upload(x))
            for x in self.operands
        ]
        results = self.results
        if context.grad_enabled.get():  # The gradient must itself be differentiable.
            operands = list(map(_with_history, operands, node.edges))
            results = [_with_history(x, (node, i)) for i, x in enumerate(results)]
        with context.setting(context.vjp_executor, owner):
            if type(data) is Recorded and data.origin:
                with data.executor.with_origin(Origin(*data.origin[:3], backward=True)):
                    return self._gradients(incoming, operands, results, wanted)
            return self._gradients(incoming, operands, results, wanted)

    def _gradients(
        self,
        incoming: list[Tensor | None],
        operands: list[Tensor],
        results: list[Tensor],
        wanted: list[bool],
    ) -> list[Tensor | None]:
        if self.op.gradient_rule is not None:
            found = self._by_rule(self.op.gradient_rule, incoming, operands, results, wanted)
        elif isinstance(self.op.lowering, Decomposition):
            found = self._by_decomposition(self.op.lowering.function, incoming, operands, wanted)
        else:
            raise GradientError(f"the op {self.op.name} has no gradient rule")
        if len(found) != len(operands):
            raise GradientError(
                f"the gradient rule of {self.op.name} must return one gradient per operand"
            )
        found = [
            (g() if callable(g) else g) if w else None for g, w in zip(found, wanted, strict=True)
        ]
        return [
            None if g is None else unbroadcast(g, x).astype(x.dtype)
            for g, x in zip(found, operands, strict=True)
        ]

    def _by_rule(
        self,
        rule: Callable[..., Any],
        incoming: list[Tensor | None],
        operands: list[Tensor],
        results: list[Tensor],
        wanted: list[bool],
    ) -> Sequence[Any]:
        single = len(results) == 1
        extra = {"result": results[0] if single else results} if _takes_result(rule) else {}
        if isinstance(self.op.lowering, ControlFlow):
            return rule(incoming, *operands, **self.attrs, wanted=wanted)
        found = rule(incoming[0] if single else incoming, *operands, **self.attrs, **extra)
        return found if isinstance(found, tuple | list) else [found]

    def _by_decomposition(
        self,
        function: Callable[..., Any],
        incoming: list[Tensor | None],
        operands: list[Tensor],
        wanted: list[bool],
    ) -> Sequence[Any]:
        """Rerun the decomposition under autograd. The compiler merges it with the forward run."""
        create = context.grad_enabled.get()
        if not create:
            operands = [operand.shallow_copy() for operand in operands]
            for operand, want in zip(operands, wanted, strict=True):
                operand.set_grad_leaf(want)
        with context.setting(context.grad_enabled, True):
            results = function(*operands, **self.attrs)
        pairs = zip([results] if isinstance(results, Tensor) else results, incoming, strict=True)
        seeds = [(e, g) for r, g in pairs if g is not None and (e := r.grad_edge()) is not None]
        targets = [x.grad_node or x for x in operands]
        return autograd.gradients(seeds, targets, retain=create, create=create, inner=True)


def _with_history(x: Tensor, edge: autograd.Edge | None) -> Tensor:
    x = x.shallow_copy()
    if edge is not None and x.dtype.kind in "fcV":
        x.set_grad_node(autograd.identity_node(edge))
    return x


@functools.cache
def _takes_result(rule: Callable[..., Any]) -> bool:
    return "result" in inspect.signature(rule).parameters


def unbroadcast(gradient: Tensor, operand: Tensor) -> Tensor:
    """Sum a gradient over the axes along which its operand was broadcast."""
    if identical(gradient.shape, operand.shape):
        return gradient
    padded = (1,) * (gradient.ndim - operand.ndim) + operand.shape
    axes = [axis for axis, size in enumerate(gradient.shape) if not identical(size, padded[axis])]
    return call("sum", gradient, axis=axes, keepdims=True).reshape(operand.shape)
