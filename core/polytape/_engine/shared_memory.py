"""Tensors whose memory other processes can open."""

from __future__ import annotations

from polytape._base.dlpack import View
from polytape._base.dtypes import Spec
from polytape._base.errors import ArgumentError
from polytape._engine.engine import Engine
from polytape._tensor.context import refuse_recording
from polytape._tensor.tensor import Tensor


def share(engine: Engine, spec: Spec) -> tuple[Tensor, bytes] | None:
    """Allocate a tensor of zeros that another process can `attach` to.

    Returns:
        The tensor and a handle to send to the other process, or None if the device cannot share
        memory. The memory lasts as long as the tensor.

    Example:
        >>> from polytape import op, plugin
        >>> engine, spec = pt.current_engine(), op.Spec((2,), pt.float32)
        >>> tensor, handle = plugin.share(engine, spec)
        >>> tensor += 1
        >>> plugin.attach(engine, spec, handle).tolist()
        [1.0, 1.0]
    """
    refuse_recording("shared memory")
    context = engine.context
    if (exchange := context.borrows.exchange) is None:
        return None
    with context.locked():
        if (shared := exchange.share(spec.nbytes)) is None:
            return None
        view = View(shared.address, spec, shared.owner, exchange.place)
        return context.borrows.borrow(context, view), shared.handle


def attach(engine: Engine, spec: Spec, handle: bytes) -> Tensor:
    """Return a tensor over the memory that `share` allocated, in this or another process.

    Raises:
        ArgumentError: If the engine cannot share memory, or the handle cannot be opened. The
            engine must be on the same device as the one given to `share`.
    """
    refuse_recording("shared memory")
    context = engine.context
    if (exchange := context.borrows.exchange) is None:
        raise ArgumentError(f"{engine} cannot open shared memory")
    with context.locked():
        shared = exchange.attach(handle, spec.nbytes)
        view = View(shared.address, spec, shared.owner, exchange.place)
        return context.borrows.borrow(context, view)
