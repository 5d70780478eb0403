"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polytape._base.errors import ArgumentError
from polytape._ops.elementwise.comparison import where
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, add_weight_decay


class SGD(Optimizer):
    """Stochastic gradient descent. This is the only optimizer that takes complex parameters.

    Args:
        params: Parameters, or parameter groups.
        lr: The learning rate.
        momentum: The momentum factor.
        dampening: The gradient enters the momentum buffer scaled by `1 - dampening`.
        weight_decay: The coefficient of the L2 penalty.
        nesterov: Use Nesterov momentum, which needs a momentum and no dampening.
        maximize: Maximize the objective instead of minimizing it.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> optimizer = pt.optim.SGD([w], lr=0.25)
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> w.tolist()
        [0.5]
    """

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

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        if options["nesterov"] and (not options["momentum"] or options["dampening"]):
            raise ArgumentError("Nesterov momentum needs a momentum and no dampening")

    def _initial_state(self, options: Options) -> dict[str, float]:
        names = ("momentum_buffer", "step") if options["dampening"] else ("momentum_buffer",)
        return dict.fromkeys(names if options["momentum"] else (), 0)

    def _checked_state(self, saved: Any, own: State, options: Options, number: int) -> Options:
        if isinstance(saved, Mapping) and saved and "step" in own:
            # PyTorch saves no step count, but a saved buffer implies at least one step.
            saved = {"step": 1, **saved}
        return super()._checked_state(saved, own, options, number)

    def _update_rule(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad = add_weight_decay(grad, value, options)
        if momentum := options["momentum"]:
            dampened = grad
            if options["dampening"]:  # The first step is not dampened.
                dampened = where(state["step"] == 0, grad, grad * (1 - options["dampening"]))
                state["step"] += 1
            velocity = state["momentum_buffer"].assign(
                state["momentum_buffer"] * momentum + dampened
            )
            grad = grad + velocity * momentum if options["nesterov"] else velocity
        return value - rate * grad
