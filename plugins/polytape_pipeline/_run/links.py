"""A pipeline's standing inputs, and the links that carry its outputs to other pipelines' own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from polytape_pipeline._streams import Time
from polytape_pipeline._values import Value, Values
from polytape_pipeline._wiring import reaches


class Link(NamedTuple):
    output: str
    target: Links
    input: str
    autorun: bool


class Links:
    """While the pipeline runs, `autorun` queues a run on some inputs with a frame's time."""

    def __init__(self) -> None:
        self._outgoing: list[Link] = []
        self._is_run = False  # By some link.
        # Each of these is replaced, and never changed.
        self.standing: Values = {}
        self._linked: Values = {}
        self.autorun: Callable[[Values, Time | None], object] | None = None
        self._lock = threading.Lock()

    def add(self, link: Link) -> None:
        self._outgoing.append(link)
        link.target._is_run |= link.autorun

    def under(self, given: Values) -> Values:
        """A run's own inputs, and then the others that they do not replace."""
        others = self.standing | self._linked
        return given | {k: x for k, x in others.items() if k not in given} if others else given

    def set(self, name: str, value: Value) -> None:
        with self._lock:
            self.standing = self.standing | {name: value}
            self._linked = {k: x for k, x in self._linked.items() if k != name}

    def clear(self) -> None:
        with self._lock:
            self.standing, self._linked = {}, {}

    def use_up(self, used: Values) -> None:
        """What links have set, and have not replaced since a run took it."""
        with self._lock:
            self._linked = {k: x for k, x in self._linked.items() if x is not used.get(k)}

    def forward(self, result: Values, time: Time | None) -> None:
        links = [link for link in self._outgoing if link.output in result]
        given: dict[Links, Values] = {}
        for link in links:
            given.setdefault(link.target, {})[link.input] = result[link.output]
        for target, own in given.items():  # All are set before any run can read one.
            with target._lock:
                target._linked = target._linked | own
        for target in dict.fromkeys(link.target for link in links if link.autorun):
            if (autorun := target.autorun) is not None:
                autorun(target.under(given[target]), time)

    def runs(self, other: Links) -> bool:
        """Whether a run of this pipeline leads to one of the other, or they are the same."""
        return (other is self or other._is_run) and reaches(
            self, other, lambda links: (x.target for x in links._outgoing if x.autorun)
        )
