"""Automatic mixed precision: the `autocast` context and the decorators that implement it."""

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
    """Run matmuls and convolutions in half precision. Use it as a context manager or a decorator.

    Parameters, their gradients and optimizer state keep their dtype, and float64 and integers are
    never cast. Functions fall into three groups:

    - `@`, `matmul`, `einsum`, `tensordot`, `vecdot`, `linear`, the convolutions and attention cast
      their operands to `dtype`, and accumulate in float32.
    - The losses, `softmax`, `log_softmax`, `layer_norm`, `rms_norm`, `group_norm`, `softplus`, sums
      and products, `pow`, the exponentials and logarithms, `sinh`, `cosh`, `tan`, `asin` and `acos`
      cast half-precision operands to float32, and return float32.
    - All others follow the dtype of their operands.

    Args:
        dtype: float16 or bfloat16. float16 gradients need `optim.GradScaler`.
        enabled: With False, autocast is turned off inside the block.

    Example:
        >>> x = pt.ones((2, 2))
        >>> with pt.autocast(pt.float16):
        ...     y = x @ x
        ...     print(y.dtype, y.sum().dtype)
        float16 float32
    """
    if enabled and not is_half(dtype := as_dtype(dtype)):
        raise DTypeError(f"autocast computes in float16 or bfloat16, not in {dtype}")
    with setting(half_dtype, dtype if enabled else None):
        yield


def _cast(x: Any, dtype: DType) -> Any:
    castable = isinstance(x, Tensor | np.ndarray) and kind(x.dtype) == "f" and x.dtype.itemsize <= 4
    return x.astype(dtype, copy=False) if castable and type(x) is not Number else x


def _autocast_wrapper(function: F, chosen: DType | None) -> F:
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
    """Decorate a function so that `autocast` casts its float arguments to half precision."""
    return _autocast_wrapper(function, None)


def casts_to_float32(function: F) -> F:
    """Decorate a function so that `autocast` casts its half-precision arguments to float32."""
    return _autocast_wrapper(function, float32)
