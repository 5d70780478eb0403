"""Rematerialization: finds the cheapest way for a consumer to recompute a value.

    before:  [%2 = tanh(%1); %3 = square(%2)] stores %2 and %3     [%4 = subtract(%2, %3)]
    after:   [%2 = tanh(%1)] stores %2             [%3 = square(%2); %4 = subtract(%2, %3)]

Each operand on the way is either loaded, which may make the producer store it, or recomputed in
turn. This module only proposes that cut. `inline.py` checks it and decides.
"""

from __future__ import annotations

from typing import NamedTuple

from polytape._base.symbolic.sizes import hint
from polytape._compiler.fusion.cost_model import CostModel
from polytape._compiler.fusion.dataflow import DataFlow
from polytape._compiler.fusion.fusion_graph import FusionGraph, FusionGroup
from polytape._compiler.graph.commands import fixes_layout, is_elementwise, is_view
from polytape._kernel.index import Index
from polytape._tape.graph import Command
from polytape._templates.fused import is_pointwise, leaves

_MAX_DEPTH = 24  # The commands between a value and the loads that it is recomputed from.
_CACHED_ELEMENTS = 4096  # The order in which so few elements are read does not matter.


class _Slice(NamedTuple):
    """The commands that a consumer would compute, and the values that it would newly load."""

    commands: frozenset[Command] = frozenset()
    loads: frozenset[int] = frozenset()


def cheapest_slice(
    fusion: FusionGraph, costs: CostModel, command: Command, consumer: FusionGroup
) -> list[Command] | None:
    """Return the commands with which the consumer best recomputes this one's result, if it can."""
    flow, producer = fusion.flow, fusion.producer[command.result]
    inside = set(producer.commands)
    count = costs.estimate(consumer.commands, fusion.stores(consumer)).evaluations[command.result]
    at_hand = consumer.loads.union(value for c in consumer.commands for value in c.results)
    best: dict[int, _Slice | None] = {}

    def cost(option: _Slice) -> int:
        new_stores = [value for value in option.loads if not fusion.is_stored(value)]
        arithmetic = count * sum(map(costs.op_cost, option.commands))
        return arithmetic + sum(map(costs.traffic_cost, (*option.loads, *new_stores)))

    def recompute(command: Command, depth: int) -> _Slice | None:
        if depth > _MAX_DEPTH or not is_elementwise(command):
            return None
        if fixes_layout(command) or reads_transposed(flow, command):
            return None
        commands, loads = frozenset([command]), frozenset[int]()
        for operand in flow.reads(command):
            option = obtain(operand, depth + 1)
            if option is None:
                return None
            commands, loads = commands | option.commands, loads | option.loads
        return _Slice(commands, loads)

    def obtain(value: int, depth: int) -> _Slice | None:
        if value in at_hand:
            return _Slice()
        if value not in best:
            options: list[_Slice | None] = []
            if fusion.is_stored(value) or _can_store(fusion, producer, inside, value):
                options.append(_Slice(loads=frozenset([value])))
            definition = fusion.graph.producers.get(value)
            if definition in inside:
                options.append(recompute(definition, depth))
            best[value] = min((x for x in options if x is not None), key=cost, default=None)
        return best[value]

    found = recompute(command, 0)
    return None if found is None else flow.in_order(found.commands)


def reads_transposed(flow: DataFlow, command: Command) -> bool:
    """Return whether the command reads a large operand through a transpose, uncoalesced."""
    size = flow.elements(command.result)
    for view in command.operands:
        base = flow.base(view)
        if size <= _CACHED_ELEMENTS or base is None or 2 * flow.elements(base) <= size:
            continue
        value, transposes = view, 0
        while value != base:
            definition = flow.graph.producers[value]
            transposes += definition.op.name == "permute_dims"
            (value,) = definition.operands
        if transposes == 1 or (transposes and not _keeps_neighbours(flow, view)):
            return True
    return False


def _keeps_neighbours(flow: DataFlow, view: int) -> bool:
    """Return whether a view's first two elements are adjacent in memory, as transposes cancel."""
    found = leaves(flow.graph, [(view, Index(0)), (view, Index(1))], is_view, flow.sources)
    return len(found) == 2 and abs(hint((found[0][1] - found[1][1]).constant)) == 1


def _can_store(fusion: FusionGraph, group: FusionGroup, inside: set[Command], value: int) -> bool:
    """Return whether the group's threads can each write their own elements of an intermediate."""
    size = fusion.flow.size(value)
    if fusion.producer[value] is not group or size not in group.positions:
        return False
    if group.is_split and size != group.rows:
        return False
    if group.kind == "elementwise":
        return True

    # A thread has the result of a GEMM or of a reduction only at its own index.
    def follow(command: Command) -> bool:
        return is_view(command) or (command in inside and is_pointwise(command))

    found = leaves(fusion.graph, [(value, group.positions[size])], follow, fusion.flow.sources)
    return all(
        group.positions.get(fusion.flow.size(leaf)) == index
        for leaf, index in found
        if fusion.graph.producers.get(leaf) in inside
    )
