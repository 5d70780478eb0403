"""Pooling of a single vector or matrix."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import (
    Target,
    as_indices,
    check_float32_indices,
    linear_vjp,
    with_rank,
    with_shape,
)
from polytape_commands._registry import In, Out, Size, opcode


def _max_pool(x: Tensor, y: Target, idx: Target, size: int, stride: int) -> None:
    check_float32_indices(x.size)
    pool = F.max_pool1d if x.ndim == 1 else F.max_pool2d
    maxima, indices = pool(x[None], size, stride, return_indices=True)
    y.set(maxima[0])
    idx.set(indices[0].astype(pt.float32))


def _scatter_add(g: Tensor, idx: Tensor, dx: Target) -> None:
    size = dx.old.size
    indices = as_indices(with_shape(idx, g.shape), size).reshape(g.size)
    total = pt.scatter_add(dx.old.reshape(size), indices, g.reshape(g.size), mode="drop")
    dx.set(total.reshape(dx.shape))


@opcode(810)
def max_pool_1d_forward(x: In, y: Out, idx: Out, size: Size, stride: Size) -> None:
    """y = the maximum of each window of the vector x; idx = its first index in x"""
    _max_pool(with_shape(x, (x.size,)), y, idx, size, stride)


@opcode(811)
def max_pool_1d_backward(g: In, idx: In, dx: Out) -> None:
    """dx[idx] += g"""
    _scatter_add(g, idx, dx)


@opcode(812)
def max_pool_2d_forward(x: In, y: Out, idx: Out, size: Size, stride: Size) -> None:
    """y = the maximum of each square window of x [H,W]; idx = its first flat index in x"""
    _max_pool(with_rank(x, 2), y, idx, size, stride)


@opcode(813)
def max_pool_2d_backward(g: In, idx: In, dx: Out) -> None:
    """dx[idx] += g, flat"""
    _scatter_add(g, idx, dx)


def _avg_pool(x: Tensor, size: int, stride: int) -> Tensor:
    return F.avg_pool2d(with_rank(x, 2)[None], size, stride)[0]


@opcode(814)
def avg_pool_2d_forward(x: In, y: Out, size: Size, stride: Size) -> None:
    """y = the mean of each square window of x [H,W]"""
    y.set(_avg_pool(x, size, stride))


@opcode(815)
def avg_pool_2d_backward(g: In, dx: Out, size: Size, stride: Size) -> None:
    """dx += the gradient of AVG_POOL_2D_FORWARD"""
    dx.add(linear_vjp(lambda x: _avg_pool(x, size, stride), dx.old, g))


@opcode(816)
def global_avg_pool_forward(x: In, y: Out) -> None:
    """y [D] = the mean of the rows of x [S,D]"""
    y.set(with_rank(x, 2).mean(0))


@opcode(817)
def global_avg_pool_backward(g: In, dx: Out) -> None:
    """Each row of dx [S,D] += g / S"""
    rows, width = with_rank(dx.old, 2).shape
    dx.add(pt.broadcast_to(with_shape(g, (width,)) / rows, (rows, width)))
