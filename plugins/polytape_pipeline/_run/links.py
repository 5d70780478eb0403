"""A pipeline's standing inputs, and the links that carry its outputs to other pipelines' own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from polytape_pipeline._streams import Time
from polytape_pipeline._values import Value, Values


class Link(NamedTuple):
    output: str
    target: Links
    input: str
    autorun: bool


class Links:
    """While the pipeline runs, `autorun` queues a run on some inputs with a frame's time."""

    def __init__(self) -> None:
        self.outgoing: list[Link] = []
        # Each of these is replaced, and never changed.
        self.standing: Values = {}
        self._linked: Values = {}
        self.autorun: Callable[[Values, Time | None], object] | None = None
        self._lock = threading.Lock()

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
        links = [link for link in self.outgoing if link.output in result]
        for link in links:  # All are set before any run can read one.
            with link.target._lock:
                link.target._linked = link.target._linked | {link.input: result[link.output]}
        for target in dict.fromkeys(link.target for link in links if link.autorun):
            own = {link.input: result[link.output] for link in links if link.target is target}
            if (autorun := target.autorun) is not None:
                autorun(target.under(own), time)

    def runs(self, other: Links) -> bool:
        """Whether a run of this pipeline leads to one of the other, or they are the same."""
        found, pending = {self}, [self]
        while pending:
            new = {link.target for link in pending.pop().outgoing if link.autorun} - found
            found |= new
            pending += new
        return other in found
