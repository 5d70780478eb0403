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

_LIMIT, _SCALE = 2.0**62, 2.0**-80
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
    # As in `optim.Adam`, a square above the largest float is stored scaled down and negated.
    is_large = (abs(grad) > _LIMIT) | (v.old < 0) | (v.old > _LIMIT**2)
    unit, inverse = pt.where(is_large, _SCALE, 1.0), pt.where(is_large, 1 / _SCALE, 1.0)
    old, scaled = pt.where(v.old < 0, -v.old, v.old * unit * unit), grad * unit
    square = second * old + (1 - second) * scaled * scaled
    denominator = pt.sqrt(square) / pt.sqrt(_one_minus_power(second, steps)) * inverse + eps
    updated = w.old - lr / _one_minus_power(first, steps) * mean / denominator
    w.set(updated - lr * wd * updated)
    m.set(mean)
    overflows = is_large & (square > float(pt.finfo(pt.float32).max) * _SCALE**2)
    v.set(pt.where(overflows, -square, square * inverse * inverse))


@opcode(504)
def clip_grad_value(t: Out, c: Float) -> None:
    """Clamps t to [-abs(c), abs(c)]"""
    t.set(t.old.clip(-abs(c), abs(c)))
