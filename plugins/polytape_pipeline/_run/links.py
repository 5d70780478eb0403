"""A pipeline's standing inputs, and the links that carry its outputs to other pipelines' own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from polytape_pipeline._streams import Time
from polytape_pipeline._values import Values


class Link(NamedTuple):
    output: str
    target: Links
    input: str
    autorun: bool


class Links:
    """While the pipeline runs, `autorun` queues a run on some inputs with a frame's time."""

    def __init__(self) -> None:
        self.outgoing: list[Link] = []
        self.inputs: Values = {}  # It is replaced, and never changed.
        self.autorun: Callable[[Values, Time | None], object] | None = None
        self._lock = threading.Lock()

    def under(self, given: Values) -> Values:
        """A run's own inputs, and then the standing ones that they do not replace."""
        standing = self.inputs
        return given | {k: x for k, x in standing.items() if k not in given} if standing else given

    def store(self, values: Values) -> Values:
        with self._lock:
            self.inputs = self.inputs | values
            return self.inputs

    def clear(self, used: Values | None = None) -> None:
        """All, or those that a run has used and that have not been replaced since."""
        with self._lock:
            kept = {} if used is None else self.inputs
            self.inputs = {k: x for k, x in kept.items() if x is not (used or {}).get(k)}

    def forward(self, result: Values, time: Time | None) -> None:
        links = [link for link in self.outgoing if link.output in result]
        for target in dict.fromkeys(link.target for link in links):
            own = [link for link in links if link.target is target]
            inputs = target.store({link.input: result[link.output] for link in own})
            if any(link.autorun for link in own) and (autorun := target.autorun) is not None:
                autorun(inputs, time)

    def runs(self, other: Links) -> bool:
        """Whether a run of this pipeline leads to one of the other, or they are the same."""
        found, pending = {self}, [self]
        while pending:
            new = {link.target for link in pending.pop().outgoing if link.autorun} - found
            found |= new
            pending += new
        return other in found
