"""Activations and dropout."""

import math

import polytape as pt
from polytape.nn import functional as F
from polytape_commands._operands import with_rank, with_shape
from polytape_commands._registry import BoundedFloat, In, Out, Seed, elementwise, opcode


@elementwise(300)
def relu(x: In, y: Out) -> None:
    """y = max(x, 0)"""
    y.set(F.relu(x))


@elementwise(301)
def relu_backward(x: In, g: In, dx: Out) -> None:
    """dx += g where x > 0"""
    dx.add(pt.where(x > 0, g, 0))


@elementwise(302)
def sigmoid(x: In, y: Out) -> None:
    """y = 1 / (1 + exp(-x))"""
    y.set(F.sigmoid(x))


@elementwise(303)
def sigmoid_backward(y: In, g: In, dx: Out) -> None:
    """dx += g * y * (1 - y)"""
    dx.add(g * y * (1 - y))


@elementwise(304)
def tanh(x: In, y: Out) -> None:
    """y = tanh(x)"""
    y.set(pt.tanh(x))


@elementwise(305)
def tanh_backward(y: In, g: In, dx: Out) -> None:
    """dx += g * (1 - y^2)"""
    dx.add(g * (1 - y * y))


@elementwise(306)
def gelu_forward(x: In, y: Out) -> None:
    """y = GELU(x), in the exact form with erf"""
    y.set(F.gelu(x))


@elementwise(307)
def gelu_backward(x: In, g: In, dx: Out) -> None:
    """dx += g * GELU'(x)"""
    cdf = (1 + pt.erf(x * math.sqrt(0.5))) / 2
    dx.add(g * (cdf + x * pt.exp(x * x * -0.5) / math.sqrt(2 * math.pi)))


@opcode(308)
def softmax_forward(x: In, y: Out) -> None:
    """y = the softmax of each row of x [R,C], or of a vector"""
    y.set(F.softmax(with_rank(x, 2, fewer=True)))


@opcode(309)
def softmax_backward(g: In, y: In, dx: Out) -> None:
    """dx += y * (g - sum(g * y)), for each row"""
    y = with_rank(y, 2, fewer=True)
    g = with_shape(g, y.shape)
    dx.add(y * (g - (g * y).sum(1, keepdims=True)))


@elementwise(826)
def dropout_forward(x: In, y: Out, mask: Out, rate: BoundedFloat, seed: Seed) -> None:
    """mask = 0 with probability `rate`, else 1 / (1 - rate); y = x * mask

    The kept elements are those where `pt.random.uniform(shape, seed=seed) >= rate`.
    """
    p = rate.within(0, 1)
    factors = pt.where(pt.random.uniform(x.shape, seed=seed) >= p, 1 / (1 - p), 0)
    y.set(x * factors)
    mask.set(factors)


@elementwise(827)
def dropout_backward(g: In, mask: In, dx: Out) -> None:
    """dx += g * mask"""
    dx.add(g * mask)
