"""Adam with decoupled weight decay."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from polytape._base.errors import ArgumentError
from polytape._ops.elementary import sqrt, tanh
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Group, Optimizer, Params


class AdamW(Optimizer):
    """Adam, with weight decay applied to the parameter and not to its gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
    ) -> None:
        options = {"betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize}
        super().__init__(params, {"lr": lr, **options})

    def _check(self, options: Mapping[str, Any]) -> None:
        super()._check(options)
        if len(options["betas"]) != 2 or not all(0 <= beta < 1 for beta in options["betas"]):
            raise ArgumentError(f"betas are two numbers from 0 to under 1, not {options['betas']}")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return "step", "exp_avg", "exp_avg_sq"

    def _update(
        self, parameter: Tensor, grad: Tensor, state: dict[str, Tensor], group: Group
    ) -> None:
        (beta1, beta2), mean, square = group["betas"], state["exp_avg"], state["exp_avg_sq"]
        state["step"] += 1
        steps = state["step"].astype(parameter.dtype)
        mean += (grad - mean) * (1 - beta1)
        square.assign(square * beta2 + grad * grad * (1 - beta2))
        spread = sqrt(square) / sqrt(_one_minus_power(beta2, steps)) + group["eps"]
        change = group.rate / _one_minus_power(beta1, steps) * mean / spread
        parameter.assign(parameter * (1 - group.rate * group["weight_decay"]) - change)


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """`1 - beta ** steps`, by a form that does not cancel when beta is near 1."""
    half = tanh(steps * (-math.log(beta) / 2 if beta else math.inf))
    return 2 * half / (1 + half)
