"""Gathers commands into clusters, in one pass from first to last.

A command joins a cluster that makes one of its operands if each thread then needs only the
elements that it computes itself, which the index arithmetic shows. Levels rule out cycles.
"""

from __future__ import annotations

from polytape._base.op import Contraction, Gather, Reduction
from polytape._compiler.clusters import Cluster, Usage, any_position, is_elementwise
from polytape._compiler.materialize import is_view
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._tape.graph import Command
from polytape._templates.fused import leaves, sources
from polytape._templates.reduce import Space

_MAX_WAITING = 32
_SMALL = 1 << 14


def fuse(usage: Usage, limits: Limits) -> list[Cluster]:
    fuser = _Fuser(usage, limits)
    for command in usage.commands:
        fuser.add(command)
    return list(fuser.clusters)


class _Fuser:
    def __init__(self, usage: Usage, limits: Limits) -> None:
        self.usage, self.graph, self.limits = usage, usage.graph, limits
        self.clusters: dict[Cluster, None] = {}
        self.home: dict[int, Cluster] = {}
        self.waiting: dict[int, list[Command]] = {}

    def add(self, command: Command) -> None:
        """Place a command, together with those that waited for it: its unit."""
        operands = sorted(self.usage.reads(command))
        unit = [*(c for value in operands for c in self.waiting.pop(value, ())), command]
        reads, _ = self.usage.boundary(unit)
        if self._can_wait(unit, reads):
            self.waiting[command.result] = unit
            return
        own = self._empty_cluster(command)
        if own.kind in ("map", "reduce"):
            makers = dict.fromkeys(self.home[v] for v in sorted(reads) if v in self.home)
            for host in [*sorted(makers, key=lambda cluster: -cluster.level), own]:
                if self._join(host, own, unit):
                    return
        self._commit(own, unit, [])

    def _can_wait(self, unit: list[Command], reads: set[int]) -> bool:
        """A value with one user goes wherever that user goes, and is never stored.

        One that combines several computed tensors does not wait, so that they can be freed.
        """
        command, usage = unit[-1], self.usage
        if not is_elementwise(command) or command.result in usage.results:
            return False
        (user, *others), size = usage.users[command.result], usage.size(command.result)
        views = {user.operands[slot] for slot in usage.slots(user, command.result)}
        return (
            not others
            and (is_elementwise(user) or isinstance(user.op.lowering, Reduction))
            and not (isinstance(user.op.lowering, Gather) and user.operands[0] in views)
            # Else each step of a stencil would multiply the work of those before it.
            and sum(map(usage.size, views)) <= size
            and sum(value in self.home and usage.size(value) >= size for value in reads) <= 1
            and len(reads) * len(user.operands) <= self.limits.bindings - 2
            and len(unit) < _MAX_WAITING
            and usage.is_modest([*unit, user])
        )

    def _empty_cluster(self, command: Command) -> Cluster:
        lowering = None if command.op.effects else command.op.lowering
        if isinstance(lowering, Reduction):
            space = Space.of(self.graph, command)
            row = any_position("row", space.rows)
            # A long row is split among workgroups, which leaves no room for a second pass.
            alone = 1 << 14 if self.limits.cpu else min(64 * self.limits.threads, 1 << 16)
            long = space.length > min(max(alone, 256 * space.rows), 1 << 20)
            full = space.flat(row, any_position("column", space.length))
            return Cluster("reduce", {space.rows: row, space.rows * space.length: full}, long=long)
        if not (is_elementwise(command) or isinstance(lowering, Contraction)):
            return Cluster("opaque", {})
        size = self.usage.size(command.result)
        positions = {size: any_position("element", size)}
        if isinstance(lowering, Contraction):
            return Cluster("product", positions)
        return Cluster("map", positions, tail=command in self.usage.tail)

    def _join(self, host: Cluster, own: Cluster, unit: list[Command]) -> bool:
        """Put the unit into `host` if that is sound, with what other clusters can come along."""
        root, size = unit[-1], max(own.positions)
        if host is not own and not _compatible(host, own):
            return False
        inside = set(unit)
        read = leaves(
            self.graph,
            sources(self.graph, root, host.positions[size]),
            lambda command: command in inside or is_view(command),
        )
        aligned: dict[Cluster, bool] = {}
        for value, position in sorted(read, key=lambda element: element[0]):
            if (source := self.home.get(value)) is not None:
                aligned[source] = aligned.get(source, True) and self._own(host, value, position)
        if not aligned.pop(host, True):
            return False
        if host.kind == "product" and size <= _SMALL and any(_twins(host, x) for x in aligned):
            return False
        guests = [
            source
            for source, is_aligned in aligned.items()
            if is_aligned
            and not source.sealed
            and _compatible(host, source)
            # An early reduction stays early: later clusters may need it to fuse.
            and (source.kind == "map" or source.level >= host.level)
            and all(self.home.get(value) is not host for value in source.reads)
        ]
        for taken in (guests, guests[:1], []):
            added = [*(command for guest in taken for command in guest.commands), *unit]
            reads, _ = self.usage.boundary(added)
            above = [self.home[v].level for v in reads if self.home.get(v, host) is not host]
            acyclic = not host.sealed or all(level < host.level for level in above)
            if acyclic and self.usage.fit([*host.commands, *added], self.limits):
                self._commit(host, added, taken)
                return True
        return False

    def _own(self, host: Cluster, value: int, position: Index) -> bool:
        return host.positions.get(self.usage.size(value)) == position

    def _commit(self, host: Cluster, commands: list[Command], guests: list[Cluster]) -> None:
        for guest in guests:
            del self.clusters[guest]
        self.clusters[host] = None
        host.commands += commands
        self.home.update({value: host for command in commands for value in command.results})
        for value in self.usage.boundary(commands)[0]:
            source = self.home.get(value)
            if source is not host:
                host.reads.add(value)
                if source is not None:
                    source.sealed = True
                    host.level = max(host.level, source.level + 1)


def _twins(one: Cluster, other: Cluster) -> bool:
    """Whether two products can share a launch, unless one has to wait for the other's result."""
    return other.kind == "product" and other.level == one.level


def _compatible(host: Cluster, guest: Cluster) -> bool:
    """Whether the guest's work has a place in the host's kernel."""
    if host.tail != guest.tail or host.kind == "opaque":
        return False
    if guest.kind == "reduce":
        return host.kind == "reduce" and host.positions == guest.positions and not host.long
    if guest.kind != "map":
        return False
    (size,) = guest.positions
    return size == min(host.positions) if host.long else size in host.positions
