"""Detects a write to a copy that the user mistook for a view.

A slice, a transpose or a `detach()` is a view in NumPy or PyTorch, but here it is a copy. Writing
to one is fine if it is read afterwards. If it is dropped unread, as in `x[0][1] = 5`, the write was
meant for its source. A finalizer cannot raise, so the engine's next read raises instead.
"""

from __future__ import annotations

import atexit
import logging
import sys
import weakref
from typing import Any, TypeVar

from polytape._base.errors import LostWriteError
from polytape._tape.origin import Origin
from polytape._tensor.context import Data, Executor, Tensor, recording
from polytape._tensor.origins import caller

T = TypeVar("T", bound=Tensor)
log = logging.getLogger("polytape")

# The first unreported lost write of each executor.
pending: dict[weakref.ref[Executor], Origin | None] = {}


class ViewInfo:
    """Tracks a tensor that would be a view in NumPy.

    Attributes:
        sources: Weak references to the tensors that it would be a view of.
        whole: Whether it covers all of its source, as the result of `detach()` does.
        lines: The source lines that have written to it.
        last: The source line of the latest write.
        unread: Whether nothing has read the tensor between the last write and the current one.
    """

    __slots__ = ("last", "lines", "sources", "unread", "whole")

    def __init__(self, source: Tensor, *, whole: bool) -> None:
        self.sources = [weakref.ref(source)]
        if (before := source._view_info) is not None:
            self.sources += [x for x in before.sources if x() is not None][-2:]
        self.whole, self.unread = whole, False
        self.lines: tuple[Origin | None, ...] = ()
        self.last: Origin | None = None


def mark_view(copy: T, source: Tensor, *, whole: bool = False) -> T:
    """Note that `copy` would be a view of `source` in NumPy, and return it."""
    copy._view_info = ViewInfo(source, whole=whole)
    return copy


def mark_independent(tensor: Tensor) -> None:
    """Stop checking a tensor that has become state, such as a module's attribute."""
    # Reading `impl` turns an `Unread` back into a plain tensor.
    if tensor._view_info is not None and tensor.impl:
        tensor._view_info = None


class Unread:
    """A mixin for the class that a written copy has until something reads its `impl`.

    Swapping the class catches every kind of read, and costs other tensors nothing.
    """

    __slots__ = ()
    _view_info: ViewInfo

    @property
    def impl(self) -> Data:
        tensor: Any = self
        tensor.__class__ = _CLASSES[1]
        return tensor.impl

    @property
    def device(self) -> Any:
        return super().impl.executor.engine  # type: ignore[misc]

    def __del__(self) -> None:
        data = super().impl  # type: ignore[misc]
        data.refcount -= 1
        # A recorder has no device.
        if not sys.is_finalizing() and hasattr(data.executor, "device"):
            pending.setdefault(weakref.ref(data.executor), self._view_info.last)


_CLASSES: list[type] = []  # The unread tensor class, then the plain one.


def register_tensor_class(tensor: type) -> None:
    """Create the unread subclass of `Tensor`, which cannot be imported here."""
    _CLASSES[:] = type("Tensor", (Unread, tensor), {"__slots__": ()}), tensor


def before_write(tensor: Tensor, copy: ViewInfo) -> None:
    """Note whether the tensor is unread, before an in-place op reads it as an operand."""
    copy.unread |= isinstance(tensor, Unread)


def after_write(tensor: Tensor, copy: ViewInfo) -> None:
    """Mark a written copy as unread, unless it is evidently meant to be a copy.

    That is the case if its sources are gone, or if it is a whole copy that one line keeps updating
    with reads in between, such as a moving average.
    """
    line, was_read, copy.unread = caller(), not copy.unread, False
    is_state = copy.whole and was_read and line in copy.lines
    recorder = recording.get()
    if is_state or all(x() is None for x in copy.sources) or type(tensor) is not _CLASSES[1]:
        tensor._view_info = None
        return
    if recorder is not None:
        recorder.written.append(tensor)
    copy.last, copy.lines = line, (line, *[x for x in copy.lines if x != line])
    tensor.__class__ = _CLASSES[0]


def raise_pending(executor: Executor) -> None:
    """Raise LostWriteError if a write on this executor has been lost. Each is reported once."""
    if (line := pending.pop(weakref.ref(executor), False)) is not False:
        raise LostWriteError(_message(line))


def raise_if_unread(written: list[Tensor]) -> None:
    """Raise if a written copy is unread at the end of a recording, when no read can follow."""
    for tensor in written:
        if isinstance(tensor, Unread):
            raise LostWriteError(_message(tensor._view_info.last))


def _message(line: Any) -> str:
    return (
        f"the write at {line} had no effect, because it went to a copy that was never read. "
        "Slicing, transposing, reshaping, iterating, detach() and state_dict() all return copies. "
        "Write to the tensor itself, as in x[0, 1] = 5, x[i] += 1 or load_state_dict(...). If you "
        "want a copy, use polytape.asarray(x, copy=True)"
    )


@atexit.register
def _report_at_exit() -> None:
    for line in list(pending.values()):
        log.error("%s", _message(line))
