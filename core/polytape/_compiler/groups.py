"""Turns clusters into self-contained groups, in the order in which they will run."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from polytape._compiler.clusters import Cluster
from polytape._compiler.materialize import is_view
from polytape._compiler.traffic import Traffic
from polytape._tape.graph import Graph, extract
from polytape._templates.fused import anchors


@dataclass(frozen=True, eq=False)
class Group:
    """A body, and the places that its inputs and outputs are in. A place starts as a value."""

    body: Graph
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    hoisted: bool = False

    @property
    def name(self) -> str:
        """The ops that matter most in it."""
        commands = anchors(self.body) or [c for c in self.body.commands if not is_view(c)]
        return "_".join(list(dict.fromkeys(command.op.name for command in commands))[:4])


def ordered_groups(traffic: Traffic) -> list[Group]:
    """Tape order where the data allows, with each update after the readers of the old state."""

    def start(cluster: Cluster) -> int:
        """Work that it only repeats does not make a cluster early, and nor does a factor's."""
        own = [c for c in cluster.commands if all(traffic.home[v] is cluster for v in c.results)]
        return traffic.usage.position[next((c for c in own if c.op.has_kernels), own[0])]

    groups = [Group(*body_of(c, traffic)) for c in sorted(traffic.clusters, key=start)]
    return [groups[i] for i in _order(groups, traffic.usage.graph)]


def body_of(cluster: Cluster, traffic: Traffic) -> tuple[Graph, tuple[int, ...], tuple[int, ...]]:
    """The cluster's commands and views as a graph, and the values that go in and come out."""
    graph, commands = traffic.usage.graph, set(cluster.commands)
    stack = [value for command in commands for value in command.operands]
    while stack:
        view = graph.producers.get(stack.pop())
        if view is not None and is_view(view) and view not in commands:
            commands.add(view)
            stack += view.operands
    ordered = sorted(commands, key=traffic.usage.position.__getitem__)
    operands = (value for command in ordered for value in command.operands)
    inputs = tuple(dict.fromkeys(value for value in operands if value in cluster.reads))
    outputs = tuple(traffic.stores(cluster))
    return extract(graph, ordered, inputs, outputs), inputs, outputs


def _order(groups: list[Group], graph: Graph) -> list[int]:
    maker = {value: i for i, group in enumerate(groups) for value in group.outputs}
    must: list[set[int]] = [{maker[v] for v in group.inputs if v in maker} for group in groups]
    effects = [i for i, g in enumerate(groups) if any(c.op.effects for c in g.body.commands)]
    for earlier, later in pairwise(effects):
        must[later].add(earlier)
    should = [set(needs) for needs in must]
    for i, group in enumerate(groups):
        for value in group.inputs:
            if (writer := maker.get(graph.updates.get(value, -1), i)) != i:
                should[writer].add(i)
    followers = defaultdict(list)
    for i, needs in enumerate(should):
        for need in needs:
            followers[need].append(i)

    # A swap of two tensors leaves nothing preferred. The update that then goes early costs a copy,
    # so it is the smallest that is possible.
    updates = set(graph.updates.values())
    copied = [sum(graph.values[v].nbytes for v in g.outputs if v in updates) for g in groups]
    preferred = [(0, i) for i, needs in enumerate(should) if not needs]
    possible = sorted((copied[i], i) for i, needs in enumerate(must) if not needs)
    done: dict[int, None] = {}
    while len(done) < len(groups):
        _, i = heapq.heappop(preferred or possible)
        if i in done:
            continue
        done[i] = None
        for follower in followers[i]:
            ways = (should[follower], preferred, 0), (must[follower], possible, copied[follower])
            for needs, heap, cost in ways:
                needs.discard(i)
                if not needs:
                    heapq.heappush(heap, (cost, follower))
    return list(done)
