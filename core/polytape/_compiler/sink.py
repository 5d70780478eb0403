"""Moves a map into its only reader, where computing it again there is cheaper than storing it.

This is what puts work on the way into a matmul, and under a broadcast or a transpose.
"""

from __future__ import annotations

from polytape._base.errors import CompileError
from polytape._base.op import Contraction, Gather, Template
from polytape._compiler.clusters import Cluster, Usage
from polytape._compiler.materialize import takes_fused
from polytape._device import Limits
from polytape._kernel import ir
from polytape._kernel.builder import Builder
from polytape._kernel.control import Variable
from polytape._kernel.scalar import constant
from polytape._tape.graph import Command, Graph
from polytape._templates.candidate import ceil_div
from polytape._templates.fused import expression

_LAUNCH = 1 << 22  # About as many scalar operations as a GPU does in the time of one launch.
_DEAR = 8
_DEAR_OPS = (
    "divide",
    "modulo",
    "fmod",
    "exp",
    "log",
    "sqrt",
    "sin",
    "cos",
    "tanh",
    "atan2",
    "erf",
    "pow",
)
_TILE = 32  # A matmul reads a factor about once for this many rows or columns of the other.


def sink(clusters: list[Cluster], usage: Usage, limits: Limits) -> list[Cluster]:
    home = {command: cluster for cluster in clusters for command in cluster.commands}
    sunk: set[Cluster] = set()
    grown: set[Cluster] = set()
    for cluster in sorted(clusters, key=lambda cluster: cluster.level):
        if cluster.kind != "map":
            continue
        _, escapes = usage.boundary(cluster.commands)
        uses = [(v, user) for v in escapes for user in usage.users[v] if home[user] is not cluster]
        readers = {home[user] for _, user in uses}
        if len(readers) != 1 or not usage.results.isdisjoint(escapes):
            continue
        (reader,), (size,) = readers, cluster.positions
        repeats = sum(_evaluations(usage, value, user) for value, user in uses) - size
        if (
            (reader.kind != "opaque" or takes_fused(reader.commands[0]))
            and (repeats <= 0 or cluster not in grown)  # Repeats would multiply down a chain.
            and repeats * sum(_cost(usage.graph, c) for c in cluster.commands) <= _LAUNCH
            and usage.fit([*cluster.commands, *reader.commands], limits)
        ):
            reader.commands += cluster.commands
            home.update(dict.fromkeys(cluster.commands, reader))
            sunk.add(cluster)
            grown.add(reader)
    return [cluster for cluster in clusters if cluster not in sunk]


def _evaluations(usage: Usage, value: int, user: Command) -> int:
    """How often the user reads an element of the value."""
    reads = [usage.size(view) * (usage.base(view) == value) for view in user.operands]
    if isinstance(user.op.lowering, Contraction):
        *_, m, n = usage.graph.values[user.result].shape
        return reads[0] * ceil_div(n, _TILE) + reads[1] * ceil_div(m, _TILE)
    if isinstance(user.op.lowering, Gather):
        return usage.size(user.result) * sum(map(bool, reads))
    if isinstance(user.op.lowering, Template) and (times := user.op.lowering.reads):
        return sum(size * times[min(i, len(times) - 1)] for i, size in enumerate(reads))
    return max(reads)


def _cost(graph: Graph, command: Command) -> int:
    """Roughly how many instructions an element takes."""
    if command.op.is_inline:
        return 0
    if isinstance(command.op.lowering, Gather):
        return _DEAR
    builder = Builder(ir.Routine(1, 1))
    try:
        with builder.active():
            scalars = [Variable(constant(0, graph.values[v].dtype)).get() for v in command.operands]
            start = len(builder.routine.body)
            expression(graph, command, scalars)
    except CompileError:
        return _LAUNCH
    ops = [getattr(statement, "op", "") for statement in builder.routine.body[start:]]
    return builder.routine.iterations + sum(_DEAR if op.startswith(_DEAR_OPS) else 1 for op in ops)
