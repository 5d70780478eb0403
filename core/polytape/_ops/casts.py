"""Changing a tensor's dtype, and copying."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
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
from polytape._ops.arguments import check_type
from polytape._tensor.context import recording
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.kernel import Scalar


def _astype_rule(x: Spec, *, dtype: DType) -> Spec:
    check_type(dtype, np.dtype)
    if kind(x.dtype) == "c" and kind(dtype) not in "bc":
        raise DTypeError(f"{x.dtype} cannot become {dtype} without losing a part")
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
            # Rounding twice, by way of float32, may give a half's other neighbour.
            twice = is_half(target) and dtype.itemsize >= 4 and dtype != float32
            yield op.Sample(f"to-{target}", (x,), {"dtype": target}, exact=not twice)
    yield op.Sample("ordinary", (data["odd"],), {"dtype": complex128}, smooth=True)


@op.elementwise(
    reference=_astype_reference, rule=_astype_rule, samples=_astype_samples, kinds="buifc"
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
    """`x` in another dtype. Floats that become integers are truncated and saturate; NaN is 0."""
    x, dtype = as_tensor(x), as_dtype(dtype)
    x = x if device is None or recording.get() else x.to(device)
    if x.dtype != dtype:
        return _astype.apply(x, dtype=dtype)
    return x._copy()._follow(x) if copy else x


@_astype.gradient
def _(grad: Tensor, x: Tensor, *, dtype: DType) -> Tensor:
    return grad if kind(x.dtype) == "c" else grad.real


def widened(x: Tensor) -> Tensor:
    """A half-precision tensor as float32, and any other as it is."""
    return x.astype(float32) if is_half(x.dtype) else x


def in_float32(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Makes a decomposition work in float32 on half-precision operands, and round only once."""

    @functools.wraps(function)
    def wrapper(x: Tensor, *others: Tensor, **attrs: Any) -> Tensor:
        return function(*map(widened, (x, *others)), **attrs).astype(x.dtype)

    return wrapper


@op.elementwise(reference=np.copy, kinds="buifc", rule=lambda x, /: x)
def copy(x: Scalar) -> Scalar:
    """The same elements. The compiler adds one where a value needs memory of its own."""
    return x


@op.elementwise(reference=np.copy, rule=lambda x, /: x)
def laid_out(x: Scalar) -> Scalar:
    """The same elements, which the compiler stores in this order before they are read."""
    return x


laid_out.lowering = replace(laid_out.lowering, stored=True)  # type: ignore[type-var]


@laid_out.gradient
@copy.gradient
def _(grad: Tensor, x: Tensor) -> Tensor:
    return grad
