"""Checked conversion of a value to the dtype of the tensor that it is assigned to."""

from __future__ import annotations

from typing import Any

import numpy as np

from polytape._base.dtypes import DType, as_array, as_array_like, float32, is_half, is_plain, kind
from polytape._base.errors import DTypeError
from polytape._base.registry import registry

_ADVICE = "use a wider dtype, or convert with astype"


def checked_cast(source: Any, dtype: DType) -> Any:
    """Cast an array or a tensor to `dtype`. Floats may be rounded, but nothing else may be lost.

    An array that does not fit raises DTypeError at once. A tensor does so at the engine's next
    read.
    """
    if isinstance(source, np.ndarray):
        return (
            as_array(source, dtype) if source.dtype == dtype else _checked_host_cast(source, dtype)
        )
    if source.dtype != dtype:
        message = f"a value of {source.dtype} does not fit in {dtype}: {_ADVICE}"
        check_cast: Any = registry["check_cast"]
        check_cast(source, dtype=dtype, error=DTypeError, message=message)
    return (source.real if _drops_imaginary(source.dtype, dtype) else source).astype(dtype)


def host_value(given: Any, dtype: DType) -> np.ndarray:
    """Call `as_array_like`, and raise if a finite Python number would overflow to infinity."""
    array = as_array_like(given, dtype)
    if is_plain(given) and array.dtype == dtype and kind(dtype) in "fc":
        return array if np.isfinite(array).all() else _checked_host_cast(np.asarray(given), dtype)
    return array


def _drops_imaginary(source: DType, dtype: DType) -> bool:
    return kind(source) == "c" and kind(dtype) != "c"


def _checked_host_cast(source: np.ndarray, dtype: DType) -> np.ndarray:
    exact = source.astype(float32) if is_half(source.dtype) else source
    lost = np.zeros((), np.bool_)
    if _drops_imaginary(source.dtype, dtype):
        exact, lost = exact.real, exact.imag != 0
    with np.errstate(all="ignore"):
        found = as_array(exact, dtype)
        if kind(dtype) in "fc":
            lost = lost | (np.isfinite(exact) & ~np.isfinite(found))
        elif kind(exact.dtype) == "f":
            low, high = (0, 1) if kind(dtype) == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            lost = lost | (exact != np.trunc(exact)) | (exact < low) | (exact >= float(high + 1))
        else:
            lost = lost | (found != exact)
    if lost.any():
        raise DTypeError(f"the value {source[lost][0]} does not fit in {dtype}: {_ADVICE}")
    return found
