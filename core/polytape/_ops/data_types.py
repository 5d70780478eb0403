"""The array API's inspection functions for dtypes and devices."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytape._base import dtypes
from polytape._base.dtypes import MAX_RANK, DType, as_dtype, complex64, float32, int32
from polytape._base.errors import ArgumentError, DTypeError
from polytape._engine.engine import Engine, current_engine, open_engines
from polytape._kernel.legalize import EMULATED_DTYPES
from polytape._tensor.number import Number
from polytape._tensor.tensor import PYTHON_NUMBERS, Tensor

_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "ui",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "uifc",
}


@dataclass(frozen=True)
class FloatInfo:
    """The range and precision of a floating-point dtype, as Python numbers."""

    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


def _dtype_of(given: Any) -> DType:
    return as_dtype(given.dtype if isinstance(given, Tensor | np.ndarray | np.generic) else given)


def finfo(type: Any, /) -> FloatInfo:
    """Return the range and precision of a floating-point dtype or tensor.

    For a complex dtype, the result describes its real and imaginary parts.

    Example:
        >>> pt.finfo(pt.float16).max
        65504.0
    """
    dtype = dtypes.real_dtype(_dtype_of(type))
    if dtypes.kind(dtype) != "f":
        raise DTypeError(f"finfo takes a floating-point dtype, not {dtype}")
    info = dtypes.finfo(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo(info.bits, *limits, dtype)  # type: ignore[call-arg, arg-type]


def iinfo(type: Any, /) -> np.iinfo:
    """Return the range of an integer dtype or tensor, as `bits`, `min`, `max` and `dtype`."""
    dtype = _dtype_of(type)
    if dtypes.kind(dtype) not in "ui":
        raise DTypeError(f"iinfo takes an integer dtype, not {dtype}")
    return np.iinfo(dtype)


def result_type(*arrays_and_dtypes: Any) -> DType:
    """Return the dtype to which the given tensors, dtypes and Python numbers are promoted.

    Example:
        >>> pt.result_type(pt.int8, pt.uint8).name
        'int16'
    """
    if not arrays_and_dtypes:
        raise ArgumentError("result_type needs a tensor or a dtype")
    given = [x.value if type(x) is Number else x for x in arrays_and_dtypes]
    numbers = [x for x in given if type(x) in PYTHON_NUMBERS]
    others = [_dtype_of(x) for x in given if type(x) not in PYTHON_NUMBERS]
    return dtypes.common(others, numbers)


def can_cast(from_: Any, to: Any, /) -> bool:
    """Return whether type promotion converts the dtype or tensor `from_` to the dtype `to`.

    It is false between categories: bool, integers, and real or complex floats.
    """
    source, target = _dtype_of(from_), as_dtype(to)
    with contextlib.suppress(DTypeError):
        related = any({dtypes.kind(source), dtypes.kind(target)} <= {*f} for f in ("b", "ui", "fc"))
        return related and dtypes.promote(source, target) == target
    return False


def isdtype(dtype: Any, kind: Any) -> bool:
    """Return whether a dtype is of the given kind.

    Args:
        dtype: The dtype to test.
        kind: A dtype, one of the names `"bool"`, `"signed integer"`, `"unsigned integer"`,
            `"integral"`, `"real floating"`, `"complex floating"` and `"numeric"`, or a tuple of
            these.
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return as_dtype(dtype) == as_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"{kind!r} is not a kind of dtype; use one of: {', '.join(_KINDS)}")
    return dtypes.kind(as_dtype(dtype)) in _KINDS[kind]


class _NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        """Return which optional features of the standard are supported."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Engine:
        """Return the current engine."""
        return current_engine()

    def devices(self) -> tuple[Engine, ...]:
        """Return the open engines, with the current one first."""
        return tuple(dict.fromkeys((current_engine(), *open_engines())))

    def default_dtypes(self, *, device: Engine | None = None) -> dict[str, DType]:
        """Return the default dtypes, which are the same on every device."""
        floats = {"real floating": float32, "complex floating": complex64}
        return {**floats, "integral": int32, "indexing": int32}

    def dtypes(self, *, device: Engine | None = None, kind: Any = None) -> dict[str, DType]:
        """Return the standard's dtypes that the device's kernels support."""
        native = (device or current_engine()).limits.dtypes
        known = (native | EMULATED_DTYPES) - {"float16", "bfloat16"}
        by_name = {name: dtypes.named(name) for name in dtypes.NAMES if name in known}
        return {name: d for name, d in by_name.items() if kind is None or isdtype(d, kind)}


def __array_namespace_info__() -> _NamespaceInfo:
    """Return the array API's inspection object, which lists capabilities, devices and dtypes."""
    return _NamespaceInfo()
