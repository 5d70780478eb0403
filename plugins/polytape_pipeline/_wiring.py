"""The rules of connections, which a pipeline and a network's validator share."""

from __future__ import annotations

import graphlib
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polytape_pipeline._errors import PortError, hint, listed


class Connection(NamedTuple):
    source: str
    output: str
    target: str
    input: str


def output_of(stage: str, ports: Sequence[str], given: str | None) -> str:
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
    return given if given is not None else ports[0] if len(ports) == 1 else "output"


def input_of(stage: str, ports: Sequence[str], given: str | None) -> str:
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
    return given if given is not None else ports[0] if len(ports) == 1 else "input"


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
