"""Inlining: consumers compute a value for themselves, so that its producer need not store it.

    before:  [%1 = layer_norm(%0)]  [%2 = matmul(%1, %q)]  [%3 = matmul(%1, %k)]
    after:   [%1 = layer_norm(%0); %2 = matmul(%1, %q)]  [%1 = layer_norm(%0); %3 = matmul(%1, %k)]

Inlining a whole producer is prologue fusion. Inlining part of one is rematerialization: a backward
pass then keeps an activation's input instead of its intermediate results. Both may compute an
element several times, so `try_inline` checks that it is legal and the cost model decides.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from polytape._compiler.fusion.cost_model import CostModel
from polytape._compiler.fusion.fusion_graph import FusionGraph, FusionGroup, Rejected
from polytape._compiler.fusion.reasons import Reason
from polytape._compiler.fusion.rematerialize import cheapest_slice, reads_transposed
from polytape._compiler.graph.commands import (
    fixes_layout,
    is_elementwise,
    is_reduction,
    updates_in_place,
)
from polytape._tape.graph import Command


class Fused(NamedTuple):
    """The outcome of a legal attempt to inline: the cost that it adds to the consumer."""

    added_cost: int


def inline_producers(fusion: FusionGraph) -> None:
    """Inline producers wherever that lowers the cost.

    The pass runs from the last command to the first, so that a value which rematerialization comes
    to store is still visited afterwards.
    """
    costs, visited = CostModel(fusion), set[FusionGroup]()
    for command in reversed(fusion.flow.commands):
        if not command.results or not fusion.consumers[command.result]:
            continue
        value, producer = command.result, fusion.producer[command.result]
        # The concatenation of a long list already has all the bindings that a kernel can have.
        if any(len(x.loads) >= fusion.spec.bindings for x in fusion.consumers[value]):
            fusion.reject(value, fusion.flow.users[value], Reason.BINDINGS)
            continue
        if producer not in visited:
            visited.add(producer)
            _fuse_prologue(fusion, costs, producer)
        if fusion.consumers[value] and is_elementwise(command):
            _rematerialize(fusion, costs, command)


def try_inline(
    fusion: FusionGraph, costs: CostModel, producer: Sequence[Command], consumer: FusionGroup
) -> Fused | Rejected:
    """Check whether the consumer can compute these commands of a producer, and price that."""
    computed = {value for command in producer for value in command.results}
    anchor = next((c for c in reversed(consumer.commands) if not is_elementwise(c)), None)
    prologue = None if anchor is None else costs.prologue(anchor)
    if prologue is not None and not prologue.reads:
        return Rejected(Reason.NO_PROLOGUE)
    if anchor and updates_in_place(anchor) and fusion.flow.base(anchor.operands[0]) in computed:
        return Rejected(Reason.IN_PLACE)
    if any(map(fixes_layout, producer)) and not any(c.op.is_inline for c in producer):
        return Rejected(Reason.LAYOUT)

    commands, stores = (
        fusion.flow.in_order({*consumer.commands, *producer}),
        fusion.stores(consumer),
    )
    rejected = fusion.check_limits(commands, len(stores))
    if rejected is not None:
        return rejected
    # A GEMV that already has reductions in its prologue must accept them again with the new work.
    if any(map(is_reduction, commands if consumer.kind == "gemm" else producer)):
        accepts = None if prologue is None else prologue.accepts_reductions
        if accepts is None or not accepts(fusion.extract(commands, stores)[0], fusion.spec):
            return Rejected(Reason.GEMM_OPERAND if consumer.kind == "gemm" else Reason.NO_PROLOGUE)
    before = costs.estimate(consumer.commands, stores).cost
    return Fused(costs.estimate(commands, stores).cost - before)


def _fuse_prologue(fusion: FusionGraph, costs: CostModel, producer: FusionGroup) -> None:
    """Try to inline a whole elementwise producer, or all that depends on its reductions."""
    values = fusion.stores(producer)
    if producer.kind == "reduction" and not producer.is_split:
        reduced = _results_of_reductions(fusion, producer)
        values = [value for value in values if value in reduced]
    elif producer.kind != "elementwise":
        return
    consumers = dict.fromkeys(c for value in values for c in fusion.consumers[value])
    slices = {
        consumer: fusion.flow.backward_slice(producer.commands, consumer.loads)
        for consumer in consumers
    }
    _inline_if_cheaper(fusion, costs, producer, values, slices)


def _rematerialize(fusion: FusionGraph, costs: CostModel, command: Command) -> None:
    """Try to have every consumer of the command's result recompute it in the cheapest way."""
    slices = {}
    for consumer in fusion.consumers[command.result]:
        commands = cheapest_slice(fusion, costs, command, consumer)
        if commands is None:
            return
        slices[consumer] = commands
    _inline_if_cheaper(fusion, costs, fusion.producer[command.result], [command.result], slices)


