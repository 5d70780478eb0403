"""Optimizer updates, and zeroing and clipping of gradients."""

import math

import polytape as pt
from polytape import Tensor
from polytape_commands._registry import (
    BoundedFloat,
    BoundedInt,
    Float,
    In,
    Out,
    elementwise,
    opcode,
)

_MAX_BETA = 0.99999995  # Between 1 and the largest float32 below 1.


@opcode(10)
def zero_grad(t: Out) -> None:
    """t = 0, where t is the gradient tensor itself"""
    t.set(pt.zeros(t.shape))


@elementwise(500)
def sgd_update(w: Out, grad: In, lr: Float) -> None:
    """w -= lr * grad"""
    w.add(-lr * grad)


def _one_minus_power(beta: Tensor, steps: Tensor) -> Tensor:
    return -pt.expm1(pt.log1p(beta - 1) * steps)


@elementwise(502)
def adam_update(
    w: Out,
    grad: In,
    m: Out,
    v: Out,
    lr: Float,
    beta1: BoundedFloat,
    beta2: BoundedFloat,
    eps: Float,
    step: BoundedInt,
    wd: Float,
) -> None:
    """Applies Adam to w, m and v, with `step` counted from 1; then w -= lr * wd * w"""
    steps = step.within(1, math.inf).astype(pt.float32)
    first, second = (beta.within(0, _MAX_BETA) for beta in (beta1, beta2))
    mean = first * m.old + (1 - first) * grad
    square = second * v.old + (1 - second) * grad * grad
    denominator = pt.sqrt(square / _one_minus_power(second, steps)) + eps
    updated = w.old - lr / _one_minus_power(first, steps) * mean / denominator
    w.set(updated - lr * wd * updated)
    m.set(mean)
    v.set(square)


@opcode(504)
def clip_grad_value(t: Out, c: Float) -> None:
    """Clamps t to [-abs(c), abs(c)]"""
    t.set(t.old.clip(-abs(c), abs(c)))
