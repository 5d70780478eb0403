"""RMSprop."""

from __future__ import annotations

from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import (
    Optimizer,
    Options,
    Params,
    State,
    add_weight_decay,
    check_numbers,
)
from polytape.optim._squares import accumulate, root


class RMSprop(Optimizer):
    """RMSprop, which divides the gradient by its running root mean square.

    Args:
        params: Real parameters, or parameter groups.
        lr: The learning rate.
        alpha: The decay rate of the running averages.
        eps: Added to the denominator.
        weight_decay: The coefficient of the L2 penalty.
        momentum: The momentum factor.
        centered: Divide by the running standard deviation instead.
        maximize: Maximize the objective instead of minimizing it.
    """

    _supports_complex = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        others = {"momentum": momentum, "centered": centered, "maximize": maximize}
        super().__init__(params, numbers | others)

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        check_numbers(options, "alpha")

    def _initial_state(self, options: Options) -> dict[str, float]:
        optional = {"momentum_buffer": options["momentum"], "grad_avg": options["centered"]}
        return dict.fromkeys(("step", "square_avg", *filter(optional.get, optional)), 0)

    def _update_rule(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad, alpha = add_weight_decay(grad, value, options), options["alpha"]
        state["step"] += 1
        square = accumulate(state["square_avg"], grad, alpha, 1 - alpha)
        mean = state["grad_avg"] if options["centered"] else None
        if mean is not None:
            mean += (grad - mean) * (1 - alpha)
        change = grad / (root(square, mean) + options["eps"])
        if momentum := options["momentum"]:
            change = state["momentum_buffer"].assign(state["momentum_buffer"] * momentum + change)
        return value - rate * change