def _inline_if_cheaper(
    fusion: FusionGraph,
    costs: CostModel,
    producer: FusionGroup,
    values: Collection[int],
    slices: dict[FusionGroup, list[Command]],
) -> None:
    """Give each consumer its slice of the producer, or record why `values` stay in memory."""
    if not values or not fusion.flow.results.isdisjoint(values):
        return
    stores_before = fusion.stores(producer)
    saved = {
        value
        for consumer, commands in slices.items()
        for value in fusion.flow.loads({*consumer.commands, *commands})
        if not fusion.is_stored(value)
    }
    stores = saved.union(stores_before).difference(values)
    remaining = fusion.flow.backward_slice(producer.commands, stores)
    is_move = len(slices) == 1 and not remaining

    def reject(reason: Reason) -> None:
        # For a GEMM's epilogue, the reason that vertical fusion recorded says more.
        replace = producer.kind == "elementwise"
        for value in values:
            fusion.reject(value, fusion.flow.users[value], reason, replace=replace)

    rejected = fusion.check_limits(remaining, len(stores)) if saved else None
    if rejected is not None:
        return reject(rejected.reason)
    cost = (
        costs.estimate(remaining, stores).cost
        - costs.estimate(producer.commands, stores_before).cost
    )
    depths = {}
    for consumer, commands in slices.items():
        depths[consumer] = _depth(fusion, producer, consumer, values) - is_move
        if depths[consumer] > fusion.recomputed_kernels:
            return reject(Reason.RECOMPUTATION_DEPTH)
        if not is_move and any(reads_transposed(fusion.flow, c) for c in commands):
            return reject(Reason.OTHER_THREADS)
        outcome = try_inline(fusion, costs, commands, consumer)
        if isinstance(outcome, Rejected):
            return reject(outcome.reason)
        cost += outcome.added_cost
    if cost >= 0:
        return reject(Reason.COST)

    # What kept a GEMM or a reduction apart from its consumers still holds for the values it saves.
    reason = Reason.SAVED if producer.kind == "elementwise" else fusion.reason(min(values))
    for consumer, commands in slices.items():
        fusion.duplicate(consumer, commands)
        consumer.recomputed.update(dict.fromkeys(commands, depths[consumer]))
        for value in consumer.loads:
            fusion.reject(value, commands, reason, replace=False)
    fusion.prune(producer)


def _depth(
    fusion: FusionGraph, producer: FusionGroup, consumer: FusionGroup, values: Collection[int]
) -> int:
    """Count the kernels that the consumer would recompute in a row, the producer included."""
    inside = set(producer.commands)
    users = {user for value in values for user in fusion.flow.users[value]}
    return max(
        consumer.recomputed.get(user, 0) + (user not in inside)
        for user in users.intersection(consumer.commands)
    )


def _results_of_reductions(fusion: FusionGraph, group: FusionGroup) -> set[int]:
    """Return the group's values that depend on one of its reductions."""
    reduced: set[int] = set()
    for command in group.commands:
        if not is_elementwise(command) or not reduced.isdisjoint(fusion.flow.reads(command)):
            reduced.add(command.result)
    return reduced
