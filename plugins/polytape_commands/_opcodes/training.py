"""Optimizer steps, and the upkeep of gradients."""

import math

import polytape as pt
from polytape import Tensor
from polytape_commands._table import Count, Float, In, Out, Share, elementwise, opcode

_UNDER_ONE = 0.99999995  # Between 1 and the float32 before it.


@opcode(10)
def zero_grad(t: Out) -> None:
    """t = 0, where t is the gradient itself"""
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
    beta1: Share,
    beta2: Share,
    eps: Float,
    step: Count,
    wd: Float,
) -> None:
    """Adam's step on w, m and v, counted from 1; and then w -= lr * wd * w"""
    steps = step.within(1, math.inf).astype(pt.float32)
    first, second = (beta.within(0, _UNDER_ONE) for beta in (beta1, beta2))
    mean = first * m.old + (1 - first) * grad
    square = second * v.old + (1 - second) * grad * grad
    spread = pt.sqrt(square / _one_minus_power(second, steps)) + eps
    moved = w.old - lr / _one_minus_power(first, steps) * mean / spread
    w.set(moved - lr * wd * moved)
    m.set(mean)
    v.set(square)


@opcode(504)
def clip_grad_value(t: Out, c: Float) -> None:
    """Holds t within plus or minus abs(c)"""
    t.set(t.old.clip(-abs(c), abs(c)))
