"""Pooling of one vector or one plane."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import (
    Target,
    as_indices,
    check_countable,
    pulled_back,
    ranked,
    shaped,
)
from polytape_commands._table import In, Out, Size, opcode


def _keep_largest(x: Tensor, y: Target, idx: Target, size: int, stride: int) -> None:
    check_countable(x.size)
    pool = (F.max_pool1d, F.max_pool2d)[x.ndim - 1]
    largest, places = pool(x[None], size, stride, return_indices=True)
    y.set(largest[0])
    idx.set(places[0].astype(pt.float32))


def _add_at(g: Tensor, idx: Tensor, dx: Target) -> None:
    places = as_indices(shaped(idx, g.shape), size := dx.old.size).reshape(g.size)
    total = pt.scatter_add(dx.old.reshape(size), places, g.reshape(g.size), mode="drop")
    dx.set(total.reshape(dx.shape))


@opcode(810)
def max_pool_1d_forward(x: In, y: Out, idx: Out, size: Size, stride: Size) -> None:
    """y = the largest of each window of the vector x; idx = where in x the first such is"""
    _keep_largest(shaped(x, (x.size,)), y, idx, size, stride)


@opcode(811)
def max_pool_1d_backward(g: In, idx: In, dx: Out) -> None:
    """dx[idx] += g"""
    _add_at(g, idx, dx)


@opcode(812)
def max_pool_2d_forward(x: In, y: Out, idx: Out, size: Size, stride: Size) -> None:
    """y = the largest of each square of x [H,W]; idx = where in the flat x the first such is"""
    _keep_largest(ranked(x, 2), y, idx, size, stride)


@opcode(813)
def max_pool_2d_backward(g: In, idx: In, dx: Out) -> None:
    """dx[idx] += g, flat"""
    _add_at(g, idx, dx)


def _means(x: Tensor, size: int, stride: int) -> Tensor:
    return F.avg_pool2d(ranked(x, 2)[None], size, stride)[0]


@opcode(814)
def avg_pool_2d_forward(x: In, y: Out, size: Size, stride: Size) -> None:
    """y = the mean of each square of x [H,W]"""
    y.set(_means(x, size, stride))


@opcode(815)
def avg_pool_2d_backward(g: In, dx: Out, size: Size, stride: Size) -> None:
    """dx += its gradient"""
    dx.add(pulled_back(lambda x: _means(x, size, stride), dx.old, g))


@opcode(816)
def global_avg_pool_forward(x: In, y: Out) -> None:
    """y [D] = the mean of the rows of x [S,D]"""
    y.set(ranked(x, 2).mean(0))


@opcode(817)
def global_avg_pool_backward(g: In, dx: Out) -> None:
    """Each row of dx [S,D] += g / S"""
    rows, width = ranked(dx.old, 2).shape
    dx.add(pt.broadcast_to(shaped(g, (width,)) / rows, (rows, width)))
