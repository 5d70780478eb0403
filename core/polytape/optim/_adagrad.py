"""Adagrad."""

from __future__ import annotations

from polytape._ops.elementary import sqrt
from polytape._tensor.tensor import Tensor
from polytape.optim._optimizer import Optimizer, Options, Params, State, check_numbers, decayed


class Adagrad(Optimizer):
    """Steps by the gradient over the root of the sum of all its squares so far."""

    _takes_complex = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        numbers = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        others = {"initial_accumulator_value": initial_accumulator_value, "maximize": maximize}
        super().__init__(params, numbers | others)

    def _check(self, options: Options) -> None:
        super()._check(options)
        check_numbers(options, "lr_decay", "initial_accumulator_value")

    def _initial(self, options: Options) -> dict[str, float]:
        return {"step": 0, "sum": options["initial_accumulator_value"]}

    def _updated(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad = decayed(grad, value, options)
        if options["lr_decay"]:
            rate = rate / (1 + state["step"].astype(value.dtype) * options["lr_decay"])
        state["step"] += 1
        state["sum"] += grad * grad
        return value - rate * grad / (sqrt(state["sum"]) + options["eps"])
