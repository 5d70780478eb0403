"""Finds links that branch and rejoin, where a run would mix different frames of one source.

    a => left  => join      The branches are not synchronized, so the run that `left` queues
    a => right -> join      reads whichever frame `right` finished last.

Here `=>` is an autorun link and `->` only sets an input. A frame carries along the inputs that it
set upstream, so a link that only skips ahead is safe. The pipeline and the network validator share
this check.
"""

from __future__ import annotations

import graphlib
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from polytape_pipeline._errors import PortError


class Edge(NamedTuple):
    """A link between two pipelines. Its endpoints print as the pipelines' ids."""

    source: Hashable
    target: Hashable
    input: str
    autorun: bool


def unsynchronized_links(edges: Sequence[Edge]) -> Iterator[tuple[Edge, PortError]]:
    """Yield at most one unsynchronized link for each target. Autorun links must be acyclic."""
    graph = _Autoruns(edges)
    incoming: dict[Hashable, dict[str, list[Edge]]] = defaultdict(lambda: defaultdict(list))
    for edge in edges:
        # A feedback link is meant to carry an earlier frame.
        if not graph.runs(edge.target, edge.source):
            incoming[edge.target][edge.input].append(edge)
    for target, inputs in incoming.items():
        own = {(edge.source, name) for name, links in inputs.items() for edge in links}
        shared = graph.with_shared_sources({source for source, _ in own})
        suspects = {
            name: [x for x in links if x.source in shared] for name, links in inputs.items()
        }
        unpaired = (
            (trigger, edge)
            for trigger in graph.sources[target]
            if trigger in shared
            for name, links in suspects.items()
            if (trigger, name) not in own
            for edge in links
            if graph.bypasses(edge.source, trigger)
        )
        if found := next(unpaired, None):
            yield found[1], _error(*found)


def _error(trigger: Hashable, edge: Edge) -> PortError:
    return PortError(
        f"one source's frames reach '{edge.target}' through both '{trigger}' and '{edge.source}', "
        f"so a run would get the input {edge.input!r} of another frame: make the branches "
        "connected stages of one pipeline, or keep only the autorun link from the end of one "
        "chain",
        "LINK_FRAMES_UNPAIRED",
    )


class _Autoruns:
    """The graph of autorun links, with ancestors and dominators stored as bit sets."""

    def __init__(self, edges: Sequence[Edge]) -> None:
        self.sources: dict[Hashable, dict[Hashable, None]] = {
            end: {} for edge in edges for end in (edge.source, edge.target)
        }
        for edge in edges:
            if edge.autorun:
                self.sources[edge.target][edge.source] = None
        self._bits: dict[Hashable, int] = {}
        self._upstream: dict[Hashable, int] = {}  # A node counts as its own ancestor.
        self._dominators: dict[Hashable, int] = {}
        for k, node in enumerate(graphlib.TopologicalSorter(self.sources).static_order()):
            self._bits[node] = self._upstream[node] = 1 << k
            common = -1 if self.sources[node] else 0
            for source in self.sources[node]:
                self._upstream[node] |= self._upstream[source]
                common &= self._dominators[source]
            self._dominators[node] = common | 1 << k

    def runs(self, first: Hashable, last: Hashable) -> bool:
        return bool(self._bits[first] & self._upstream[last])

    def with_shared_sources(self, nodes: set[Hashable]) -> set[Hashable]:
        """Return the nodes that have a common ancestor with another of `nodes`."""
        once = twice = 0
        for node in nodes:
            twice |= once & self._upstream[node]
            once |= self._upstream[node]
        return {node for node in nodes if self._upstream[node] & twice}

    def bypasses(self, node: Hashable, last: Hashable) -> bool:
        """Return whether a frame that reaches `node` can also reach `last` by another path."""
        if self._bits[node] & self._dominators[last]:
            return False
        seen, pending = {node, last}, [last]
        while pending:
            current = pending.pop()
            if self.runs(node, current):
                new = self.sources[current].keys() - seen
                seen |= new
                pending += new
            elif self._upstream[current] & self._upstream[node]:
                return True
        return False
