"""Adagrad."""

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


class Adagrad(Optimizer):
    """Adagrad, which divides the gradient by the root of the sum of its past squares.

    Args:
        params: Real parameters, or parameter groups.
        lr: The learning rate.
        lr_decay: The rate is divided by `1 + steps * lr_decay`.
        weight_decay: The coefficient of the L2 penalty.
        initial_accumulator_value: The initial sum of squares.
        eps: Added to the denominator.
        maximize: Maximize the objective instead of minimizing it.
    """

    _supports_complex = False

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

    def _check_options(self, options: Options) -> None:
        super()._check_options(options)
        check_numbers(options, "lr_decay", "initial_accumulator_value")

    def _initial_state(self, options: Options) -> dict[str, float]:
        return {"step": 0, "sum": options["initial_accumulator_value"]}

    def _update_rule(
        self, value: Tensor, grad: Tensor, rate: Tensor, state: State, options: Options
    ) -> Tensor:
        grad = add_weight_decay(grad, value, options)
        if options["lr_decay"]:
            rate = rate / (1 + state["step"].astype(value.dtype) * options["lr_decay"])
        state["step"] += 1
        return value - rate * grad / (root(accumulate(state["sum"], grad)) + options["eps"])
