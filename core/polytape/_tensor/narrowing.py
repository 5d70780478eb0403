"""Converts a value to the dtype of the tensor that it is written to, or says that it cannot."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, overload

import numpy as np

from polytape._base.dtypes import DType, as_array, as_array_like, float32, is_half, is_plain, kind
from polytape._base.errors import DTypeError
from polytape._tensor.methods import call

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

_REMEDY = "use a wider dtype, or convert with astype"


@overload
def stored_as(source: np.ndarray, dtype: DType) -> np.ndarray: ...
@overload
def stored_as(source: Tensor, dtype: DType) -> Tensor: ...
def stored_as(source: Tensor | np.ndarray, dtype: DType) -> Tensor | np.ndarray:
    """The value in the destination's dtype. Floats may be rounded, and nothing else may be lost.

    Host data that does not fit raises at once, and a tensor at the engine's next read.
    """
    if isinstance(source, np.ndarray):
        return as_array(source, dtype) if source.dtype == dtype else _on_host(source, dtype)
    if source.dtype != dtype:
        message = f"a value of {source.dtype} does not fit in {dtype}: {_REMEDY}"
        call("check_cast", source, dtype=dtype, error=DTypeError, message=message)
    return (source.real if _loses_a_part(source.dtype, dtype) else source).astype(dtype)


def host_value(given: Any, dtype: DType) -> np.ndarray:
    """`as_array_like`, but a finite Python number must stay finite in `dtype`."""
    array = as_array_like(given, dtype)
    if is_plain(given) and array.dtype == dtype and kind(dtype) in "fc":
        return array if np.isfinite(array).all() else _on_host(np.asarray(given), dtype)
    return array


def _loses_a_part(source: DType, dtype: DType) -> bool:
    return kind(source) == "c" and kind(dtype) != "c"


def _on_host(source: np.ndarray, dtype: DType) -> np.ndarray:
    exact = source.astype(float32) if is_half(source.dtype) else source
    lost = np.zeros((), np.bool_)
    if _loses_a_part(source.dtype, dtype):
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
        raise DTypeError(f"the value {source[lost][0]} does not fit in {dtype}: {_REMEDY}")
    return found
