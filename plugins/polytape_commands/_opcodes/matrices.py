"""Matrix multiplication, broadcasting and sums."""

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_commands._operands import with_rank, with_shape
from polytape_commands._registry import Flag, In, Out, SpecializedFloat, opcode


def _matmul_operand(x: Tensor, transposed: bool) -> Tensor:
    matrix = with_shape(x, (x.size, 1)) if x.ndim == 1 else with_rank(x, 2)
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
    alpha: SpecializedFloat,
    beta: SpecializedFloat,
    tensor_cores: Flag,
) -> None:
    """c = alpha * a @ b + beta * c

    The flags transpose a and b, and a vector is a column. If beta is 0, c is not read.
    `tensor_cores` is ignored: the product is always computed in full float32.
    """
    product = _scaled(_matmul_operand(a, trans_a) @ _matmul_operand(b, trans_b), alpha)
    previous = _scaled(with_shape(c.old, product.shape), beta)
    if isinstance(beta, Tensor):
        c.set(product + pt.where(beta == 0, 0, previous))
    else:
        c.set(product + previous if beta else product)


@opcode(1200)
def matmul_bias_relu_forward(x: In, w: In, bias: In, y: Out, pre: Out) -> None:
    """pre = x [M,K] @ w [K,N] + bias [N]; y = max(pre, 0)"""
    product = with_rank(x, 2, fewer=True) @ with_rank(w, 2)
    total = product + with_shape(bias, product.shape[1:])
    y.set(F.relu(total))
    pre.set(total)


@opcode(202)
def transpose(x: In, y: Out) -> None:
    """y = the transpose of the matrix x"""
    y.set(with_rank(x, 2).T)


@opcode(204)
def broadcast_add(a: In, b: In, c: Out) -> None:
    """c = a [M,N] + b

    b is read as the first of these that fits: a scalar; a row [N] or [1,N]; a column [M,1], [M] or
    [1,M].
    """
    a = with_rank(a, 2, fewer=True)
    rows, columns = a.shape
    b = with_rank(b, 2) if b.ndim > 2 else b
    if b.size == 1 or b.shape in ((columns,), (1, columns)):
        c.set(a + b.reshape(1, b.size))
    elif b.shape in ((rows, 1), (rows,), (1, rows)):
        c.set(a + b.reshape(rows, 1))
    else:
        raise pt.ShapeError(f"b of {b.shape} is not a scalar, a row or a column of {a.shape}")


@opcode(600)
def sum_reduce(x: In, out: Out) -> None:
    """out = the sum of all elements of x"""
    out.set(x.sum())


@opcode(601)
def sum_reduce_backward(g: In, dx: Out) -> None:
    """dx += the scalar g"""
    dx.add(pt.broadcast_to(with_shape(g, ()), dx.shape))


@opcode(602)
def sum_reduce_columns(x: In, out: Out) -> None:
    """out [C] = the sum of each column of x [R,C]"""
    out.set(with_rank(x, 2, fewer=True).sum(0))


@opcode(604)
def sum_reduce_rows(x: In, out: Out) -> None:
    """out [R] += the sum of each row of x [R,C]"""
    out.add(with_rank(x, 2, fewer=True).sum(1))
