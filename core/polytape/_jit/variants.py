"""The recordings for one kind of call, which differ in what they read of Python's state."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from polytape._base.lru import Lru
from polytape._jit.call import Call
from polytape._jit.recording import Recording
from polytape._jit.runners import Runners
from polytape._jit.state import FloatHistory

_KEPT = 8


class Variants:
    """`recordings` is only ever replaced, as a finalizer or another thread may do at any time.

    `unrepeatable` says why the last recording could not be kept.
    """

    def __init__(self) -> None:
        self.recordings: tuple[Recording, ...] = ()
        self.runners, self.floats = Runners(), FloatHistory()
        self.unrepeatable: str | None = None
        self._watchers: list[weakref.ref[Any]] = []

    def expiry(self) -> Expiry:
        return Expiry(self)

    def add(self, recording: Recording, expiry: Expiry) -> None:
        expiry.recording = weakref.ref(recording)
        self.recordings = (recording, *self.recordings)[:_KEPT]

    def remove(self, gone: Sequence[Recording | None]) -> None:
        self.recordings = tuple(x for x in self.recordings if x not in gone)

    def live_in(
        self, cache: Lru[object, Variants], key: object, owners: Sequence[weakref.ref[Any]]
    ) -> None:
        """Stay in the cache until one of the objects among the arguments is gone."""
        cache.put(key, self)
        home = weakref.ref(cache)

        def leave(_: object) -> None:
            if (found := home()) is not None:
                found.discard(key)

        self._watchers = [weakref.ref(owner(), leave) for owner in owners]

    def sort_out(self, function: Any, given: Sequence[Any]) -> tuple[str | None, list[Recording]]:
        """Why no recording holds. Those of replaced tensors are removed, to free the old ones."""
        why, replaced = self.unrepeatable, []
        for recording in self.recordings:
            failed = recording.guards.check(function, given)
            if not isinstance(failed, int):
                why = why or "a tensor that it uses keeps gaining or losing a gradient or a history"
                continue
            why = why or recording.guards.explain(failed)
            if recording.guards.is_replaced_tensor(failed):
                replaced.append(recording)
        self.remove(replaced)
        return why, replaced

    def for_tape(self, function: Callable[..., Any], call: Call) -> Recording | None:
        """One that holds, and has no inputs but the call's."""
        for recording in self.recordings:
            holds = not isinstance(recording.guards.check(function, call.given), int)
            usable = not (recording.export.closed_floats or self.floats.constant)
            if holds and usable and recording.tensors_hold(call.arguments):
                return recording
        return None


class Expiry:
    """A weak reference's callback, which removes a recording. It keeps nothing alive."""

    def __init__(self, variants: Variants) -> None:
        self._variants = weakref.ref(variants)
        self.recording: Callable[[], Recording | None] = lambda: None

    def __call__(self, _: object) -> None:
        if (variants := self._variants()) is not None:
            variants.remove([self.recording()])
