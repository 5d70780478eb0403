"""Adam, AdamW and their AMSGrad forms."""

from __future__ import annotations

import math

from polytape._base.errors import ArgumentError
from polytape._ops.arithmetic import maximum
from polytape._ops.elementary import sqrt, tanh
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, decayed


class Adam(Optimizer):
    """Steps by the running mean of the gradient, over its running root mean square.

    With `amsgrad`, that is the largest so far.
    """

    _takes_complex = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        numbers = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"amsgrad": amsgrad, "maximize": maximize}
        super().__init__(
            params, numbers | flags | {"decoupled_weight_decay": decoupled_weight_decay}
        )

    def _check(self, options: Options) -> None:
        super()._check(options)
        match options["betas"]:
            case [first, second] if 0 <= first < 1 and 0 <= second < 1:
                return
        raise ArgumentError(f"betas are two numbers from 0 to under 1, not {options['betas']}")

    def _initial(self, options: Options) -> dict[str, float]:
        names = ("step", "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(options["amsgrad"]))
        return dict.fromkeys(names, 0)

    def _updated(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        (beta1, beta2), mean, square = options["betas"], state["exp_avg"], state["exp_avg_sq"]
        if not (options["decoupled_weight_decay"] or isinstance(self, AdamW)):
            grad = decayed(grad, value, options)
        elif options["weight_decay"]:
            value = value * (1 - rate * options["weight_decay"])
        state["step"] += 1
        steps = state["step"].astype(value.dtype)
        mean += (grad - mean) * (1 - beta1)
        square.assign(square * beta2 + grad * grad * (1 - beta2))
        if options["amsgrad"]:
            square = state["max_exp_avg_sq"].assign(maximum(state["max_exp_avg_sq"], square))
        spread = sqrt(square) / sqrt(_one_minus_power(beta2, steps)) + options["eps"]
        return value - rate / _one_minus_power(beta1, steps) * mean / spread


class AdamW(Adam):
    """Adam, with weight decay applied to the parameter and not to its gradient."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        usual = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *usual, maximize=maximize, decoupled_weight_decay=True)


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """`1 - beta ** steps`, by a form that does not cancel when beta is near 1."""
    half = tanh(steps * (-math.log(beta) / 2 if beta else math.inf))
    return 2 * half / (1 + half)
