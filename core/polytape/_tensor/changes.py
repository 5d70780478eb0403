"""Lets a replay learn at once that none of the tensors which it is tied to has changed."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

if TYPE_CHECKING:
    from polytape._tensor.tensor import Tensor

T = TypeVar("T")
_stamps = itertools.count()

# Changes when tied data moves, gains a holder or loses one to other data, and when a holder's
# gradient or history is set. It never comes back to a value, even if threads race.
latest = next(_stamps)


def note() -> None:
    """Call this after the change."""
    global latest
    latest = next(_stamps)


def tie(tensors: Iterable[Tensor]) -> int:
    """What is read of these tensors afterwards holds for as long as `latest` is the result."""
    stamp = latest
    for tensor in tensors:
        tensor._data.tied = True
    return stamp


class Noted(Protocol[T]):
    def __get__(self, tensor: Any, owner: Any = None, /) -> T: ...

    def __set__(self, tensor: Any, value: T, /) -> None: ...


def noted(slot: str) -> Noted[Any]:
    """A property for a tensor's slot, whose changes are noted."""
    get = attrgetter(slot)

    def put(tensor: Tensor, value: object) -> None:
        if get(tensor) is not value:
            setattr(tensor, slot, value)
            if tensor._data.tied:
                note()

    return property(get, put)
