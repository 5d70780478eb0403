"""Adam and AdamW, with their AMSGrad variants."""

from __future__ import annotations

import math

from polytape._base.errors import ArgumentError
from polytape._ops.elementwise.transcendental import sqrt, tanh
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, add_weight_decay
from polytape.optim._squares import accumulate, larger, root


class Adam(Optimizer):
    """Adam, which divides the gradient's running mean by its running root mean square.

    Args:
        params: Real parameters, or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the denominator.
        weight_decay: The coefficient of the L2 penalty.
        amsgrad: Use the largest second moment so far (AMSGrad).
        maximize: Maximize the objective instead of minimizing it.
        decoupled_weight_decay: Decay the parameter directly, as `AdamW` does.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> optimizer = pt.optim.Adam([w], lr=0.1)
        >>> (w * w).sum().backward()
        >>> optimizer.step()
        >>> round(w.item(), 3)
        0.9
    """

    _supports_complex = False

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

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        match options["betas"]:
            case [first, second] if 0 <= first < 1 and 0 <= second < 1:
                return
        raise ArgumentError(f"betas must be two numbers in [0, 1), not {options['betas']}")

    def _initial_state(self, options: Options) -> dict[str, float]:
        names = ["step", "exp_avg", "exp_avg_sq"]
        if options["amsgrad"]:
            names.append("max_exp_avg_sq")
        return dict.fromkeys(names, 0)

    def _update_rule(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        (beta1, beta2), mean, square = options["betas"], state["exp_avg"], state["exp_avg_sq"]
        if not (options["decoupled_weight_decay"] or isinstance(self, AdamW)):
            grad = add_weight_decay(grad, value, options)
        elif options["weight_decay"]:
            value = value * (1 - rate * options["weight_decay"])
        state["step"] += 1
        steps = state["step"].astype(value.dtype)
        mean += (grad - mean) * (1 - beta1)
        accumulate(square, grad, beta2, 1 - beta2)
        if options["amsgrad"]:
            square = state["max_exp_avg_sq"].assign(larger(state["max_exp_avg_sq"], square))
        denominator = root(square) / sqrt(_one_minus_power(beta2, steps)) + options["eps"]
        return value - rate / _one_minus_power(beta1, steps) * mean / denominator


class AdamW(Adam):
    """Adam with decoupled weight decay, which acts on the parameter, not on its gradient.

    The arguments are those of `Adam`, except that `weight_decay` defaults to 0.01.
    """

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
        common = lr, betas, eps, weight_decay, amsgrad
        super().__init__(params, *common, maximize=maximize, decoupled_weight_decay=True)


def _one_minus_power(beta: float, steps: Tensor) -> Tensor:
    """Compute `1 - beta ** steps` without cancellation when beta is near 1."""
    half = tanh(steps * (-math.log(beta) / 2 if beta else math.inf))
    return 2 * half / (1 + half)
