"""Optimizer steps, and the upkeep of gradients."""

import math

import polytape as pt
from polytape import Tensor
from polytape_commands._table import Count, Float, In, Out, elementwise, opcode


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
    beta1: Float,
    beta2: Float,
    eps: Float,
    step: Count,
    wd: Float,
) -> None:
    """Adam's step on w, m and v, counted from 1; and then w -= lr * wd * w"""
    steps = step.within(1, math.inf).astype(pt.float32)
    mean = beta1 * m.old + (1 - beta1) * grad
    square = beta2 * v.old + (1 - beta2) * grad * grad
    spread = pt.sqrt(square / _one_minus_power(beta2, steps)) + eps
    moved = w.old - lr / _one_minus_power(beta1, steps) * mean / spread
    w.set(moved - lr * wd * moved)
    m.set(mean)
    v.set(square)


@opcode(504)
def clip_grad_value(t: Out, c: Float) -> None:
    """Holds t within plus or minus abs(c)"""
    t.set(t.old.clip(-abs(c), abs(c)))
