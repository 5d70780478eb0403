"""Has a value's readers compute it for themselves, where that moves fewer bytes than storing it.

This is what keeps a backward pass from holding each step of an activation or a norm in float32.
"""

from __future__ import annotations

from typing import NamedTuple

from polytape._base.op import Contraction
from polytape._compiler.clusters import MAX_COMMANDS, Cluster, Usage, is_elementwise
from polytape._compiler.cost import BYTE, LAUNCH, Costs, demand, is_layout, must_be_stored
from polytape._compiler.materialize import is_view, takes_fused
from polytape._compiler.traffic import Traffic
from polytape._tape.graph import Command
from polytape._templates.fused import is_pointwise, leaves

_SMALL = 4096  # So few elements cost a launch, and next to nothing else.
_SHARERS = 128
_DEPTH = 24  # Of the commands between a value and what it is computed from.
# Kernels in a row whose work one may repeat. A decoder gains up to here, and without a bound each
# step of a recurrence would redo all those before it.
_HOMES = 5


class _Way(NamedTuple):
    """A reader's way to a value: what it computes, and what it loads that it did not before."""

    cost: int
    commands: frozenset[Command] = frozenset()
    loads: frozenset[int] = frozenset()


def recompute(traffic: Traffic, costs: Costs) -> None:
    """From last to first, so that a value which comes to be stored gets its own turn."""
    usage, repeats = traffic.usage, dict[tuple[Cluster, Command], int]()
    for command in reversed(usage.commands):
        value = command.result if _is_cheap(command) else None
        if value is not None and value not in usage.results and traffic.readers[value]:
            _Trial(traffic, costs, command, repeats).settle()


def _is_cheap(command: Command) -> bool:
    return is_elementwise(command) and not is_layout(command)


