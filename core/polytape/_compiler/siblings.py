"""Joins reductions over the same rows that read what one kernel wrote, so that it is read once."""

from __future__ import annotations

from graphlib import TopologicalSorter

from polytape._compiler.clusters import Cluster
from polytape._compiler.traffic import Traffic


def join_siblings(traffic: Traffic) -> None:
    """Clusters that are equally far from the inputs cannot depend on each other."""
    makers = {
        cluster: [traffic.home[v] for v in sorted(cluster.reads) if v in traffic.home]
        for cluster in traffic.clusters
    }
    for cluster in TopologicalSorter(makers).static_order():
        cluster.level = max((maker.level + 1 for maker in makers[cluster]), default=0)
    hosts: dict[object, Cluster] = {}
    for cluster in makers:
        if cluster.kind != "reduce":
            continue
        size, rows = max(cluster.positions), tuple(cluster.positions.items())
        if any(traffic.usage.size(value) == size for value in traffic.stores(cluster)):
            continue  # With it, the other could no longer be split among workgroups.
        large = [value for value in sorted(cluster.reads) if traffic.usage.size(value) >= size]
        keys = [(cluster.level, rows, traffic.home.get(value, value)) for value in large]
        host = next((hosts[key] for key in keys if key in hosts), None)
        if host and traffic.fits(host, cluster.commands, 2 * len(traffic.stores(cluster))):
            traffic.merge(host, cluster)
        else:
            host = cluster
        hosts.update(dict.fromkeys(keys, host))
