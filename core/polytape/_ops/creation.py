"""Making tensors from data or from one number."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from polytape._base.dtypes import as_dtype
from polytape._base.errors import ArgumentError, DTypeError
from polytape._engine import handoff
from polytape._engine.engine import Engine
from polytape._ops.shapes import broadcast_to
from polytape._tensor import context
from polytape._tensor.dispatch import as_tensor, host_array
from polytape._tensor.narrowing import host_value, stored_as
from polytape._tensor.tensor import ArrayLike, Tensor


def asarray(
    obj: ArrayLike,
    /,
    *,
    dtype: Any = None,
    device: Engine | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of a copy of `obj`, on the engine `device` or else the current one.

    Python floats and ints become float32 and int32; an array keeps its dtype.
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if not isinstance(obj, Tensor) and _is_on_cuda(obj):
        obj = from_dlpack(obj, device=device, copy=copy is not False)
    with on(device):
        if isinstance(obj, Tensor):
            tensor = obj.astype(obj.dtype if dtype is None else dtype, device=device, copy=False)
        else:
            tensor = as_tensor(host_array(obj, dtype))
    if tensor is not obj and copy is False:
        raise ArgumentError("asarray: this needs a copy, and copy=False forbids one")
    if tensor is obj and copy is not False:
        tensor = tensor._copy()._follow(tensor) if copy else tensor._alias()
    if requires_grad:
        tensor = tensor.detach()
        tensor.requires_grad = True
    return tensor


def full(
    shape: int | Sequence[int],
    fill_value: complex,
    *,
    dtype: Any = None,
    device: Engine | None = None,
) -> Tensor:
    """A tensor whose elements are all one number."""
    return broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape)


def zeros(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """A tensor of zeros, by default float32."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """A tensor of ones, by default float32."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """As `zeros`: a tensor never shows what its memory held before."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: ArrayLike, /, fill_value: complex, *, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """`full`, with the shape and, unless given, the dtype and the engine of `x`."""
    x = as_tensor(x)
    value: Any = fill_value
    if dtype is None and type(value) is int and value in (0, 1):  # Every dtype holds these.
        dtype = x.dtype
    elif dtype is None:
        value = stored_as(
            value if isinstance(value, Tensor) else host_value(value, x.dtype), x.dtype
        )
    return full(x.shape, value, dtype=dtype, device=device or engine_of(x))


def zeros_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Zeros like `x`."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Ones like `x`."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """As `zeros_like`."""
    return zeros_like(x, dtype=dtype, device=device)


def from_dlpack(x: Any, /, *, device: Engine | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over another library's array, on the engine `device` or else the current one.

    It shares the memory if that is the engine's and the array is contiguous, and is a copy
    otherwise. `copy` insists on either. An array may have `__cuda_array_interface__` instead.
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not (hasattr(x, "__dlpack__") or _is_on_cuda(x)):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} does not speak DLPack: use asarray")
    with on(device):
        if isinstance(engine := context.executor(), Engine):
            return handoff.adopt(engine, x, copy)
    if copy is False:
        raise BufferError("a recording needs a copy: call from_dlpack outside the jit function")
    return asarray(handoff.host_copy(x))


def _is_on_cuda(x: object) -> bool:
    return hasattr(x, "__cuda_array_interface__")


def engine_of(x: Tensor) -> Engine | None:
    """Where to make a tensor that is to meet this one."""
    return None if context.recording.get() else x.device


def on(device: Engine | None) -> AbstractContextManager[object]:
    """Within this block, tensors that come from no other are made on that engine."""
    if device is not None and not isinstance(device, Engine):
        raise DTypeError(f"device is an Engine, such as Engine('cuda'), and got {device!r}")
    return context.setting(context.nearby, device or context.nearby.get())
