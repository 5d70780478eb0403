"""RMSprop."""

from __future__ import annotations

from polytape._ops.elementary import sqrt
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, check_numbers, decayed


class RMSprop(Optimizer):
    """Steps by the gradient over its running root mean square or, if `centered`, deviation."""

    _takes_complex = False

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

    def _check(self, options: Options) -> None:
        super()._check(options)
        check_numbers(options, "alpha")

    def _initial(self, options: Options) -> dict[str, float]:
        optional = {"momentum_buffer": options["momentum"], "grad_avg": options["centered"]}
        return dict.fromkeys(("step", "square_avg", *filter(optional.get, optional)), 0)

    def _updated(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad, alpha = decayed(grad, value, options), options["alpha"]
        state["step"] += 1
        square = state["square_avg"].assign(state["square_avg"] * alpha + grad * grad * (1 - alpha))
        if options["centered"]:
            state["grad_avg"] += (grad - state["grad_avg"]) * (1 - alpha)
            square = square - state["grad_avg"] * state["grad_avg"]
        change = grad / (sqrt(square) + options["eps"])
        if momentum := options["momentum"]:
            change = state["momentum_buffer"].assign(state["momentum_buffer"] * momentum + change)
        return value - rate * change
