"""A pipeline's standing inputs, and the links that carry its outputs to other pipelines' own."""

from __future__ import annotations

import graphlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from polytape_pipeline._pairing import Edge, unpaired_links
from polytape_pipeline._queue import Item
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import never
from polytape_pipeline._values import Value, Values
from polytape_pipeline._wiring import reaches

T = TypeVar("T")


class Started(Protocol):
    """A pipeline since its last start, as the pipelines that are linked to it see it."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def has_frames_to_come(self) -> bool: ...

    def must_hurry(self) -> bool: ...

    def enqueue(self, item: Item, must_hurry: Callable[[], bool]) -> bool: ...

    def flush(self, timeout: float | None) -> None: ...


class Link(NamedTuple):
    output: str
    target: Links
    input: str
    autorun: bool


class Links:
    """`started` is None until the pipeline's first start."""

    def __init__(self, id: str) -> None:
        self._id = id
        self.outgoing: list[Link] = []
        self._sources: WeakSet[Links] = WeakSet()  # Those whose autorun links lead here.
        # Each of these is replaced, and never changed.
        self.standing: Values = {}
        self._linked: Values = {}
        self.started: Started | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._id

    def add(self, link: Link) -> None:
        self.outgoing.append(link)
        if link.autorun:
            link.target._sources.add(self)

    def upstream(self) -> list[Started]:
        """The started pipelines whose runs lead to runs of this one, each after its own sources."""
        found = dependencies_first(self, lambda links: list(links._sources))
        return [links.started for links in found[:-1] if links.started is not None]

    def under(self, given: Values) -> Values:
        """A run's own inputs, and then the others that they do not replace."""
        others = self.standing | self._linked
        return given | {k: x for k, x in others.items() if k not in given} if others else given

    def with_feedback(self, given: Values) -> Values:
        """A queued run reads the pipeline's own last result, which may be newer than the run."""
        own = (link.input for link in self.outgoing if link.target is self)
        return given | {name: x for name in own if (x := self._linked.get(name)) is not None}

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

    def forward(self, result: Values, at: Time | None, items: Sequence[Item]) -> None:
        """Pass on the result of these frames, or of `run_once` if there are none.

        A queued run takes along what its frame has set for pipelines further downstream, because
        later frames may replace those inputs before it gets there.
        """
        links = [link for link in self.outgoing if link.output in result]
        given: dict[Links, Values] = {}
        for link in links:
            given.setdefault(link.target, {})[link.input] = result[link.output]
        for target, own in given.items():  # All are set before any run can read one.
            with target._lock:
                target._linked = target._linked | own
        linked = dict(items[0].linked or {}) if items else {}
        for target, own in given.items():
            linked[target] = linked.get(target, {}) | own
        live = all(item.live for item in items)
        for target in dict.fromkeys(link.target for link in links if link.autorun):
            inputs = target.under(linked[target])
            item = Item(None, inputs, at, time.perf_counter(), live=live, linked=linked)
            self._send(item, target, is_streamed=bool(items))

    def forward_error(self, error: BaseException, *, live: bool) -> None:
        """A frame or a stream has failed, which the readers of later pipelines must learn too."""
        for target in dict.fromkeys(link.target for link in self.outgoing if link.autorun):
            item = Item(None, {}, None, time.perf_counter(), error, live)
            self._send(item, target, is_streamed=True)

    def runs(self, other: Links) -> bool:
        """Whether a run of this pipeline leads to one of the other, or they are the same."""
        return (other is self or bool(other._sources)) and reaches(
            self, other, lambda links: (x.target for x in links.outgoing if x.autorun)
        )

    def _send(self, item: Item, target: Links, *, is_streamed: bool) -> None:
        """A target that has stopped counts a stream's frame as dropped. `run_once` only stores."""
        if (started := target.started) is None:
            return
        if is_streamed and self.started is not None:
            started.enqueue(item, self.started.must_hurry)
        elif not started.is_stopping:
            started.enqueue(item, never)


def check_pairing(pipelines: Iterable[Links], added: Sequence[Edge] = ()) -> None:
    """Raise if the links around these pipelines, with some more, would mix different frames."""
    found: dict[Links, None] = {}
    pending = list(pipelines)
    while pending:
        if (links := pending.pop()) not in found:
            found[links] = None
            pending += [*links._sources, *(link.target for link in links.outgoing)]
    edges = [Edge(links, x.target, x.input, x.autorun) for links in found for x in links.outgoing]
    for _, error in unpaired_links([*edges, *added]):
        raise error


def dependencies_first(last: T, dependencies: Callable[[T], Iterable[T]]) -> list[T]:
    """`last` and all that it depends on, directly or not, in topological order."""
    graph: dict[T, list[T]] = {}
    pending = [last]
    while pending:
        if (node := pending.pop()) not in graph:
            graph[node] = list(dependencies(node))
            pending += graph[node]
    return list(graphlib.TopologicalSorter(graph).static_order())
