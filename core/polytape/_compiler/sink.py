"""Moves a map into its only reader, where computing it again there is cheaper than storing it.

This is what puts work on the way into a matmul, and under a broadcast or a transpose.
"""

from __future__ import annotations

from polytape._compiler.clusters import Cluster, Usage
from polytape._compiler.cost import LAUNCH, Costs, evaluations, is_layout, must_be_stored
from polytape._compiler.materialize import takes_fused
from polytape._device import Limits


def sink(clusters: list[Cluster], usage: Usage, costs: Costs, limits: Limits) -> list[Cluster]:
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
        if usage.is_wide(reader.commands[0], limits):
            continue
        repeats = sum(evaluations(usage, value, user) for value, user in uses) - size
        if (
            (reader.kind != "opaque" or takes_fused(reader.commands[0]))
            and (repeats <= 0 or cluster not in grown)  # Repeats would multiply down a chain.
            and repeats * sum(map(costs.of, cluster.commands)) <= LAUNCH
            and not any(must_be_stored(usage, value, user) for value, user in uses)
            and (
                not any(map(is_layout, cluster.commands))
                or any(command.op.is_inline for command in cluster.commands)
            )
            and usage.fit([*cluster.commands, *reader.commands], limits)
        ):
            reader.commands += cluster.commands
            home.update(dict.fromkeys(cluster.commands, reader))
            sunk.add(cluster)
            grown.add(reader)
    return [cluster for cluster in clusters if cluster not in sunk]
