"""Slice pushdown: computes only the rows of a matmul that are used, as the last token's logits are.

    %2 = matmul(norm(%1), %w)            %3 = slice(%1, the last row)
    %3 = slice(%2, the last row)    ->   %2 = matmul(norm(%3), %w)

The pass walks backwards. If all users of a value want the same rows of it, and its op works on each
row separately, then only those rows of its operands are wanted. A gather counts as a slice.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections import defaultdict
from typing import NamedTuple

from polytape._base.dtypes import Shape
from polytape._base.op import Elementwise
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.commands import is_reduction
from polytape._compiler.graph.splice import Splicer, Uses, record, splice, unchanging_state
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph
from polytape._tensor.tensor import Tensor, call

_MAX_SHARE = 1 / 2  # Of the rows. With more, reading the operands through a slice may cost more.


class _Rows(NamedTuple):
    """The same `picked` of every `length` rows, `outer` times over. `root` picks them."""

    root: Command
    outer: int
    length: int
    picked: int

    def leading_axes(self, shape: Shape) -> int | None:
        """Return how many first axes of this shape it takes to tell the rows apart."""
        sizes, total = itertools.accumulate(shape, operator.mul), self.outer * self.length
        return next((i for i, size in enumerate(sizes, 1) if size % total == 0), None)

    def narrowed(self, shape: Shape) -> Shape:
        """Return the shape of the picked rows, with the leading axes merged."""
        axes = self.leading_axes(shape)
        return math.prod(shape[:axes]) // self.length * self.picked, *shape[axes:]


def push_slices_down(graph: Graph, target: Target) -> Graph:
    roots = {c: rows for c in graph.commands if (rows := _picked_rows(graph, c))}
    if not roots or all(command.op.name != "matmul" for command in graph.commands):
        return graph
    uses, hoisted = Uses(graph), {*unchanging_state(graph, target), *graph.constants}
    for command in uses.commands:
        if hoisted.issuperset(command.operands):
            hoisted.update(command.results)
    wanted: dict[int, list[_Rows]] = defaultdict(list)
    regions: dict[_Rows, list[Command]] = defaultdict(list)
    for command in reversed(uses.commands):
        demands = wanted[command.result] if len(command.results) == 1 else []
        if demands and len(demands) == uses.count(command.result) and len(set(demands)) == 1:
            slots = _row_operands(graph, command, demands[0])
            if slots:
                regions[demands[0]].append(command)
                for slot in slots:
                    wanted[command.operands[slot]].append(demands[0])
                continue
        if command in roots and command.operands[0] not in hoisted:
            wanted[command.operands[0]].append(roots[command])
    replacements = {
        rows.root: functools.partial(_compute_rows, graph, rows, region[::-1])
        for rows, region in regions.items()
        if any(command.op.name == "matmul" for command in region)
        and (rows.root.op.name == "slice" or _fit_bindings(graph, region, target))
    }
    return splice(graph, replacements)


def _fit_bindings(graph: Graph, region: list[Command], target: Target) -> bool:
    """Return whether the operands can be tables of a gather, which binds a table whole."""
    operands = (graph.values[command.operands[0]] for command in region)
    return all(spec.nbytes <= target.spec.binding_bytes for spec in operands)


def _picked_rows(graph: Graph, command: Command) -> _Rows | None:
    if command.op.name not in ("slice", "gather"):
        return None
    whole, part = (graph.values[value].shape for value in (command.operands[0], command.result))
    if 0 in whole:
        return None
    if command.op.name == "gather":
        axis, count = command.attrs["axis"], graph.values[command.operands[1]].size
    else:
        axes = [
            a for a, size in enumerate(whole) if part[a] != size or command.attrs["steps"][a] < 0
        ]
        if len(axes) != 1:
            return None
        axis, count = axes[0], part[axes[0]]
    rows = _Rows(command, math.prod(whole[:axis]), whole[axis], count)
    return rows if 0 < hint(count) <= _MAX_SHARE * hint(whole[axis]) else None


def _row_operands(graph: Graph, command: Command, rows: _Rows) -> range:
    """Return the operands that have the result's rows, or none if the op mixes rows."""
    shape = graph.values[command.result].shape
    axes, lowering = rows.leading_axes(shape), command.op.lowering
    if axes is None or not command.operands or command.op.effects or command.op.is_inline:
        return range(0)
    first = graph.values[command.operands[0]].shape
    if isinstance(lowering, Elementwise):
        return range(len(command.operands))
    if command.op.name == "reshape":
        is_by_row = rows.leading_axes(first) is not None
    elif command.op.name == "broadcast_to":
        is_by_row = len(first) == len(shape) and first[:axes] == shape[:axes]
    elif command.op.name == "matmul":
        is_by_row = axes < len(shape) and len(graph.values[command.operands[1]].shape) == 2
    else:
        is_by_row = is_reduction(command) and min(command.attrs["axes"], default=0) >= axes
    return range(is_by_row)


def _compute_rows(graph: Graph, rows: _Rows, region: list[Command], splicer: Splicer) -> Tensor:
    root, computed = rows.root, dict[int, Tensor]()

    def rows_of(value: int) -> Tensor:
        if value not in computed:
            shape = graph.values[value].shape
            x = splicer[value].reshape(rows.outer, rows.length, -1)
            computed[value] = _pick(graph, rows, x, splicer).reshape(rows.narrowed(shape))
        return computed[value]

    for command in region:
        splicer.builder.origin = command.origin
        slots, attrs = _row_operands(graph, command, rows), dict(command.attrs)
        operands = [
            rows_of(v) if i in slots else splicer[v] for i, v in enumerate(command.operands)
        ]
        shape = graph.values[command.result].shape
        if command.op.name in ("reshape", "broadcast_to"):
            computed[command.result] = call(command.op.name, *operands, rows.narrowed(shape))
            continue
        if is_reduction(command):
            merged = len(shape) - len(rows.narrowed(shape))
            attrs["axes"] = tuple(axis - merged for axis in attrs["axes"])
        computed[command.result] = record(command.op, *operands, **attrs)
    return rows_of(root.operands[0]).reshape(graph.values[root.result].shape)


def _pick(graph: Graph, rows: _Rows, x: Tensor, splicer: Splicer) -> Tensor:
    """Do to the middle axis of `x` what the root does to its own."""
    root = rows.root
    if root.op.name == "gather":
        return record("gather", x, splicer[root.operands[1]].reshape(-1), axis=1)
    whole, part = (graph.values[value].shape for value in (root.operands[0], root.result))
    axis = next(a for a, size in enumerate(whole) if part[a] != size)
    start, step = (root.attrs[name][axis] for name in ("starts", "steps"))
    shape = rows.outer, rows.picked, x.shape[2]
    return record("slice", x, starts=(0, start, 0), steps=(1, step, 1), shape=shape)
