"""Port resolution and ordering for connections, shared by pipelines and the network validator."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeVar

from polytape_pipeline._errors import PortError, join_names, suggestion

T = TypeVar("T")


class Connection(NamedTuple):
    source: str
    output: str
    target: str
    input: str


class Connections:
    """A pipeline's connections, which are acyclic and feed each input at most once."""

    def __init__(self, connections: Iterable[Connection] = ()) -> None:
        self.all: list[Connection] = []
        self._inputs: dict[str, set[str]] = {}
        self._targets: dict[str, list[str]] = {}
        for connection in connections:
            self._insert(connection)

    @property
    def edges(self) -> list[tuple[str, str]]:
        return [(x.source, x.target) for x in self.all]

    def add(self, connection: Connection) -> None:
        source, _, target, input = connection
        if input in self._inputs.get(target, ()):
            raise duplicate_input_error(target, input)
        # This shortcut keeps building a chain linear, whichever end it is built from.
        may_form_cycle = source == target or source in self._inputs
        if may_form_cycle and reaches(target, source, lambda stage: self._targets.get(stage, ())):
            edges = [*self.edges, (source, target)]
            # Raises the error that names the cycle.
            topological_order(dict.fromkeys(name for edge in edges for name in edge), edges)
        self._insert(connection)

    def without(self, stage: str) -> Connections:
        return Connections(x for x in self.all if stage not in (x.source, x.target))

    def _insert(self, connection: Connection) -> None:
        self.all.append(connection)
        self._inputs.setdefault(connection.target, set()).add(connection.input)
        self._targets.setdefault(connection.source, []).append(connection.target)


def reaches(start: T, goal: T, successors: Callable[[T], Iterable[T]]) -> bool:
    """Return whether `goal` is `start` or is reachable from it."""
    found, pending = {start}, [start]
    while pending:
        new = set(successors(pending.pop())) - found
        found |= new
        pending += new
    return goal in found


def resolve_output(stage: str, ports: Collection[str], name: str | None) -> str:
    """Resolve the output port that a connection names or implies."""
    ports = ports or ["output"]
    if name is None and len(ports) > 1 and "output" not in ports:
        raise PortError(
            f"the stage {stage!r} has the outputs {join_names(ports)}: name one",
            "CONNECTION_AMBIGUOUS_OUTPUT",
        )
    if name is not None and name not in ports:
        raise PortError(
            f"the stage {stage!r} has no output {name!r}; {suggestion(name, ports)}",
            "CONNECTION_UNKNOWN_OUTPUT",
        )
    return name if name is not None else next(iter(ports)) if len(ports) == 1 else "output"


def resolve_input(stage: str, ports: Collection[str], name: str | None) -> str:
    """Resolve the input port of a connection. A stage without ports accepts any name."""
    if name is None and len(ports) > 1 and "input" not in ports:
        raise PortError(
            f"the stage {stage!r} has the inputs {join_names(ports)}: name one",
            "CONNECTION_AMBIGUOUS_INPUT",
        )
    if name is not None and ports and name not in ports:
        raise PortError(
            f"the stage {stage!r} has no input {name!r}; {suggestion(name, ports)}",
            "CONNECTION_UNKNOWN_INPUT",
        )
    return name if name is not None else next(iter(ports)) if len(ports) == 1 else "input"


def duplicate_input_error(stage: str, name: str) -> PortError:
    message = f"the input {name!r} of the stage {stage!r} is already connected"
    return PortError(message, "CONNECTION_DUPLICATE_INPUT")


def topological_order(
    names: Iterable[str], edges: Iterable[tuple[str, str]], what: str = "connections"
) -> list[str]:
    """Sort names topologically, breaking ties by their original order."""
    positions = {name: position for position, name in enumerate(names)}
    sources: dict[str, list[str]] = {name: [] for name in positions}
    for source, target in edges:
        sources[target].append(source)
    sorter = graphlib.TopologicalSorter(sources)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(error.args[1])
        raise PortError(f"the {what} form a cycle: {cycle}", "CONNECTION_CYCLE") from None
    ready: list[tuple[int, str]] = []
    found = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, (positions[name], name))
        found.append(heapq.heappop(ready)[1])
        sorter.done(found[-1])
    return found
