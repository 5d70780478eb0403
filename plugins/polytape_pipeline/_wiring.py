"""The rules of connections, which a pipeline and a network's validator share."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

from polytape_pipeline._errors import PortError, hint, listed

T = TypeVar("T")


class Connection(NamedTuple):
    source: str
    output: str
    target: str
    input: str


class Connections:
    """Those of a pipeline. They make no loop, and feed no input twice."""

    def __init__(self, connections: Iterable[Connection] = ()) -> None:
        self.all: list[Connection] = []
        self._inputs: dict[str, set[str]] = {}
        self._targets: dict[str, list[str]] = {}
        for connection in connections:
            self._enter(connection)

    @property
    def edges(self) -> list[tuple[str, str]]:
        return [(x.source, x.target) for x in self.all]

    def add(self, connection: Connection) -> None:
        source, _, target, input = connection
        if input in self._inputs.get(target, ()):
            raise fed_twice(target, input)
        # No search is long for a chain, from whichever end it is made.
        may_loop = source == target or source in self._inputs
        if may_loop and reaches(target, source, lambda stage: self._targets.get(stage, ())):
            edges = [*self.edges, (source, target)]
            ordered(dict.fromkeys(name for edge in edges for name in edge), edges)  # It raises.
        self._enter(connection)

    def without(self, stage: str) -> Connections:
        return Connections(x for x in self.all if stage not in (x.source, x.target))

    def _enter(self, connection: Connection) -> None:
        self.all.append(connection)
        self._inputs.setdefault(connection.target, set()).add(connection.input)
        self._targets.setdefault(connection.source, []).append(connection.target)


def reaches(start: T, goal: T, following: Callable[[T], Iterable[T]]) -> bool:
    """Whether a path leads from the one to the other, or they are the same."""
    found, pending = {start}, [start]
    while pending:
        new = set(following(pending.pop())) - found
        found |= new
        pending += new
    return goal in found


def output_of(stage: str, ports: Collection[str], given: str | None) -> str:
    ports = ports or ["output"]
    if given is None and len(ports) > 1 and "output" not in ports:
        raise PortError(
            f"the stage {stage!r} has the outputs {listed(ports)}: name one",
            "CONNECTION_AMBIGUOUS_OUTPUT",
        )
    if given is not None and given not in ports:
        raise PortError(
            f"the stage {stage!r} has no output {given!r}; {hint(given, ports)}",
            "CONNECTION_UNKNOWN_OUTPUT",
        )
    return given if given is not None else next(iter(ports)) if len(ports) == 1 else "output"


def input_of(stage: str, ports: Collection[str], given: str | None) -> str:
    """A stage with no ports takes any name."""
    if given is None and len(ports) > 1 and "input" not in ports:
        raise PortError(
            f"the stage {stage!r} has the inputs {listed(ports)}: name one",
            "CONNECTION_AMBIGUOUS_INPUT",
        )
    if given is not None and ports and given not in ports:
        raise PortError(
            f"the stage {stage!r} has no input {given!r}; {hint(given, ports)}",
            "CONNECTION_UNKNOWN_INPUT",
        )
    return given if given is not None else next(iter(ports)) if len(ports) == 1 else "input"


def fed_twice(stage: str, name: str) -> PortError:
    message = f"the input {name!r} of the stage {stage!r} has a connection already"
    return PortError(message, "CONNECTION_DUPLICATE_INPUT")


def ordered(
    names: Iterable[str], edges: Iterable[tuple[str, str]], what: str = "connections"
) -> list[str]:
    """Each time, the first of the names whose sources have all been taken."""
    places = {name: place for place, name in enumerate(names)}
    sources: dict[str, list[str]] = {name: [] for name in places}
    for source, target in edges:
        sources[target].append(source)
    sorter = graphlib.TopologicalSorter(sources)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        loop = " -> ".join(error.args[1])
        raise PortError(f"the {what} make a loop: {loop}", "CONNECTION_CYCLE") from None
    ready: list[tuple[int, str]] = []
    found = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (places[name], name))
        found.append(heapq.heappop(ready)[1])
        sorter.done(found[-1])
    return found
