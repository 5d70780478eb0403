"""Lets results take the place of values that nothing reads again, and of the state they update."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from polytape._base.dtypes import Spec
from polytape._base.op import Reduction
from polytape._base.registry import registry
from polytape._compiler.clusters import any_position
from polytape._compiler.groups import Group
from polytape._compiler.hoist import lasting
from polytape._compiler.materialize import is_patch
from polytape._tape.graph import Graph, single
from polytape._templates.fused import anchors, leaves
from polytape._templates.reduce import Space


def reuse_places(
    graph: Graph, groups: list[Group], in_place: Callable[[Group], bool]
) -> list[Group]:
    """The groups over places, then a copy for each update that could not be made in place."""
    last_reader = {value: i for i, group in enumerate(groups) for value in group.inputs}
    target_of = {value: target for target, value in graph.updates.items()}
    kept = {*graph.inputs, *graph.constants, *graph.results, *lasting(groups)}
    place: dict[int, int] = {}
    placed = []
    for i, group in enumerate(groups):
        free = [v for v in _read_in_step(group) if last_reader[v] == i] if in_place(group) else []
        if (under := _patched(group)) is not None and last_reader[under] == i:
            free = [under] * _read_once(group)
        for value in group.outputs:
            if (target := target_of.get(value)) is not None:
                if last_reader.get(target, -1) < i or target in free:
                    place[value] = target
            elif value not in kept:
                spare = [v for v in free if v not in kept and _alike(graph, v, value)]
                if spare:
                    free.remove(spare[0])
                    place[value] = place.get(spare[0], spare[0])
        inputs = tuple(place.get(value, value) for value in group.inputs)
        outputs = tuple(place.get(value, value) for value in group.outputs)
        if under is not None and place.get(under, under) != outputs[0]:
            source = (place.get(under, under),)
            placed.append(Group(_copy(graph.values[under]), source, outputs, group.hoisted))
        placed.append(replace(group, inputs=inputs, outputs=outputs))
    return placed + [
        Group(_copy(graph.values[value]), (value,), (target,))
        for value, target in target_of.items()
        if value not in place and graph.values[value].size
    ]


def _alike(graph: Graph, one: int, other: int) -> bool:
    first, second = graph.values[one], graph.values[other]
    return (first.size, first.dtype) == (second.size, second.dtype)


def _patched(group: Group) -> int | None:
    """The input that the group's kernels expect to find in their result's place."""
    command = group.body.commands[-1]
    if is_patch(command):
        return group.inputs[command.operands[0]]
    return None


def _read_once(group: Group) -> bool:
    """Whether nothing else in the group reads what it patches."""
    operands = [value for command in group.body.commands for value in command.operands]
    return operands.count(group.body.commands[-1].operands[0]) == 1


def _read_in_step(group: Group) -> list[int]:
    """The inputs of a map, or of reductions, that each thread reads only where it writes."""
    body, folds = group.body, anchors(group.body)
    if not all(isinstance(command.op.lowering, Reduction) for command in folds):
        return []
    size = body.values[body.outputs[0]].size
    position = row = any_position("element", size)
    if folds:
        space = Space.of(body, folds[0])
        size, row = space.rows * space.length, any_position("row", space.rows)
        position = space.flat(row, any_position("column", space.length))
    roots = [*body.outputs, *(command.operands[0] for command in folds)]
    read = leaves(body, [(v, position if body.values[v].size == size else row) for v in roots])
    elsewhere = {value for value, flat in read if flat != position}
    return [
        outer
        for inner, outer in zip(body.inputs, group.inputs, strict=True)
        if inner not in elsewhere and body.values[inner].size == size
    ]


def _copy(spec: Spec) -> Graph:
    return single(registry["copy"], [spec], {})
