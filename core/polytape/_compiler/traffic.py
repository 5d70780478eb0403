"""Which cluster stores each value and which load it, once several may compute it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from polytape._compiler.clusters import Cluster, Usage
from polytape._device import Limits
from polytape._tape.graph import Command


class Traffic:
    """Only a value's `home` stores it, and only while it has `readers` or is a result."""

    def __init__(self, clusters: list[Cluster], usage: Usage, limits: Limits) -> None:
        self.usage, self.limits, self._clusters = usage, limits, clusters
        self.home = {
            v: cluster for cluster in clusters for c in cluster.commands for v in c.results
        }
        self.readers: dict[int, dict[Cluster, None]] = defaultdict(dict)
        for cluster in clusters:
            cluster.reads = set()
            self._set(cluster, cluster.commands)

    @property
    def clusters(self) -> list[Cluster]:
        return [cluster for cluster in self._clusters if cluster.commands]

    def is_stored(self, value: int) -> bool:
        return value not in self.home or value in self.usage.results or bool(self.readers[value])

    def stores(self, cluster: Cluster) -> list[int]:
        if cluster.kind == "opaque":
            return list(cluster.commands[-1].results)
        made = (value for command in cluster.commands for value in command.results)
        return [value for value in made if self.home[value] is cluster and self.is_stored(value)]

    def fits(self, cluster: Cluster, added: Iterable[Command], stores: int = 0) -> bool:
        """Whether one kernel can take more commands and stores, with a binding for scratch."""
        commands = {*cluster.commands, *added}
        bindings = len(self._loads(commands)) + len(self.stores(cluster)) + stores
        return bindings < self.limits.bindings and self.usage.is_modest(commands)

    def adopt(self, cluster: Cluster, added: Iterable[Command]) -> None:
        """Have the cluster compute these for itself. Call `prune` on their home afterwards."""
        self._set(cluster, {*cluster.commands, *added})

    def merge(self, host: Cluster, guest: Cluster) -> None:
        own = [v for command in guest.commands for v in command.results if self.home[v] is guest]
        self.home.update(dict.fromkeys(own, host))
        self.adopt(host, guest.commands)
        self._set(guest, ())

    def prune(self, cluster: Cluster) -> None:
        """Drop the work that leads to nothing which is stored, here and then further up."""
        pending = [cluster]
        while pending:
            cluster = pending.pop()
            if cluster.kind == "opaque" or not cluster.commands:
                continue
            live, kept, before = set(self.stores(cluster)), [], cluster.reads
            for command in reversed(cluster.commands):
                if not live.isdisjoint(command.results):
                    kept.append(command)
                    live.update(self.usage.reads(command))
            self._set(cluster, kept)
            pending += [self.home[v] for v in before - cluster.reads if not self.is_stored(v)]

    def _loads(self, commands: Iterable[Command]) -> set[int]:
        read = {value for command in commands for value in self.usage.reads(command)}
        return read.difference(value for command in commands for value in command.results)

    def _set(self, cluster: Cluster, commands: Iterable[Command]) -> None:
        cluster.commands = sorted(commands, key=self.usage.position.__getitem__)
        before, cluster.reads = cluster.reads, self._loads(cluster.commands)
        for value in before - cluster.reads:
            del self.readers[value][cluster]
        for value in cluster.reads - before:
            self.readers[value][cluster] = None
