"""Matrix multiplication and Einsum."""

from __future__ import annotations

import polytape as pt
from polytape import Tensor
from polytape_onnx._ops.common import check_broadcasts, is_integer, upcast
from polytape_onnx._registry import converts


@converts("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


@converts("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise pt.ShapeError(f"B must be a matrix, not {b.shape}")
    # Without factors, this is a linear layer, whose half-precision operands suit the matrix units.
    widen = upcast if (alpha, beta) != (1, 1) else lambda x: x
    left, right = widen(a), widen(b)
    y = _scaled(
        (left.mT if transA and a.ndim > 1 else left) @ (right.T if transB else right), alpha
    )
    if c is not None and beta:
        y = y + _scaled(widen(check_broadcasts(c, y.shape, "C")), beta)
    return y.astype(a.dtype, copy=False)


def _scaled(x: Tensor, factor: float) -> Tensor:
    if is_integer(x) and not factor.is_integer():
        raise pt.UnsupportedError(f"a factor of {factor} is not supported for {x.dtype}")
    return x if factor == 1 else x * (int(factor) if is_integer(x) else factor)


@converts("Einsum")
def einsum(*xs: Tensor, equation: str) -> Tensor:
    return pt.einsum(equation.replace(" ", ""), *xs).astype(xs[0].dtype)
