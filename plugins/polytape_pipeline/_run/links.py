"""A pipeline's standing inputs, and the links that forward its outputs to other pipelines."""

from __future__ import annotations

import graphlib
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar
from weakref import WeakSet

from polytape_pipeline._link_sync import Edge, unsynchronized_links
from polytape_pipeline._queue import QueueItem
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import never
from polytape_pipeline._values import Value, Values
from polytape_pipeline._wiring import reaches

T = TypeVar("T")


class Started(Protocol):
    """The interface of a started pipeline that linked pipelines use."""

    @property
    def is_stopping(self) -> bool: ...

    @property
    def has_pending_frames(self) -> bool: ...

    def must_not_block(self) -> bool: ...

    def enqueue(self, item: QueueItem, must_not_block: Callable[[], bool]) -> bool: ...

    def flush(self, timeout: float | None) -> None: ...


class Link(NamedTuple):
    output: str
    target: Links
    input: str
    autorun: bool


class Links:
    """One pipeline's links and standing inputs. `started` is None until its first start."""

    def __init__(self, id: str) -> None:
        self._id = id
        self.outgoing: list[Link] = []
        self._sources: WeakSet[Links] = WeakSet()  # Sources of incoming autorun links.
        # These dicts are copy-on-write, so readers need no lock.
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
        """Return the started pipelines that trigger runs of this one, in topological order."""
        found = dependencies_first(self, lambda links: list(links._sources))
        return [links.started for links in found[:-1] if links.started is not None]

    def with_standing_inputs(self, run_inputs: Values) -> Values:
        """Return a run's inputs, plus the standing inputs that they do not override."""
        others = self.standing | self._linked
        return (
            run_inputs | {k: x for k, x in others.items() if k not in run_inputs}
            if others
            else run_inputs
        )

    def with_feedback(self, run_inputs: Values) -> Values:
        """Refresh a queued run's feedback inputs, which may have changed since it was queued."""
        own = (link.input for link in self.outgoing if link.target is self)
        linked = self._linked
        return run_inputs | {name: linked[name] for name in own if name in linked}

    def set(self, name: str, value: Value) -> None:
        with self._lock:
            self.standing = self.standing | {name: value}
            self._linked = {k: x for k, x in self._linked.items() if k != name}

    def clear(self) -> None:
        with self._lock:
            self.standing, self._linked = {}, {}

    def consume(self, used: Values) -> None:
        """Remove the linked inputs that a run used, unless they have been replaced since."""
        with self._lock:
            self._linked = {k: x for k, x in self._linked.items() if x is not used.get(k)}

    def forward(self, result: Values, at: Time | None, items: Sequence[QueueItem]) -> None:
        """Forward the result of the frames `items`, or of `run_once` if there are none.

        A queued run carries along the inputs that its frame has set further downstream, because
        later frames may overwrite them before it gets there.
        """
        links = [link for link in self.outgoing if link.output in result]
        run_inputs: dict[Links, Values] = {}
        for link in links:
            run_inputs.setdefault(link.target, {})[link.input] = result[link.output]
        for target, own in run_inputs.items():  # Set all inputs before any run can read one.
            with target._lock:
                target._linked = target._linked | own
        linked = dict(items[0].linked or {}) if items else {}
        for target, own in run_inputs.items():
            linked[target] = linked.get(target, {}) | own
        live = all(item.live for item in items)
        for target in dict.fromkeys(link.target for link in links if link.autorun):
            inputs = target.with_standing_inputs(linked[target])
            item = QueueItem(None, inputs, at, time.perf_counter(), live=live, linked=linked)
            self._send(item, target, is_streamed=bool(items))

    def forward_error(self, error: BaseException, *, live: bool) -> None:
        """Forward the error of a failed frame or stream to the readers of downstream pipelines."""
        for target in dict.fromkeys(link.target for link in self.outgoing if link.autorun):
            item = QueueItem(None, {}, None, time.perf_counter(), error, live)
            self._send(item, target, is_streamed=True)

    def runs(self, other: Links) -> bool:
        """Return whether `other` is this pipeline, or is reachable through autorun links."""
        return (other is self or bool(other._sources)) and reaches(
            self, other, lambda links: (x.target for x in links.outgoing if x.autorun)
        )

    def _send(self, item: QueueItem, target: Links, *, is_streamed: bool) -> None:
        """Queue a run of the target.

        A stopped target counts a stream's frame as dropped, and ignores a `run_once` result.
        """
        if (started := target.started) is None:
            return
        if is_streamed and self.started is not None:
            started.enqueue(item, self.started.must_not_block)
        elif not started.is_stopping:
            started.enqueue(item, never)


def check_synchronized(pipelines: Iterable[Links], added: Sequence[Edge] = ()) -> None:
    """Raise PortError if these pipelines' links, plus `added`, would mix different frames."""
    found: dict[Links, None] = {}
    pending = list(pipelines)
    while pending:
        if (links := pending.pop()) not in found:
            found[links] = None
            pending += [*links._sources, *(link.target for link in links.outgoing)]
    edges = [Edge(links, x.target, x.input, x.autorun) for links in found for x in links.outgoing]
    for _, error in unsynchronized_links([*edges, *added]):
        raise error


def dependencies_first(last: T, dependencies: Callable[[T], Iterable[T]]) -> list[T]:
    """Return `last` and its transitive dependencies in topological order."""
    graph: dict[T, list[T]] = {}
    pending = [last]
    while pending:
        if (node := pending.pop()) not in graph:
            graph[node] = list(dependencies(node))
            pending += graph[node]
    return list(graphlib.TopologicalSorter(graph).static_order())
