"""Matmul, and the linear layer for plain and quantized weights."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, float32, is_half, kind
from polytape._base.errors import ShapeError
from polytape._base.op import Contraction
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.linalg import quantized
from polytape._ops.overflow import with_overflow_check
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor

_CASES: dict[str, tuple[Shape, Shape]] = {
    "aligned": ((36, 72), (72, 40)),
    "odd": ((19, 67), (67, 35)),
    "batched": ((2, 1, 9, 12), (3, 12, 16)),
    "row": ((1, 260), (260, 24)),
    "column": ((33, 129), (129, 1)),
    "deep": ((8, 1100), (1100, 12)),
    "outer": ((5, 1), (1, 6)),
    "no-terms": ((2, 0), (0, 2)),
    "no-rows": ((0, 3), (3, 2)),
}


def _infer_matmul(a: Spec, b: Spec) -> Spec:
    if len(a.shape) < 2 or len(b.shape) < 2:
        raise ShapeError(f"{a.shape} @ {b.shape}: each operand needs at least two axes")
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"{a.shape} @ {b.shape}: the inner sizes {a.shape[-1]} and {b.shape[-2]} differ"
        )
    batch = op.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return Spec((*batch, a.shape[-2], b.shape[-1]), op.check_kinds("uifc", a, b))


def _matmul_reference(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a.astype(float32) @ b.astype(float32) if is_half(a.dtype) else a @ b


def _matmul_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for name, shapes in _CASES.items():
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes)
        yield op.Sample(name, operands, terms=shapes[0][-1], smooth=True)
    if kind(dtype) == "f":  # The zeros that pad a tile must not turn an infinity into NaN.
        a, b = (np.ones(shape, dtype) for shape in _CASES["odd"])
        a[-1, -1], b[-1, 0], a[3, 5] = np.inf, np.inf, np.nan
        yield op.Sample("special", (a, b), terms=a.shape[-1])


_matmul = op.Op("matmul", _infer_matmul, _matmul_reference, Contraction(), _matmul_samples, "uifc")


def _checked_matmul(a: Tensor, b: Tensor) -> Tensor:
    return with_overflow_check("matmul", a.shape[-1] if a.ndim else 0, _matmul.apply, a, b)


@_matmul.function
@casts_to_half
def matmul(x1: ArrayLike, x2: ArrayLike, /) -> Tensor:
    """Return the matrix product `x1 @ x2`.

    The last two axes are the matrices, and the leading axes broadcast. A vector is treated as a row
    on the left and as a column on the right, and that axis is removed from the result. float16 and
    bfloat16 accumulate in float32.

    Raises:
        DTypeError: An integer result overflows. The engine's next read raises it. The check
            computes the matmul twice more in float32, and also fails if terms cancel that are too
            large for that estimate to be trusted.

    Example:
        >>> pt.matmul([[1.0, 2.0], [3.0, 4.0]], [1.0, 1.0]).tolist()
        [3.0, 7.0]
    """
    a, b = as_tensors(*promoted(x1, x2))
    if a.ndim and b.ndim and a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        sizes = f"{a.shape[-1]} and {b.shape[-min(b.ndim, 2)]}"
        raise ShapeError(f"matmul: {a.shape} @ {b.shape}: the inner sizes {sizes} differ")
    if a.ndim and b.ndim == 1:
        return matmul(a, b.reshape(b.size, 1)).reshape(a.shape[:-1])
    if a.ndim == 1 and b.ndim:
        return matmul(a.reshape(1, a.size), b).reshape(*b.shape[:-2], b.shape[-1])
    if a.ndim > 2 and b.ndim == 2:  # Fold the batch into M, so that the VJP needs no batch sum.
        rows = a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
        return _checked_matmul(rows, b).reshape(*a.shape[:-1], b.shape[-1])
    return _checked_matmul(a, b)


@_matmul.gradient
def _matmul_vjp(grad: Tensor, a: Tensor, b: Tensor) -> Any:
    return lambda: grad @ b.mT, lambda: a.mT @ grad


def _infer_linear(x: Spec, weight: Spec, bias: Spec | None = None, /) -> Spec:
    if len(weight.shape) != 2 or x.shape[-1:] != weight.shape[1:]:
        raise ShapeError(
            f"the input {x.shape} and the weight {weight.shape} must be (..., in_features) "
            "and (out_features, in_features)"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ShapeError(
            f"a weight of {weight.shape} needs a bias of {weight.shape[:1]}, not {bias.shape}"
        )
    dtype = op.check_kinds("uifc", *(spec for spec in (x, weight, bias) if spec is not None))
    return Spec((*x.shape[:-1], weight.shape[0]), dtype)


def _linear_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    cases: dict[str, tuple[Shape, ...]] = {
        "bias": ((24, 40), (20, 40), (20,)),
        "batched": ((2, 7, 13), (9, 13)),
    }
    for name, shapes in cases.items():
        operands = tuple(op.random_array(rng, shape, dtype) for shape in shapes)
        yield op.Sample(name, operands, terms=shapes[1][1], smooth=True)


@op.composite(
    rule=_infer_linear,
    reference=lambda x, weight, bias=0: _matmul_reference(x, weight.T) + bias,
    samples=_linear_samples,
)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight.T if bias is None else x @ weight.T + bias


def _infer_quantized(x: Spec, *parts: Spec, **attrs: Any) -> Spec:
    return _infer_linear(x, quantized.dequantize_rule(*parts, **attrs, dtype=x.dtype))


def _quantized_reference(x: np.ndarray, *parts: np.ndarray, **attrs: Any) -> np.ndarray:
    weight = quantized.dequantize_reference(*parts, **attrs, dtype=x.dtype)
    return _matmul_reference(x, weight.astype(x.dtype, copy=False).T)


def _quantized_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    for rows, outputs, columns in ((1, 24, 128), (9, 20, 43)):
        for parts, attrs in quantized.weight_samples(rng, outputs, columns):
            x = op.random_array(rng, (rows, columns), dtype)
            name = f"{attrs['format']}-{rows}"
            yield op.Sample(name, (x, *parts), attrs, terms=columns, smooth=rows > 1)


@op.composite(rule=_infer_quantized, reference=_quantized_reference, samples=_quantized_samples)
def quantized_linear(x: Tensor, *parts: Tensor, **attrs: Any) -> Tensor:
    """Dequantize and multiply in one op, so that even eager mode never stores the full weight."""
    # For a GEMV, rounding float16 weights to another 16-bit type would only cost time.
    wide = upcast_half(x) if x.size == x.shape[-1] and len(parts) == 1 else x
    return (wide @ quantized.dequantize.apply(*parts, **attrs, dtype=wide.dtype).T).astype(x.dtype)


@_linear.function
@casts_to_half
def linear(input: ArrayLike, weight: quantized.Weight, bias: ArrayLike | None = None) -> Tensor:
    """Return `input @ weight.T + bias`.

    Args:
        input: A tensor of shape `(..., in_features)`.
        weight: A tensor or a quantized weight of shape `(out_features, in_features)`.
        bias: An optional tensor of shape `(out_features,)`.

    Example:
        >>> nn.functional.linear([1.0, 2.0], [[1.0, 1.0], [0.0, 1.0]], [10.0, 20.0]).tolist()
        [13.0, 22.0]
    """
    biases = [] if bias is None else [bias]
    if not isinstance(weight, quantized.Quantized):
        operands = promoted(input, weight, *biases)
        if kind(operands[0].dtype) not in "ui":
            return _linear.apply(*operands)
        terms = math.prod(operands[0].shape[-1:]) + 1
        return with_overflow_check("linear", terms, _linear.apply, *as_tensors(*operands))
    x, *addends = quantized.promote_for_weight(weight, input, *biases)
    _linear.infer([x.spec, Spec(weight.shape, x.dtype), *(b.spec for b in addends)], {})
    return sum(
        addends, quantized_linear.apply(x, *weight.parts(), **quantized.weight_attrs(weight))
    )


@_linear.gradient
def _linear_vjp(grad: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> Any:
    rows = math.prod(x.shape[:-1])
    flat_grad, flat_x = grad.reshape(rows, weight.shape[0]), x.reshape(rows, weight.shape[1])
    return lambda: grad @ weight, lambda: flat_grad.T @ flat_x, *[flat_grad for _ in bias]
