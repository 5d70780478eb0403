"""Tensors whose elements are computed from their indices: ranges, grids and triangular masks."""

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
from polytape._base.symbolic.bounds import identical, maximum
from polytape._base.symbolic.sizes import is_static, plain
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integer, as_number, check_choice, check_shape, check_type
from polytape._ops.creation import asarray, engine_of, on_device
from polytape._ops.elementwise.comparison import where
from polytape._ops.shape.views import along_axis, broadcast_to
from polytape._tensor.dispatch import as_tensor, as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor


def _infer_positions(*, size: int, dtype: DType) -> Spec:
    check_shape((size,))
    check_type(dtype, np.dtype)
    spec = Spec((size,), dtype)
    op.check_kinds("uif", spec)
    if kind(dtype) != "f" and size - 1 > np.iinfo(dtype).max:
        raise ShapeError(f"{dtype} cannot hold {size} indices")
    return spec


def _positions_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    return (op.Sample(str(n), (), {"size": n, "dtype": dtype}, exact=True) for n in (101, 1, 0))


positions = op.Op(
    "positions",
    _infer_positions,
    lambda *, size, dtype: np.arange(size).astype(dtype),
    Position(lambda flat, **_: k.scalar(flat)),
    _positions_samples,
    "uif",
)


def iota(shape: Shape, axis: int, like: Tensor | None = None) -> Tensor:
    """Return the int32 indices along one axis, in a shape that broadcasts to `shape`.

    The result is on the engine of `like`, or else on the current one.
    """
    with on_device(None if like is None else engine_of(like)):
        return along_axis(
            positions.apply(size=shape[axis], dtype=int32), axis % len(shape), len(shape)
        )


def _is_integer_scalar(x: object) -> bool:
    return isinstance(x, Tensor) and not x.ndim and kind(x.dtype) in "ui"