class _Trial:
    """`repeats` says, of a command that a cluster has adopted, how many kernels back it is."""

    def __init__(
        self,
        traffic: Traffic,
        costs: Costs,
        command: Command,
        repeats: dict[tuple[Cluster, Command], int],
    ) -> None:
        self.traffic, self.costs, self.command, self.repeats = traffic, costs, command, repeats
        self.usage, self.graph = traffic.usage, traffic.usage.graph
        self.home = traffic.home[command.result]
        self.inside = set(self.home.commands)
        self.small = self.usage.size(command.result) <= _SMALL
        self._storable: dict[int, bool] = {}

    def settle(self) -> None:
        traffic, value = self.traffic, self.command.result
        ways, back = {}, {reader: self._back(reader) for reader in traffic.readers[value]}
        if max(back.values()) > _HOMES:
            return
        for reader in traffic.readers[value]:
            if (way := self._way(reader)) is None:
                return
            ways[reader] = way
        new = {v for way in ways.values() for v in way.loads if not traffic.is_stored(v)}
        cost = sum(way.cost for way in ways.values()) + sum(map(self._moving, new))
        if (
            cost < self._moving(value) * (1 + len(ways)) + self._launch()
            and traffic.fits(self.home, (), len(new) - 1)
            and all(traffic.fits(reader, way.commands) for reader, way in ways.items())
        ):
            for reader, way in ways.items():
                traffic.adopt(reader, way.commands)
                self.repeats.update({(reader, command): back[reader] for command in way.commands})
            traffic.prune(self.home)

    def _users(self, reader: Cluster) -> list[Command]:
        return [c for c in reader.commands if self.command.result in self.usage.reads(c)]

    def _back(self, reader: Cluster) -> int:
        return max(
            self.repeats.get((reader, user), 0) + (user not in self.inside)
            for user in self._users(reader)
        )

    def _launch(self) -> int:
        """This value's share of the launch that is saved if its home has nothing left to do."""
        if not self.small or self.home.kind != "map":
            return 0
        stores = self.traffic.stores(self.home)
        # Else a long chain would pass from each full kernel to the next, a command at a time.
        if len(stores) == 1 and any(
            len({*reader.commands, *self.home.commands}) > MAX_COMMANDS
            for reader in self.traffic.readers[self.command.result]
        ):
            return 0
        return LAUNCH // len(stores) if self.usage.results.isdisjoint(stores) else 0

    def _moving(self, value: int) -> int:
        return self.graph.values[value].nbytes * BYTE

    def _way(self, reader: Cluster) -> _Way | None:
        usage, value = self.usage, self.command.result
        if usage.is_wide(reader.commands[-1], self.traffic.limits):
            return None
        users = self._users(reader)
        closed = reader.kind == "opaque" and not (self.small and takes_fused(reader.commands[-1]))
        if (
            closed
            or any(must_be_stored(usage, value, user) for user in users)
            or _reaches_product(reader, users, usage)
        ):
            return None
        count = demand(usage, reader.commands, self.traffic.stores(reader))[value]
        if reader.kind == "opaque":  # Its loops keep so small a value, rather than make it again.
            count = min(count, _SHARERS * usage.size(value))
        has = reader.reads.union(v for command in reader.commands for v in command.results)
        known: dict[int, _Way | None] = {}

        def priced(commands: frozenset[Command], loads: frozenset[int]) -> _Way:
            work = count * sum(map(self.costs.of, commands))
            return _Way(work + sum(map(self._moving, loads)), commands, loads)

        def with_stores(way: _Way) -> int:
            fresh = (v for v in way.loads if not self.traffic.is_stored(v))
            return way.cost + sum(map(self._moving, fresh))

        def computed(command: Command, depth: int) -> _Way | None:
            if depth > _DEPTH or not (_is_cheap(command) and self._keeps_order(command)):
                return None
            commands, loads = frozenset([command]), frozenset[int]()
            for operand in usage.reads(command):
                if (way := best(operand, depth + 1)) is None:
                    return None
                commands, loads = commands | way.commands, loads | way.loads
            return priced(commands, loads)

        def best(operand: int, depth: int) -> _Way | None:
            if operand in has:
                return _Way(0)
            if operand not in known:
                ways = [priced(frozenset(), frozenset([operand]))] * self._can_load(operand)
                if (maker := self.graph.producers.get(operand)) in self.inside:
                    ways += filter(None, [computed(maker, depth)])
                known[operand] = min(ways, key=with_stores, default=None)
            return known[operand]

        return computed(self.command, 0)

    def _keeps_order(self, command: Command) -> bool:
        """Whether it reads no large operand across its order, as a transpose would."""
        for view in command.operands:
            base = self.usage.base(view)
            if (
                self.small
                or base is None
                or 2 * self.usage.size(base) <= self.usage.size(command.result)
            ):
                continue
            while view != base:
                maker = self.graph.producers[view]
                if maker.op.name == "permute_dims":
                    return False
                (view,) = maker.operands
        return True

    def _can_load(self, value: int) -> bool:
        if value not in self._storable:
            self._storable[value] = self.traffic.is_stored(value) or self._can_store(value)
        return self._storable[value]

    def _can_store(self, value: int) -> bool:
        """Whether each of the home's threads has what it takes for its own elements of it."""
        home, size = self.home, self.usage.size(value)
        if self.traffic.home[value] is not home or size not in home.positions:
            return False
        if home.long and size != min(home.positions):
            return False
        if home.kind == "map":  # It has no anchor, which could be needed at another position.
            return True

        def follow(command: Command) -> bool:
            return is_view(command) or (command in self.inside and is_pointwise(command))

        read = leaves(self.graph, [(value, home.positions[size])], follow)
        return all(
            home.positions.get(self.usage.size(leaf)) == position
            for leaf, position in read
            if self.graph.producers.get(leaf) in self.inside
        )


def _reaches_product(reader: Cluster, users: list[Command], usage: Usage) -> bool:
    """Whether these commands are on the way into a matmul, which reads each element many times."""
    if reader.kind != "product":
        return False
    reached = {value for user in users for value in user.results}
    for command in reader.commands:
        if command in users or not reached.isdisjoint(usage.reads(command)):
            if isinstance(command.op.lowering, Contraction):
                return True
            reached.update(command.results)
    return False
