"""Matrix products, broadcasts and sums."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import ranked, shaped
from polytape_commands._table import Factor, Flag, In, Out, opcode


def _factor(x: Tensor, transposed: bool) -> Tensor:
    matrix = shaped(x, (x.size, 1)) if x.ndim == 1 else ranked(x, 2)
    return matrix.T if transposed else matrix


def _scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    return x * factor if isinstance(factor, Tensor) or factor != 1 else x


@opcode(200)
def matmul(
    a: In,
    b: In,
    c: Out,
    trans_a: Flag,
    trans_b: Flag,
    alpha: Factor,
    beta: Factor,
    tensor_cores: Flag,
) -> None:
    """c = alpha * a @ b + beta * c

    a and b are transposed by their flags, and a vector is a column. If beta is 0, c is not read.
    """
    product = _scaled(_factor(a, trans_a) @ _factor(b, trans_b), alpha)
    kept = _scaled(shaped(c.old, product.shape), beta)
    if isinstance(beta, Tensor):
        c.set(product + pt.where(beta == 0, 0, kept))
    else:
        c.set(product + kept if beta else product)


@opcode(1200)
def matmul_bias_relu_forward(x: In, w: In, bias: In, y: Out, pre: Out) -> None:
    """pre = x [M,K] @ w [K,N] + bias [N]; y = max(pre, 0)"""
    product = ranked(x, 2, fewer=True) @ ranked(w, 2)
    total = product + shaped(bias, product.shape[1:])
    y.set(F.relu(total))
    pre.set(total)


@opcode(202)
def transpose(x: In, y: Out) -> None:
    """y = the transpose of the matrix x"""
    y.set(ranked(x, 2).T)


@opcode(204)
def broadcast_add(a: In, b: In, c: Out) -> None:
    """c = a [M,N] + b

    b is the first of these that fits: one number; a row [N] or [1,N]; a column [M,1], [M] or [1,M].
    """
    rows, columns = (a := ranked(a, 2, fewer=True)).shape
    b = ranked(b, 2) if b.ndim > 2 else b
    if b.size == 1 or b.shape in ((columns,), (1, columns)):
        c.set(a + b.reshape(1, b.size))
    elif b.shape in ((rows, 1), (rows,), (1, rows)):
        c.set(a + b.reshape(rows, 1))
    else:
        raise pt.ShapeError(f"b of {b.shape} is not one number, a row or a column of {a.shape}")


@opcode(600)
def sum_reduce(x: In, out: Out) -> None:
    """out = the sum of all of x"""
    out.set(x.sum())


@opcode(601)
def sum_reduce_backward(g: In, dx: Out) -> None:
    """dx += the number g"""
    dx.add(pt.broadcast_to(shaped(g, ()), dx.shape))


@opcode(602)
def sum_reduce_columns(x: In, out: Out) -> None:
    """out [C] = the sum of each column of x [R,C]"""
    out.set(ranked(x, 2, fewer=True).sum(0))


@opcode(604)
def sum_reduce_rows(x: In, out: Out) -> None:
    """out [R] += the sum of each row of x [R,C]"""
    out.add(ranked(x, 2, fewer=True).sum(1))