def _numbers(name: str, *given: Any) -> list[Any]:
    what = f"{name}: each end and step"
    numbers = [x.item() if _is_integer_scalar(x) else as_number(x, what) for x in given]
    if not all(isinstance(x, int) or math.isfinite(abs(x)) for x in numbers):
        raise ArgumentError(f"{name} needs finite numbers, not {given}")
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
    """Return evenly spaced numbers from `start` up to, but not including, `stop`.

    Args:
        start: The first number. If `stop` is omitted, this is the end, and the range starts at 0.
        stop: The end of the range.
        step: The difference between consecutive numbers.
        dtype: By default int32 if all three numbers are integers, and float32 otherwise.
        device: The engine of the result, by default the current one.

    Example:
        >>> pt.arange(1, 10, 3).tolist()
        [1, 4, 7]
    """
    start, stop, step = _numbers("arange", *((0, start) if stop is None else (start, stop)), step)
    step = plain(step)
    if step == 0:
        raise ArgumentError("arange: the step cannot be 0")
    is_integer = all(isinstance(number, int) for number in (start, stop, step))
    dtype = (int32 if is_integer else float32) if dtype is None else as_dtype(dtype)
    start, stop = (start, stop) if is_integer else plain((start, stop))
    size = -((start - stop) // step) if is_integer else math.ceil((stop - start) / step)
    size = maximum(size, 0)
    is_dynamic = not is_static((start, size))
    # With dynamic sizes, `positions` checks the usual case for each size, and no guard is needed.
    is_checked = is_dynamic and identical((start, step), (0, 1)) and dtype == widened(dtype)
    if kind(dtype) in "ui" and not identical(size, 0) and not is_checked:
        bounds, last = np.iinfo(dtype), start + maximum(size - 1, 0) * step
        if any(end < bounds.min or end > bounds.max for end in (start, last)):
            raise DTypeError(f"arange: {dtype} cannot hold the numbers from {start} to {last}")
    with on_device(device):
        is_short = not is_dynamic and size < 2
        if kind(dtype) not in "uif" or (kind(dtype) != "f" and not is_integer) or is_short:
            start, size = plain((start, size))
            return asarray((start + np.arange(size) * step).astype(dtype))
        steps = positions.apply(size=size, dtype=widened(dtype))
    if kind(dtype) != "f":  # Modular arithmetic is exact here, because every result is in range.
        step = np.array(step % 2**64, np.uint64).astype(steps.dtype).item()
    return (steps if identical((start, step), (0, 1)) else steps * step + start).astype(
        dtype, copy=False
    )


def _infer_linspace(*, start: float, stop: float, size: int, endpoint: bool, dtype: DType) -> Spec:
    check_shape((size,))
    for attribute, types in ((start, float), (stop, float), (endpoint, bool), (dtype, np.dtype)):
        check_type(attribute, types)
    return Spec((size,), dtype)


@op.table(
    rule=_infer_linspace,
    cases=[{"start": 1.0, "stop": 9.5, "size": 7, "endpoint": True, "dtype": None}],
    kinds="if",
)
def _linspace(*, start: Any, stop: Any, size: int, endpoint: bool, dtype: DType) -> np.ndarray:
    numbers = np.linspace(start, stop, size, endpoint=endpoint)
    return np.floor(numbers) if kind(dtype) in "ui" else numbers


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
    """Return `num` evenly spaced numbers from `start` to `stop`, computed on the host.

    Args:
        start: The first number.
        stop: The last number, if `endpoint` is true.
        num: How many numbers to return.
        dtype: By default float32 or complex64. For an integer dtype the numbers are rounded down.
        device: The engine of the result, by default the current one.
        endpoint: Whether `stop` is included.

    Example:
        >>> pt.linspace(0, 1, 3).tolist()
        [0.0, 0.5, 1.0]
    """
    start, stop = _numbers("linspace", start, stop)
    is_complex = isinstance(start + stop, complex)
    dtype = as_dtype((complex if is_complex else float) if dtype is None else dtype)
    attrs = {
        "size": as_integer(num, "linspace: num", 0),
        "endpoint": bool(endpoint),
        "dtype": dtype,
    }
    if is_complex or is_static((start, stop, attrs)):
        numbers = _linspace.reference(**plain({"start": start, "stop": stop, **attrs}))
        return asarray(numbers, dtype=dtype, device=device)
    return _linspace(start=start * 1.0, stop=stop * 1.0, **attrs)


def _diagonal(shape: Shape, like: Tensor | None = None) -> Tensor:
    """Return column minus row for each element of a matrix, which numbers the diagonals."""
    return iota(shape, -1, like) - iota(shape, -2, like)


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Any = None,
    device: Engine | None = None,
) -> Tensor:
    """Return a matrix with ones on one diagonal and zeros elsewhere.

    Args:
        n_rows: The number of rows.
        n_cols: The number of columns, by default `n_rows`.
        k: The diagonal: 0 is the main one, and positive numbers are above it.
        dtype: The dtype of the result, by default float32.
        device: The engine of the result, by default the current one.
    """
    shape = tuple(
        as_integer(n, "eye: a size", 0) for n in (n_rows, n_rows if n_cols is None else n_cols)
    )
    with on_device(device):
        return (_diagonal(shape) == as_integer(k, "eye: k")).astype(
            float32 if dtype is None else dtype
        )


def _triangle(x: ArrayLike, k: int, sign: int, name: str) -> Tensor:
    x, k = as_tensor(x), as_integer(k, f"{name}: k")
    if x.ndim < 2:
        raise ShapeError(f"{name} needs two axes or more, but the shape is {x.shape}")
    diagonal = _diagonal(x.shape, x)
    return where(diagonal >= k if sign > 0 else diagonal <= k, x, False)


def tril(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Zero the elements above diagonal `k` of each matrix. Positive `k` is above the main one."""
    return _triangle(x, k, -1, "tril")


def triu(x: ArrayLike, /, *, k: int = 0) -> Tensor:
    """Zero the elements below diagonal `k` of each matrix. Positive `k` is above the main one."""
    return _triangle(x, k, 1, "triu")


def meshgrid(*arrays: ArrayLike, indexing: str = "xy") -> tuple[Tensor, ...]:
    """Return coordinate grids from coordinate vectors, one grid for each vector.

    Args:
        *arrays: The coordinates along each axis.
        indexing: `"ij"` for matrix indexing, or `"xy"` to swap the first two axes of each grid.
    """
    check_choice(indexing, ("xy", "ij"), "meshgrid: indexing")
    vectors, axes = as_tensors(*arrays), list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = [vectors[axis].size for axis in axes]
    return tuple(
        broadcast_to(along_axis(x, axis, len(axes)), shape)
        for x, axis in zip(vectors, axes, strict=True)
    )
