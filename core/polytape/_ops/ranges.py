"""Tensors whose elements follow from their positions."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Shape, Spec, as_dtype, float32, int32, kind, widened
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._base.op import Position
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integer, as_number, check_choice, check_shape, check_type
from polytape._ops.creation import asarray, engine_of, on
from polytape._ops.logic import where
from polytape._ops.shapes import along, broadcast_to
from polytape._tensor.dispatch import as_tensor, together
from polytape._tensor.tensor import ArrayLike, Tensor


def _positions_rule(*, size: int, dtype: DType) -> Spec:
    check_shape((size,))
    check_type(dtype, np.dtype)
    spec = Spec((size,), dtype)
    op.check_kinds("uif", spec)
    if kind(dtype) != "f" and size - 1 > np.iinfo(dtype).max:
        raise ShapeError(f"{dtype} cannot count to {size}")
    return spec


def _positions_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    return (op.Sample(str(n), (), {"size": n, "dtype": dtype}, exact=True) for n in (101, 1, 0))


positions = op.Op(
    "positions",
    _positions_rule,
    lambda *, size, dtype: np.arange(size).astype(dtype),
    Position(lambda flat, **_: k.scalar(flat)),
    _positions_samples,
    "uif",
)


def coordinate(shape: Shape, axis: int, beside: Tensor | None = None) -> Tensor:
    """Each element's position on one axis, as int32. It broadcasts to the shape."""
    with on(None if beside is None else engine_of(beside)):
        return along(positions.apply(size=shape[axis], dtype=int32), axis % len(shape), len(shape))


def _numbers(name: str, *given: Any) -> list[Any]:
    numbers = [as_number(x, f"{name}: each end and step") for x in given]
    if not all(math.isfinite(abs(x)) for x in numbers):
        raise ArgumentError(f"{name} takes finite numbers, and got {given}")
    return numbers


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: Engine | None = None,
) -> Tensor:
    """Evenly spaced numbers from `start` up to, and without, `stop`."""
    start, stop, step = _numbers("arange", *((0, start) if stop is None else (start, stop)), step)
    if step == 0:
        raise ArgumentError("arange: the step cannot be 0")
    whole = all(isinstance(number, int) for number in (start, stop, step))
    dtype = (int32 if whole else float32) if dtype is None else as_dtype(dtype)
    size = max(-((start - stop) // step) if whole else math.ceil((stop - start) / step), 0)
    if kind(dtype) in "ui" and size:
        bounds, last = np.iinfo(dtype), start + (size - 1) * step
        if min(start, last) < bounds.min or max(start, last) > bounds.max:
            raise DTypeError(f"arange: {dtype} cannot hold the numbers from {start} to {last}")
    with on(device):
        if kind(dtype) not in "uif" or (kind(dtype) != "f" and not whole) or size < 2:
            return asarray((start + np.arange(size) * step).astype(dtype))
        counted = positions.apply(size=size, dtype=widened(dtype))
    if kind(dtype) != "f":  # What wraps on the way comes back.
        step = np.array(step % 2**64, np.uint64).astype(counted.dtype).item()
    return (counted if (start, step) == (0, 1) else counted * step + start).astype(
        dtype, copy=False
    )


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Any = None,
    device: Engine | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers from `start` to `stop`. They are worked out on the host."""
    start, stop = _numbers("linspace", start, stop)
    numbers = np.linspace(start, stop, as_integer(num, "linspace: num", 0), endpoint=endpoint)
    if dtype is None:
        dtype = complex if numbers.dtype.kind == "c" else float
    whole = kind(as_dtype(dtype)) in "ui"
    return asarray(np.floor(numbers) if whole else numbers, dtype=dtype, device=device)


def _diagonal(shape: Shape, beside: Tensor | None = None) -> Tensor:
    """The number of the diagonal that each element of a matrix is on."""
    return coordinate(shape, -1, beside) - coordinate(shape, -2, beside)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: Engine | None = None,
) -> Tensor:
    """A matrix with ones on the diagonal `k`, by default float32."""
    shape = tuple(
        as_integer(n, "eye: a size", 0) for n in (n_rows, n_rows if n_cols is None else n_cols)
    )
    with on(device):
        return (_diagonal(shape) == as_integer(k, "eye: k")).astype(
            float32 if dtype is None else dtype
        )


def _triangle(x: ArrayLike, k: int, sign: int, name: str) -> Tensor:
    x, k = as_tensor(x), as_integer(k, f"{name}: k")
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, and got {x.shape}")
    diagonal = _diagonal(x.shape, x)
    return where(diagonal >= k if sign > 0 else diagonal <= k, x, False)


def tril(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros above its diagonal `k`."""
    return _triangle(x, k, -1, "tril")


def triu(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Each matrix with zeros below its diagonal `k`."""
    return _triangle(x, k, 1, "triu")


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Each vector, repeated over a grid. With `"xy"`, the first two axes are swapped."""
    check_choice(indexing, ("xy", "ij"), "meshgrid: indexing")
    vectors, axes = together(*arrays), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast_to(along(x, axis, len(axes)), shape)
        for x, axis in zip(vectors, axes, strict=True)
    )
