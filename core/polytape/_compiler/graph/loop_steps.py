"""Lowers control flow to the graphs that a device runs. A loop has one to enter, and one per step.

entry:  counter = 0;  carry = copy(init)
step:   x = gather(xs, counter);  carry, y = body(carry, x);  ys[counter] = y;  counter + 1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from polytape._base.dtypes import Spec, int32
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import is_empty
from polytape._tape.graph import Command, Graph, GraphBuilder, inline

COUNTER = Spec((), int32)


def region_graphs(outer: Graph, command: Command) -> list[tuple[Graph, int | None]]:
    """Return each graph with its `Options.invariant`. Those of a `cond` are by its predicate."""
    if command.op.name == "cond":
        return [(command.attrs[name].graph, None) for name in ("if_false", "if_true")]
    body, count = command.attrs["body"].graph, command.attrs["carries"]
    invariant = len(body.inputs) - count
    if command.op.name == "scan":
        return [(_scan_entry(command), None), (_scan_step(outer, command), invariant)]
    return [(_copies([body.values[v] for v in body.inputs[:count]]), None), (body, invariant)]


def _copies(specs: Sequence[Spec]) -> Graph:
    values = tuple(range(len(specs)))
    return Graph(tuple(specs), (), values, values)


def _scan_entry(scan: Command) -> Graph:
    """Return the graph from the first carries to the counter and copies of them."""
    body, attrs = scan.attrs["body"].graph, scan.attrs
    copies = _copies([body.values[value] for value in body.inputs[: attrs["carries"]]])
    first = {"value": attrs["length"] - 1 if attrs["reverse"] else 0, "dtype": int32}
    counter = Command(registry["size_value"], (), first, (len(copies.values),), scan.origin)
    return replace(
        copies,
        values=(*copies.values, COUNTER),
        commands=(counter,),
        outputs=(counter.result, *copies.outputs),
    )


def _scan_step(outer: Graph, scan: Command) -> Graph:
    """Return the graph from (counter, carries, ys, operands) to the next counter and carries."""
    body, count, scanned = scan.attrs["body"].graph, scan.attrs["carries"], scan.attrs["scanned"]
    builder = GraphBuilder()
    ports = (*scan.results, *scan.operands[count:])
    counter, *inputs = map(builder.value, (COUNTER, *(outer.values[value] for value in ports)))
    ys, operands = inputs[count : len(scan.results)], inputs[len(scan.results) :]

    def add(name: str, spec: Spec, *operands: int, **attrs: object) -> int:
        builder.origin = scan.origin
        return builder.command(registry[name], operands, attrs, [spec])[0]

    def reshaped(value: int, *shape: int) -> int:
        return add("reshape", builder.values[value]._replace(shape=shape), value, shape=shape)

    slices = [
        add("gather", body.values[value], xs, counter, axis=0)
        for xs, value in zip(operands[:scanned], body.inputs[count:], strict=False)
    ]
    results = inline(builder, body, [*inputs[:count], *slices, *operands[scanned:]])
    updates = {}
    for stack, y in zip(ys, results[count:], strict=True):
        if not is_empty(builder.values[stack].shape):
            row = reshaped(counter, 1), reshaped(y, 1, builder.values[y].size)
            updates[stack] = add("write_rows", builder.values[stack], stack, *row)
    increment = builder.constant(np.array(-1 if scan.attrs["reverse"] else 1, int32))
    outputs = add("add", COUNTER, counter, increment), *results[:count]
    return builder.finish((counter, *inputs), outputs, updates)
