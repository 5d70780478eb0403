"""The dtypes, which are NumPy's own objects, with type promotion and conversion to arrays."""

from __future__ import annotations

import array
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from polytape._base.errors import DTypeError, ShapeError

DType = np.dtype
Shape = tuple[int, ...]
MAX_RANK = 32

bool_ = np.dtype("bool")
int8, int16, int32, int64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
complex64, complex128 = np.dtype("complex64"), np.dtype("complex128")

NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
)
_PYTHON_DEFAULTS: dict[Any, DType] = {bool: bool_, int: int32, float: float32, complex: complex64}
_NUMPY_DTYPES = {np.dtype(name): np.dtype(name) for name in NAMES if name != "bfloat16"}
_KIND_ORDER = {"b": 0, "u": 1, "i": 1, "f": 2, "c": 3}


class Spec(NamedTuple):
    """The type of a tensor: its shape and its dtype."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The total size of the elements, in bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype.name}[{', '.join(map(str, self.shape))}]"


@functools.cache
def named(name: str) -> DType:
    """Return the dtype for one of `NAMES`."""
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # Importing this takes several times as long as importing NumPy.

    return np.dtype(ml_dtypes.bfloat16)


@functools.cache
def _native(dtype: DType) -> DType:
    if dtype.name not in NAMES:
        raise TypeError
    return named(dtype.name)


def as_dtype(given: Any) -> DType:
    """Return the native-endian dtype for a name, a NumPy type or a Python type."""
    if isinstance(given, type) and given in _PYTHON_DEFAULTS:
        return _PYTHON_DEFAULTS[given]
    try:
        return (
            named(given) if isinstance(given, str) and given in NAMES else _native(np.dtype(given))
        )
    except (TypeError, ValueError):
        raise DTypeError(f"{given!r} is not a dtype; choose one of: {', '.join(NAMES)}") from None


def kind(dtype: DType) -> str:
    """Return NumPy's kind letter (b, u, i, f or c), but with bfloat16 counted as a float."""
    return "f" if dtype.kind == "V" else dtype.kind


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and kind(dtype) == "f"


@functools.cache
def widened(dtype: DType) -> DType:
    """Return the compute dtype: 32 bits for 8- and 16-bit numbers, and otherwise `dtype`."""
    return named(f"{kind(dtype)}4") if dtype.itemsize < 4 and dtype != bool_ else dtype


def real_dtype(dtype: DType) -> DType:
    """Return the dtype of a complex dtype's components. Return any other dtype unchanged."""
    return named(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def complex_dtype(dtype: DType) -> DType:
    """Return the smallest complex dtype with at least this dtype's precision."""
    return promote(dtype, complex64)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """Promote two dtypes as the array API does. An integer with a float gives the float's dtype."""
    low, high = sorted((a, b), key=lambda dtype: _KIND_ORDER[kind(dtype)])
    if _KIND_ORDER[kind(low)] < min(_KIND_ORDER[kind(high)], _KIND_ORDER["f"]) or a == b:
        return high
    if "bfloat16" in (a.name, b.name):
        return promote(float32, b if a.name == "bfloat16" else a)
    result = np.promote_types(a, b)
    if kind(result) == "f" and kind(high) != "f":
        raise DTypeError(f"no integer dtype can hold both {a} and {b}: convert one with astype")
    return as_dtype(result)


def promote_scalar(dtype: DType | None, scalar: complex) -> DType:
    """Promote with a Python number, which takes `dtype` unless it is of a higher kind."""
    default = _PYTHON_DEFAULTS[type(scalar)]
    if dtype is None:
        return default
    return (
        dtype if _KIND_ORDER[kind(default)] <= _KIND_ORDER[kind(dtype)] else promote(dtype, default)
    )


def common(dtypes: Sequence[DType], numbers: Iterable[complex]) -> DType:
    """Return the promoted dtype of tensors with these dtypes and of these Python numbers."""
    dtype = functools.reduce(promote, dtypes) if dtypes else None
    for number in numbers:
        dtype = promote_scalar(dtype, number)
    assert dtype is not None
    return dtype


def finfo(dtype: DType) -> Any:
    """Return NumPy's `finfo`, with support for bfloat16."""
    if dtype.name != "bfloat16":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def is_plain(given: Any) -> bool:
    """Return whether a value is a Python number or a nested list of them, and so has no dtype."""
    for _ in range(64):  # NumPy's maximum rank. The bound matters if a list contains itself.
        if not (isinstance(given, list | tuple) and given):
            break
        given = given[0]
    return not hasattr(given, "__array__") and not isinstance(given, memoryview | array.array)


def as_array_like(given: Any, dtype: DType) -> np.ndarray:
    """Call `as_array`, giving Python numbers this dtype unless they are of a higher kind."""
    if not is_plain(given):
        return as_array(given)
    try:
        fits = _KIND_ORDER.get(np.asarray(given).dtype.kind, 4) <= _KIND_ORDER[kind(dtype)]
    except ValueError:
        fits = False
    return as_array(given, dtype if fits else None)


def as_array(given: Any, dtype: DType | None = None) -> np.ndarray:
    """Convert a value to a C-contiguous array. Python floats and ints become 32 bits wide."""
    if type(given) is np.ndarray and dtype is None and given.dtype in _NUMPY_DTYPES:
        found = np.asarray(given, _NUMPY_DTYPES[given.dtype], "C")
    else:
        found = _convert(given, dtype)
    if found.ndim > MAX_RANK:
        raise ShapeError(f"a tensor has at most {MAX_RANK} axes, and this has {found.ndim}")
    return found


def _overflows(values: np.ndarray, dtype: DType) -> bool:
    with np.errstate(over="ignore"):
        return bool((np.isfinite(values) != np.isfinite(values.astype(dtype))).any())


def _convert(given: Any, dtype: DType | None) -> np.ndarray:
    try:
        if isinstance(given, np.ndarray) and np.any(getattr(given, "_mask", False)):
            raise ValueError("some of its elements are masked: choose their value with filled()")
        if dtype is None:
            found = np.asarray(given)
            dtype = as_dtype(found.dtype)
            if is_plain(given):
                narrowed = {float64: float32, int64: int32, complex128: complex64}
                dtype = narrowed.get(dtype, dtype)
                if dtype == int32 and found.size and not np.array_equal(found, found.astype(dtype)):
                    raise OverflowError("the values do not fit in int32; pass a dtype")
                if dtype in (float32, complex64) and _overflows(found, dtype):
                    raise OverflowError(f"the values do not fit in {dtype}; pass a dtype")
            given = found
        with np.errstate(over="ignore"):
            return np.asarray(given, dtype=dtype, order="C")
    except (TypeError, ValueError, OverflowError) as error:
        raise DTypeError(f"cannot make a tensor of this {type(given).__name__}: {error}") from None
