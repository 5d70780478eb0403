"""Mixed precision: which dtype a function computes in, under `autocast`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import DType, as_dtype, float32, is_half, kind
from polytape._base.errors import DTypeError
from polytape._tensor.context import half_dtype, setting
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor

F = TypeVar("F", bound=Callable[..., Any])


@contextmanager
def autocast(dtype: Any = "bfloat16", *, enabled: bool = True) -> Iterator[None]:
    """Within this block, or a function with this decorator, products run in half precision.

    Losses, norms and sums run in float32. Parameters and their gradients keep their dtype.
    """
    if enabled and not is_half(dtype := as_dtype(dtype)):
        raise DTypeError(f"autocast computes in float16 or bfloat16, not in {dtype}")
    with setting(half_dtype, dtype if enabled else None):
        yield


def _cast(x: Any, dtype: DType) -> Any:
    narrow = isinstance(x, Tensor | np.ndarray) and kind(x.dtype) == "f" and x.dtype.itemsize <= 4
    return x.astype(dtype, copy=False) if narrow and type(x) is not Number else x


def _casting(function: F, chosen: DType | None) -> F:
    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (half := half_dtype.get()) is None:
            return function(*args, **kwargs)
        dtype = half if chosen is None else chosen
        with setting(half_dtype, None):
            return function(
                *(_cast(x, dtype) for x in args), **{k: _cast(x, dtype) for k, x in kwargs.items()}
            )

    return wrapper  # type: ignore[return-value]


def casts_to_half(function: F) -> F:
    """Under `autocast`, the function's floating-point arguments are given in its dtype."""
    return _casting(function, None)


def casts_to_float32(function: F) -> F:
    """Under `autocast`, the function's half-precision arguments are given in float32."""
    return _casting(function, float32)
