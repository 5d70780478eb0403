"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polytape._base.errors import ArgumentError
from polytape._ops.logic import where
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, decayed


class SGD(Optimizer):
    """Gradient descent, with optional momentum and weight decay."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(
            params, {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **options}
        )

    def _check(self, options: Options) -> None:
        super()._check(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ArgumentError("Nesterov momentum needs a momentum and no dampening")

    def _initial(self, options: Options) -> dict[str, float]:
        names = ("momentum_buffer", "step") if options["dampening"] else ("momentum_buffer",)
        return dict.fromkeys(names if options["momentum"] else (), 0)

    def _checked_state(self, saved: Any, own: State, options: Options, number: int) -> Options:
        if isinstance(saved, Mapping) and saved and "step" in own:
            saved = {"step": 1, **saved}  # PyTorch counts none, and has no buffer before the first.
        return super()._checked_state(saved, own, options, number)

    def _updated(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad = decayed(grad, value, options)
        if momentum := options["momentum"]:
            push = grad
            if options["dampening"]:  # The first step is not dampened.
                push = where(state["step"] == 0, grad, grad * (1 - options["dampening"]))
                state["step"] += 1
            velocity = state["momentum_buffer"].assign(state["momentum_buffer"] * momentum + push)
            grad = grad + velocity * momentum if options["nesterov"] else velocity
        return value - rate * grad
