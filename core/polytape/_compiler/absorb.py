"""Moves the norm of a single row into the matrix-vector products that read it.

Each of their workgroups then works it out anew while it waits for its weights, which costs less
than a launch.
"""

from __future__ import annotations

from polytape._base.op import Contraction
from polytape._compiler.clusters import Cluster
from polytape._compiler.groups import body_of
from polytape._compiler.traffic import Traffic
from polytape._tape.graph import Command
from polytape._templates.matvec import can_absorb

_POOLED_BYTES = 12  # The template has room for three reductions in float32.


def absorb(traffic: Traffic) -> None:
    for home in traffic.clusters:
        if home.kind != "reduce" or min(home.positions) != 1:
            continue
        normed = [v for v in _after_reductions(traffic, home) if traffic.home[v] is home]
        readers = dict.fromkeys(reader for value in normed for reader in traffic.readers[value])
        needs = {reader: _behind(traffic, home, reader.reads) for reader in readers}
        if traffic.usage.results.isdisjoint(normed) and all(
            _takes(traffic, reader, commands, max(home.positions))
            for reader, commands in needs.items()
        ):
            for reader, commands in needs.items():
                traffic.adopt(reader, commands)
            traffic.prune(home)


def _after_reductions(traffic: Traffic, home: Cluster) -> list[int]:
    found: dict[int, None] = {}
    for command in home.commands:
        if command.op.has_kernels or not found.keys().isdisjoint(traffic.usage.reads(command)):
            found[command.result] = None
    return list(found)


def _behind(traffic: Traffic, home: Cluster, values: set[int]) -> list[Command]:
    needed, found = set(values), []
    for command in reversed(home.commands):
        if command.result in needed:
            found.append(command)
            needed.update(traffic.usage.reads(command))
    return found


def _takes(traffic: Traffic, reader: Cluster, commands: list[Command], length: int) -> bool:
    kernels = [command for command in reader.commands if command.op.has_kernels]
    pooled = [traffic.usage.graph.values[c.result].dtype for c in commands if c.op.has_kernels]
    return (
        sum(max(dtype.itemsize, 4) for dtype in pooled) <= _POOLED_BYTES
        and [type(command.op.lowering) for command in kernels] == [Contraction]
        and traffic.fits(reader, commands)
        and can_absorb(body_of(reader, traffic)[0], length, traffic.limits)
    )
