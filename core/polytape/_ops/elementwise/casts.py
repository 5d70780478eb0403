"""Dtype conversions and copies."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import (
    NAMES,
    DType,
    Spec,
    as_dtype,
    complex128,
    float32,
    is_half,
    kind,
    named,
)
from polytape._base.errors import DTypeError
from polytape._base.op import Elementwise
from polytape._ops.arguments import check_type
from polytape._tensor.context import recording
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor, clone
from polytape.kernel import Scalar


def _infer_astype(x: Spec, *, dtype: DType) -> Spec:
    check_type(dtype, np.dtype)
    if kind(x.dtype) == "c" and kind(dtype) not in "bc":
        raise DTypeError(
            f"{x.dtype} cannot become {dtype} without losing its imaginary part: use real or abs"
        )
    return Spec(x.shape, dtype)


def _astype_reference(x: np.ndarray, *, dtype: DType) -> np.ndarray:
    if kind(x.dtype) != "f" or kind(dtype) not in "ui":
        return x.astype(dtype)
    x, bounds = x.astype(np.float64), np.iinfo(dtype)
    inside = np.where((x > bounds.min) & (x < float(bounds.max + 1)), x, 0).astype(dtype)
    top, bottom = np.array(bounds.max, dtype), np.array(bounds.min, dtype)
    return np.where(x >= float(bounds.max + 1), top, np.where(x <= bounds.min, bottom, inside))


def _astype_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    data = {sample.name: sample.operands[0] for sample in op.elementwise_samples()(rng, dtype)}
    x = np.concatenate([data["special"], data.get("wide", data["special"])[:200]])
    for target in map(named, NAMES):
        if kind(dtype) != "c" or kind(target) in "bc":
            # Kernels convert to fp16 and bf16 through float32, and double rounding can differ.
            rounds_twice = is_half(target) and dtype.itemsize >= 4 and dtype != float32
            yield op.Sample(f"to-{target}", (x,), {"dtype": target}, exact=not rounds_twice)
    yield op.Sample("ordinary", (data["odd"],), {"dtype": complex128}, smooth=True)


@op.elementwise(
    reference=_astype_reference, rule=_infer_astype, samples=_astype_samples, kinds="buifc"
)
def _astype(x: Scalar, *, dtype: DType) -> Scalar:
    if kind(x.dtype) != "f" or kind(dtype) not in "ui":
        return x.astype(dtype)
    bounds = np.iinfo(dtype)
    low, high = float(bounds.min), float(bounds.max + 1)
    inside = k.where((x > low) & (x < high), x, 0).astype(dtype)
    return k.where(x >= high, bounds.max, k.where(x <= low, bounds.min, inside))


@_astype.function
def astype(x: ArrayLike, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Tensor:
    """Convert a tensor to another dtype.

    A float that becomes an integer is truncated toward zero and saturates at the ends of the range.
    NaN becomes 0.

    Args:
        x: The tensor to convert.
        dtype: The dtype of the result.
        copy: With False, return `x` itself if it already has this dtype and device.
        device: The engine of the result, by default that of `x`.

    Raises:
        DTypeError: A complex tensor is converted to a real dtype other than bool.

    Example:
        >>> pt.astype([1.9, -1.9, 300.0], pt.int8).tolist()
        [1, -1, 127]
    """
    x, dtype = as_tensor(x), as_dtype(dtype)
    x = x if device is None or recording.get() else x.to(device)
    if x.dtype != dtype:
        return _astype.apply(x, dtype=dtype)
    return clone(x) if copy else x


@_astype.gradient
def _astype_vjp(grad: Tensor, x: Tensor, *, dtype: DType) -> Tensor:
    return grad if kind(x.dtype) == "c" else grad.real


def upcast_half(x: Tensor) -> Tensor:
    """Convert an fp16 or bf16 tensor to float32. Other tensors are returned unchanged."""
    return x.astype(float32) if is_half(x.dtype) else x


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wrap a decomposition to compute in float32 for fp16 and bf16, and round only the result."""

    @functools.wraps(function)
    def wrapper(x: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
        return function(*map(upcast_half, (x, *others)), **attrs).astype(x.dtype)

    return wrapper


@op.elementwise(reference=np.copy, kinds="buifc", rule=lambda x, /: x)
def copy(x: Scalar) -> Scalar:
    """The identity. The compiler inserts it where a value needs a buffer of its own."""
    return x


# The identity, whose result is always stored. It fixes the memory layout that its consumers read.
laid_out = op.Op(
    "laid_out",
    rule=lambda x, /: x,
    reference=np.copy,
    lowering=Elementwise(lambda x: x, stored=True),
    samples=op.elementwise_samples(),
)


@laid_out.gradient
@copy.gradient
def _laid_out_and_copy_vjp(grad: Tensor, x: Tensor) -> Tensor:
    return grad
