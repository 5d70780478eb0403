"""Hands tensors to other libraries and processes, and takes their arrays."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from polytape._base import dlpack
from polytape._base.dlpack import HOST, Place, View
from polytape._base.dtypes import Spec, as_dtype
from polytape._base.errors import ArgumentError, DTypeError
from polytape._device import Exchange
from polytape._engine.storage import Storage, storage_of
from polytape._tensor.context import refuse_recording
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine


def export(
    engine: Engine,
    tensor: Tensor,
    stream: Any,
    max_version: tuple[int, int] | None,
    dl_device: Place | None,
    copy: bool | None,
) -> Any:
    """`Tensor.__dlpack__`."""
    exchange = engine._loans.exchange
    place = engine._place if dl_device is None else (int(dl_device[0]), dl_device[1])
    if place not in (engine._place, HOST):
        raise BufferError(f"a tensor of {engine} cannot go to DLPack's device {place}")
    if place == HOST and stream is not None and engine._place == HOST:
        raise ArgumentError(f"the host has no streams, and got stream={stream!r}")
    if exchange is None or place != exchange.place:
        if copy is False:
            raise BufferError(
                f"a tensor of {engine} reaches the host only as a copy, and copy=False forbids one"
            )
        return dlpack.to_capsule(dlpack.view_of(tensor.numpy()), max_version, copied=True)
    with engine._guard():
        if not tensor.size:
            return dlpack.to_capsule(View(0, tensor.spec, None, place), max_version, copied=False)
        source = Tensor(tensor.spec, storage_of(tensor).copy()) if copy else tensor
        loan = engine._loans.lend(source, ordered=True)
        loan.ordered = exchange.precede(stream)
        view = View(exchange.address(loan.storage.window), tensor.spec, loan, place)
    return dlpack.to_capsule(view, max_version, copied=bool(copy))


def cuda_interface(engine: Engine, tensor: Tensor) -> dict[str, Any]:
    """`Tensor.__cuda_array_interface__`."""
    exchange, address = engine._loans.exchange, 0
    assert exchange is not None
    with engine._guard():
        if tensor.size:
            engine._loans.lend_for_good(tensor)
            address = exchange.address(storage_of(tensor).window)
    return {
        "shape": tensor.shape,
        "typestr": tensor.dtype.str,
        "data": (address, False),
        "strides": None,
        "stream": exchange.stream,
        "version": 3,
    }


def adopt(engine: Engine, x: Any, copy: bool | None) -> Tensor:
    """A tensor over another library's array or, if it must be or `copy` says so, of a copy."""
    exchange = engine._loans.exchange
    with engine._guard():
        view = _view(x, exchange)
        if not view.spec.size:
            return Tensor(view.spec, Storage(engine, 0))
        obstacle = _obstacle(engine, view)
        if obstacle is None and not copy:
            return engine._loans.borrow(engine, view)
        if copy is False:
            raise BufferError(f"{obstacle}, so it needs a copy, and copy=False forbids one")
        if view.place == HOST:
            return Tensor(view.spec, engine._upload(view.array()))
        assert exchange is not None
        storage = Storage(engine, view.spec.nbytes)
        exchange.gather(view, storage.window)
        engine._loans.ended(view.owner)
        return Tensor(view.spec, storage)


def host_copy(x: Any) -> np.ndarray:
    return _view(x, None).array().copy()


def _obstacle(engine: Engine, view: View) -> str | None:
    exchange = engine._loans.exchange
    if isinstance(view.owner, _Copy):
        return "the array is on another device or in another byte order"
    if exchange is None or view.place != exchange.place:
        return f"the array is not in memory that {engine} can use"
    if not view.is_dense:
        return "the array is not contiguous in row-major order"
    if view.address % max(exchange.alignment, view.spec.dtype.alignment):
        return f"the array does not start at a multiple of {exchange.alignment} bytes"
    return None


class _Copy(NamedTuple):
    """The owner of an array that has been copied on its way to us."""

    owner: object


def _view(x: Any, exchange: Exchange | None) -> View:
    """The array where it is, if that is the host or this device. Else a copy on the host."""
    own = HOST if exchange is None else exchange.place
    if not hasattr(x, "__dlpack__"):
        if exchange is None or own[0] != dlpack.CUDA:
            raise BufferError("__cuda_array_interface__ can be read only by a cuda engine")
        return _interface_view(x, exchange)
    if isinstance(x, np.ndarray):  # Its own capsules lack bfloat16 and the other byte order.
        dtype = as_dtype(x.dtype)
        view = dlpack.view_of(x if x.dtype == dtype else x.astype(dtype))
        return view if x.dtype == dtype else view._replace(owner=_Copy(view.owner))
    kind, index = x.__dlpack_device__()
    if kind in (dlpack.CPU, dlpack.CUDA_HOST):
        return _requested(x)._replace(place=HOST)
    if (
        exchange is not None
        and (dlpack.CUDA if kind == dlpack.CUDA_MANAGED else kind, index) == own
    ):
        return _requested(x, stream=exchange.stream)._replace(place=own)
    view = dlpack.from_capsule(x.__dlpack__(max_version=dlpack.VERSION, dl_device=HOST))
    if view.place[0] not in (dlpack.CPU, dlpack.CUDA_HOST):
        raise BufferError(f"this {type(x).__name__} does not come to the host: move it there first")
    return view._replace(place=HOST, owner=_Copy(view.owner))


def _requested(x: Any, **options: Any) -> View:
    try:
        capsule = x.__dlpack__(max_version=dlpack.VERSION, **options)
    except TypeError:  # It is from before DLPack 1.0.
        capsule = x.__dlpack__(**options)
    return dlpack.from_capsule(capsule)


def _interface_view(x: Any, exchange: Exchange) -> View:
    interface = x.__cuda_array_interface__
    dtype = np.dtype(interface["typestr"])
    if interface.get("mask") is not None or not dtype.isnative or dtype.kind == "V":
        raise DTypeError(f"a masked array, or one of {dtype.str}, cannot become a tensor")
    spec, (address, read_only) = Spec(tuple(interface["shape"]), as_dtype(dtype)), interface["data"]
    if spec.size and not exchange.holds(address):
        raise BufferError("the array is not on this engine's GPU: open an engine on its own")
    if (stream := interface.get("stream")) is not None:
        exchange.follow(stream)
    return View(address, spec, x, exchange.place, interface.get("strides"), read_only)


def share(engine: Engine, spec: Spec) -> tuple[Tensor, bytes] | None:
    """A tensor of zeros, and a handle by which another process can `attach` the same memory.

    None if the device cannot share. The memory lasts as long as the tensor.
    """
    refuse_recording("shared memory")
    if (exchange := engine._loans.exchange) is None:
        return None
    with engine._guard():
        if (shared := exchange.share(spec.nbytes)) is None:
            return None
        view = View(shared.address, spec, shared.owner, exchange.place)
        return engine._loans.borrow(engine, view), shared.handle


def attach(engine: Engine, spec: Spec, handle: bytes) -> Tensor:
    """The tensor that `share` made, in this process or another, on the same device."""
    refuse_recording("shared memory")
    if (exchange := engine._loans.exchange) is None:
        raise ArgumentError(f"{engine} cannot open shared memory")
    with engine._guard():
        shared = exchange.attach(handle, spec.nbytes)
        view = View(shared.address, spec, shared.owner, exchange.place)
        return engine._loans.borrow(engine, view)
