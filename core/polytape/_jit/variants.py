"""The recordings for one call signature, which differ in the Python state that they read."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from polytape._base.lru import Lru
from polytape._base.symbolic.history import SizeHistory
from polytape._jit.call import Call
from polytape._jit.recording import Recording
from polytape._jit.runner_cache import RunnerCache
from polytape._jit.state import FloatHistory

_MAX_RECORDINGS = 8


class Variants:
    """Holds the most recent recordings for one cache key.

    Attributes:
        recordings: Newest first. The tuple is replaced and never modified, because a finalizer or
            another thread may update it at any time.
        why_uncacheable: Why the last recording could not be kept.
    """

    def __init__(self, capacity: int = 0) -> None:
        self._capacity = max(capacity, _MAX_RECORDINGS)
        self.recordings: tuple[Recording, ...] = ()
        self.runners, self.floats = RunnerCache(), FloatHistory()
        self.why_uncacheable: str | None = None
        self._weakrefs: list[weakref.ref[Any]] = []

    def add(self, recording: Recording, evictor: Evictor) -> None:
        evictor.variants, evictor.recording = weakref.ref(self), weakref.ref(recording)
        self.recordings = (recording, *self.recordings)[: self._capacity]

    def remove(self, gone: Sequence[Recording | None]) -> None:
        self.recordings = tuple(x for x in self.recordings if x not in gone)

    def store_in(
        self, cache: Lru[object, Any], key: object, owners: Sequence[weakref.ref[Any]]
    ) -> None:
        """Add this to the cache until one of the objects among the arguments is collected."""
        cache.put(key, self)
        cache_ref = weakref.ref(cache)

        def discard_entry(_: object) -> None:
            if (found := cache_ref()) is not None:
                found.discard(key)

        self._weakrefs = [weakref.ref(owner(), discard_entry) for owner in owners]

    def diagnose_miss(self, function: Any, call: Call) -> tuple[str | None, list[Recording]]:
        """Return why no recording matches, and the recordings that this call has dropped.

        A recording is dropped if one of its tensors has been replaced, so that the old tensor can
        be freed.
        """
        why, replaced = self.why_uncacheable, []
        for recording in self.recordings:
            failed = recording.guards.check(function, call.python_values)
            if not isinstance(failed, int):
                if not recording.tensors_match(call.arguments):
                    why = (
                        why
                        or "a tensor that it uses keeps gaining or losing a gradient or a history"
                    )
                why = why or why_sizes_differ(recording)
                continue
            why = why or recording.guards.explain(failed)
            if recording.guards.is_replaced_tensor(failed):
                replaced.append(recording)
        self.remove(replaced)
        return why, replaced

    def for_tape(self, function: Callable[..., Any], call: Call) -> Recording | None:
        """Return a matching recording whose only inputs are the call's arguments."""
        for recording in self.recordings:
            passes = not isinstance(recording.guards.check(function, call.python_values), int)
            usable = not (recording.export.has_captured_floats or self.floats.constant)
            if passes and usable and recording.tensors_match(call.arguments):
                return recording
        return None


class DynamicVariants(Variants):
    """Holds the recordings for calls that differ only in sizes, and the sizes seen so far.

    Attributes:
        needs_real_sizes: The function works with plain integers, and not with dynamic sizes.
        why_static: Why the last recording has fixed all of its dimensions, if it has.
    """

    def __init__(self, capacity: int, call: Call) -> None:
        super().__init__(capacity)
        self.history, self.needs_real_sizes = SizeHistory(call.sizes), False
        self.why_static: str | None = None


def why_sizes_differ(recording: Recording) -> str | None:
    for name, origin in recording.fixed_at.items():
        return (
            f"the size {name} keeps changing, and {origin or 'an op'} needs its value, as a Python "
            "loop or len() does. Use shape[0] and polytape.scan, or pad arrays to a few shapes"
        )
    return None


class Evictor:
    """A weak reference callback that removes a recording. It keeps nothing alive."""

    def __init__(self) -> None:
        self.variants: Callable[[], Variants | None] = lambda: None
        self.recording: Callable[[], Recording | None] = lambda: None

    def __call__(self, _: object) -> None:
        if (variants := self.variants()) is not None:
            variants.remove([self.recording()])
