"""Exports and imports arrays through DLPack and `__cuda_array_interface__`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from polytape._base import dlpack
from polytape._base.dlpack import HOST, Place, View
from polytape._base.dtypes import Spec, as_dtype
from polytape._base.errors import ArgumentError, DTypeError
from polytape._device import Exchange
from polytape._runtime.context import DeviceContext
from polytape._runtime.storage import Storage, storage_of
from polytape._tensor.tensor import Tensor


def export_dlpack(
    context: DeviceContext,
    tensor: Tensor,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: Place | None,
    copy: bool | None,
) -> Any:
    """Implement `Tensor.__dlpack__`."""
    exchange = context.borrows.exchange
    place = context.dlpack_device if dl_device is None else (int(dl_device[0]), dl_device[1])
    if place not in (context.dlpack_device, HOST):
        raise BufferError(f"a tensor of {context.engine} cannot go to DLPack's device {place}")
    if place == HOST and stream is not None and context.dlpack_device == HOST:
        raise ArgumentError(f"the host has no streams, and got stream={stream!r}")
    if exchange is None or place != exchange.place:
        if copy is False:
            raise BufferError(
                f"a tensor of {context.engine} reaches the host only as a copy, "
                "and copy=False forbids one"
            )
        return dlpack.to_capsule(dlpack.view_of(tensor.numpy()), max_version, copied=True)
    with context.locked():
        if not tensor.size:
            return dlpack.to_capsule(View(0, tensor.spec, None, place), max_version, copied=False)
        source = Tensor(tensor.spec, storage_of(tensor).copy()) if copy else tensor
        export = context.borrows.export(source, ordered=True)
        export.ordered = exchange.precede(stream)
        view = View(exchange.address(export.storage.window), tensor.spec, export, place)
    return dlpack.to_capsule(view, max_version, copied=bool(copy))


def cuda_array_interface(context: DeviceContext, tensor: Tensor) -> dict[str, Any]:
    """Implement `Tensor.__cuda_array_interface__`."""
    exchange, address = context.borrows.exchange, 0
    assert exchange is not None
    with context.locked():
        if tensor.size:
            context.borrows.export_forever(tensor)
            address = exchange.address(storage_of(tensor).window)
    return {
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        "data": (address, False),
        "strides": None,
        "stream": exchange.stream,
        "version": 3,
    }


def import_array(context: DeviceContext, x: Any, copy: bool | None) -> Tensor:
    """Return a tensor over another library's array, copying it if necessary or if `copy` is set."""
    exchange = context.borrows.exchange
    with context.locked():
        view = _view_of(x, exchange)
        if not view.spec.size:
            return Tensor(view.spec, Storage(context, 0))
        reason = _why_not_shareable(context, view)
        if reason is None and not copy:
            return context.borrows.borrow(context, view)
        if copy is False:
            raise BufferError(f"{reason}, so it needs a copy, and copy=False forbids one")
        if view.place == HOST:
            return Tensor(view.spec, context.upload(view.array()))
        assert exchange is not None
        storage = Storage(context, view.spec.nbytes)
        exchange.gather(view, storage.window)
        context.borrows.release(view.owner)
        return Tensor(view.spec, storage)


def host_copy(x: Any) -> np.ndarray:
    """Copy another library's array to the host."""
    return _view_of(x, None).array().copy()


def _why_not_shareable(context: DeviceContext, view: View) -> str | None:
    exchange = context.borrows.exchange
    if isinstance(view.owner, _CopyOwner):
        return "the array is on another device or in another byte order"
    if exchange is None or view.place != exchange.place:
        return f"the array is not in memory that {context.engine} can use"
    if not view.is_dense:
        return "the array is not contiguous in row-major order"
    if view.address % max(exchange.alignment, view.spec.dtype.alignment):
        return f"the array does not start at a multiple of {exchange.alignment} bytes"
    return None


class _CopyOwner(NamedTuple):
    """Marks the owner of an array that had to be copied during the import."""

    owner: object


def _view_of(x: Any, exchange: Exchange | None) -> View:
    """View the array in place if it is on the host or this device, and else copy it to the host."""
    own = HOST if exchange is None else exchange.place
    if not hasattr(x, "__dlpack__"):
        if exchange is None or own[0] != dlpack.CUDA:
            raise BufferError("__cuda_array_interface__ can be read only by a cuda engine")
        return _interface_view(x, exchange)
    if isinstance(x, np.ndarray):  # NumPy's capsules support neither bfloat16 nor byte swapping.
        dtype = as_dtype(x.dtype)
        view = dlpack.view_of(x if x.dtype == dtype else x.astype(dtype))
        return view if x.dtype == dtype else view._replace(owner=_CopyOwner(view.owner))
    kind, index = x.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        return _request_capsule(x)._replace(place=HOST)
    if (
        exchange is not None
        and (dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, index) == own
    ):
        return _request_capsule(x, stream=exchange.stream)._replace(place=own)
    view = dlpack.from_capsule(x.__dlpack__(max_version=dlpack.VERSION, dl_device=HOST))
    if view.place[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise BufferError(
            f"this {type(x).__name__} cannot be copied to the host: move it there first"
        )
    return view._replace(place=HOST, owner=_CopyOwner(view.owner))


def _request_capsule(x: Any, **options: Any) -> View:
    try:
        capsule = x.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # The producer predates DLPack 1.0.
        capsule = x.__dlpack__(**options)
    return dlpack.from_capsule(capsule)


def _interface_view(x: Any, exchange: Exchange) -> View:
    interface = x.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not dtype.isnative or dtype.kind == "V":
        raise DTypeError(f"a masked array, or one of {dtype.str}, cannot become a tensor")
    spec, (address, read_only) = Spec(tuple(interface["shape"]), as_dtype(dtype)), interface["data"]
    if spec.size and not exchange.holds(address):
        raise BufferError("the array is not on this engine's GPU: open an engine on that GPU")
    if (stream := interface.get("stream")) is not None:
        exchange.follow(stream)
    return View(address, spec, x, exchange.place, interface.get("strides"), read_only)
