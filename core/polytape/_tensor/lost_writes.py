"""Turns a write that can have no effect into an error.

A slice, a transpose or a `detach()` would be a view in NumPy or PyTorch, and here it is a copy.
A write to one is fine if the copy is read afterwards. If it is dropped unread, as by `x[0][1] = 5`,
the write was meant for its source. A finalizer cannot raise, so the engine's next read does.
"""

from __future__ import annotations

import atexit
import logging
import sys
import weakref
from typing import TYPE_CHECKING, Any

from polytape._base.errors import LostWriteError
from polytape._tape.origin import Origin
from polytape._tensor.context import Data, Executor, recording
from polytape._tensor.origins import caller

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

log = logging.getLogger("polytape")

lost: dict[weakref.ref[Executor], Origin | None] = {}  # The line of the first, for each engine.


class Copy:
    """What is known of a tensor that would be a view of `sources`, or all of one if `whole`.

    `lines` are those that have written it. `unread` says that the write in progress follows another
    with no read between, apart from its own.
    """

    __slots__ = ("last", "lines", "sources", "unread", "whole")

    def __init__(self, source: Tensor, *, whole: bool) -> None:
        self.sources = [weakref.ref(source)]
        if (before := source._copy_of) is not None:
            self.sources += [x for x in before.sources if x() is not None][-2:]
        self.whole, self.unread = whole, False
        self.lines: tuple[Origin | None, ...] = ()
        self.last: Origin | None = None


def derived(copy: Tensor, source: Tensor, *, whole: bool = False) -> Tensor:
    """Note that the copy would be a view of the source."""
    copy._copy_of = Copy(source, whole=whole)
    return copy


def keep(tensor: Tensor) -> None:
    """The tensor has become state in its own right, as a module's or a recording's."""
    if tensor._copy_of is not None and tensor._data:  # Taking its data ends any `Unread`.
        tensor._copy_of = None


class Unread:
    """What a written copy is until something takes its data, by whichever way."""

    __slots__ = ()
    _copy_of: Copy

    @property
    def _data(self) -> Data:
        tensor: Any = self
        tensor.__class__ = _UNREAD_AND_READ[1]
        return tensor._data

    @property
    def device(self) -> Executor:
        return super()._data.executor  # type: ignore[misc]

    def __del__(self) -> None:
        data = super()._data  # type: ignore[misc]
        data.holders -= 1
        if not sys.is_finalizing() and hasattr(data.executor, "device"):  # A recorder has none.
            lost.setdefault(weakref.ref(data.executor), self._copy_of.last)


_UNREAD_AND_READ: list[type] = []


def serve(tensor: type) -> None:
    """Given the class of tensors, which imports this module."""
    _UNREAD_AND_READ[:] = type("Tensor", (Unread, tensor), {"__slots__": ()}), tensor


def will_write(tensor: Tensor, copy: Copy) -> None:
    """Call this before the write reads the tensor for itself."""
    copy.unread |= isinstance(tensor, Unread)


def wrote(tensor: Tensor, copy: Copy) -> None:
    """A whole copy that one line updates again and again, and that is read between, is state."""
    line, was_read, copy.unread = caller(), not copy.unread, False
    is_state = copy.whole and was_read and line in copy.lines
    recorder = recording.get()
    if (
        is_state
        or all(x() is None for x in copy.sources)
        or type(tensor) is not _UNREAD_AND_READ[1]
    ):
        tensor._copy_of = None
        return
    if recorder is not None:
        recorder.written.append(tensor)
    copy.last, copy.lines = line, (line, *[x for x in copy.lines if x != line])
    tensor.__class__ = _UNREAD_AND_READ[0]


def report(executor: Executor) -> None:
    """Raise for a write that the engine has lost, once."""
    if (line := lost.pop(weakref.ref(executor), False)) is not False:
        raise LostWriteError(_message(line))


def report_unread(written: list[Tensor]) -> None:
    """At the end of a recording, which nothing that it made outlives."""
    for tensor in written:
        if isinstance(tensor, Unread):
            raise LostWriteError(_message(tensor._copy_of.last))


def _message(line: Any) -> str:
    return (
        f"the write at {line} has had no effect: it went to a copy that was never read. A slice, "
        "a transpose, a reshape, a row in a loop, detach() and state_dict() all give copies. Write "
        "to the tensor itself, as in x[0, 1] = 5, x[i] += 1 or load_state_dict(...). For a copy "
        "that is meant to be one, use polytape.asarray(x, copy=True)"
    )


@atexit.register
def _report_at_exit() -> None:
    for line in list(lost.values()):
        log.error("%s", _message(line))
