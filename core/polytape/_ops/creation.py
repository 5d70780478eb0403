"""Functions that create a tensor from data or from a fill value."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from polytape._base.dtypes import as_dtype
from polytape._base.errors import ArgumentError, DTypeError
from polytape._engine.engine import Engine
from polytape._ops.shape.views import broadcast_to
from polytape._runtime import handoff
from polytape._tensor import context
from polytape._tensor.dispatch import as_tensor, holds_sizes, host_array, sizes_as_tensor
from polytape._tensor.narrowing import checked_cast, host_value
from polytape._tensor.tensor import ArrayLike, Tensor, alias, assignable, clone


def asarray(
    obj: ArrayLike,
    /,
    *,
    dtype: Any = None,
    device: Engine | None = None,
    copy: bool | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Create a tensor from a number, a nested list, an array or another tensor.

    Args:
        obj: The data. A NumPy array may have any layout and byte order.
        dtype: The dtype of the result. By default an array keeps its dtype, Python floats become
            float32, and Python ints become int32.
        device: The engine of the result. By default a tensor stays on its engine, and other data
            goes to the current one.
        copy: True always copies. False returns `obj` itself, or raises if that is impossible. Host
            data is always copied.
        requires_grad: Make the result a leaf whose gradient `backward` computes.

    Example:
        >>> x = pt.asarray([[1, 2], [3, 4]])
        >>> x.shape, x.dtype.name
        ((2, 2), 'int32')
    """
    dtype = None if dtype is None else as_dtype(dtype)
    if not isinstance(obj, Tensor) and _is_on_cuda(obj):
        obj = from_dlpack(obj, device=device, copy=copy is not False)
    with on_device(device):
        if isinstance(obj, Tensor):
            tensor = obj.astype(obj.dtype if dtype is None else dtype, device=device, copy=False)
        elif holds_sizes(obj):
            tensor = sizes_as_tensor(obj, dtype)
        else:
            tensor = as_tensor(host_array(obj, dtype))
    if tensor is not obj and copy is False:
        raise ArgumentError("asarray: this needs a copy, and copy=False forbids one")
    if tensor is obj and copy is not False:
        tensor = clone(tensor) if copy else alias(tensor)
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
    """Create a tensor in which every element is `fill_value`.

    Args:
        shape: The shape of the result.
        fill_value: The value of each element.
        dtype: The dtype of the result, by default the one that `asarray` gives `fill_value`.
        device: The engine of the result, by default the current one.

    Example:
        >>> pt.full((2, 2), 7).tolist()
        [[7, 7], [7, 7]]
    """
    return broadcast_to(asarray(fill_value, dtype=dtype, device=device), shape)


def zeros(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of zeros, float32 by default. The arguments are those of `full`."""
    return full(shape, 0.0, dtype=dtype, device=device)


def ones(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of ones, float32 by default. The arguments are those of `full`."""
    return full(shape, 1.0, dtype=dtype, device=device)


def empty(shape: int | Sequence[int], *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of zeros, like `zeros`. Uninitialized memory is never exposed."""
    return zeros(shape, dtype=dtype, device=device)


def full_like(
    x: ArrayLike, /, fill_value: complex, *, dtype: Any = None, device: Engine | None = None
) -> Tensor:
    """Create a tensor of `fill_value` with the shape, and by default dtype and engine, of `x`."""
    x = as_tensor(x)
    value: Any = fill_value
    if dtype is None and type(value) is int and value in (0, 1):  # Every dtype holds these.
        dtype = x.dtype
    elif dtype is None and holds_sizes(value):
        value = assignable(x, value, ())
    elif dtype is None:
        value = checked_cast(
            value if isinstance(value, Tensor) else host_value(value, x.dtype), x.dtype
        )
    return full(x.shape, value, dtype=dtype, device=device or engine_of(x))


def zeros_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of zeros with the shape of `x`, and by default its dtype and engine."""
    return full_like(x, 0, dtype=dtype, device=device)


def ones_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of ones with the shape of `x`, and by default its dtype and engine."""
    return full_like(x, 1, dtype=dtype, device=device)


def empty_like(x: ArrayLike, /, *, dtype: Any = None, device: Engine | None = None) -> Tensor:
    """Create a tensor of zeros, like `zeros_like`. Uninitialized memory is never exposed."""
    return zeros_like(x, dtype=dtype, device=device)


def from_dlpack(x: Any, /, *, device: Engine | None = None, copy: bool | None = None) -> Tensor:
    """Import another library's array, sharing its memory if possible.

    The memory is shared if it is on the engine's device, contiguous in row-major order and, on
    CUDA, aligned to 256 bytes. Otherwise it is copied, on the device where possible. Inside `jit`
    it is always copied. Every dtype is supported, including bfloat16.

    Read-only memory is never written: the tensor moves to a copy at its first write. Memory that
    arrives through DLPack before 1.0, as JAX's does, counts as read-only. A `jit` function or a
    program raises if it writes one of two tensors that overlap in memory.

    The array is released at the engine's first call after the tensor is gone and the work queued on
    it has finished.

    Args:
        x: An object with `__dlpack__` or `__cuda_array_interface__`.
        device: The engine of the result, by default the current one.
        copy: True always copies. False raises `BufferError` instead of copying.

    Example:
        >>> pt.from_dlpack(np.arange(3, dtype=np.float32)).tolist()
        [0.0, 1.0, 2.0]
    """
    if isinstance(x, Tensor):
        return asarray(x, device=device, copy=copy)
    if not (hasattr(x, "__dlpack__") or _is_on_cuda(x)):
        raise DTypeError(f"from_dlpack: a {type(x).__name__} does not support DLPack: use asarray")
    with on_device(device):
        if not context.is_recording():
            return handoff.import_array(context.executor().engine.context, x, copy)
    if copy is False:
        raise BufferError("a recording needs a copy: call from_dlpack outside the jit function")
    return asarray(handoff.host_copy(x))


def _is_on_cuda(x: object) -> bool:
    return hasattr(x, "__cuda_array_interface__")


def engine_of(x: Tensor) -> Engine | None:
    """Return the engine for new tensors that will be combined with `x`, or None while recording."""
    return None if context.recording.get() else x.device


def on_device(device: Engine | None) -> AbstractContextManager[object]:
    """Return a context in which ops without tensor operands run on `device`."""
    if device is not None and not isinstance(device, Engine):
        raise DTypeError(f"device must be an Engine, such as Engine('cuda'), not {device!r}")
    return context.setting(
        context.vjp_executor, device.context if device else context.vjp_executor.get()
    )
