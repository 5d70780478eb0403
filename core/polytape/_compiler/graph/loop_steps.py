"""Lowers control flow to the graphs that a device runs. A loop has one to enter, and one per step.

entry:  counter = 0;  carry = copy(init)
step:   x = gather(xs, counter);  carry, y = body(carry, x);  ys[counter] = y;  counter + 1
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape._base.dtypes import Spec, int32
from polytape._base.registry import registry
from polytape._base.symbolic.bounds import is_empty
from polytape._compiler.target import Options
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Command, Graph, GraphBuilder, inline

COUNTER = Spec((), int32)
UNROLLED_STEPS = 4
_SMALL_ELEMENTS, _SMALL_COMMANDS = 1 << 17, 128


def region_graphs(
    outer: Graph, command: Command, spec: DeviceSpec, options: Options
) -> list[tuple[Graph, Options]]:
    """Return each graph with its options. Those of a `cond` are by its predicate.

    A scan may have a third graph, which takes `UNROLLED_STEPS` steps at once.
    """
    once = replace(options, invariant=None, any_size=False)
    if command.op.name == "cond":
        return [(command.attrs[name].graph, once) for name in ("if_false", "if_true")]
    body, count = command.attrs["body"].graph, command.attrs["carries"]
    repeated = replace(once, invariant=len(body.inputs) - count)
    if command.op.name == "while_loop":
        return [(_copies([body.values[v] for v in body.inputs[:count]]), once), (body, repeated)]
    graphs = [(_scan_entry(command), once), (_scan_steps(outer, command, 1), repeated)]
    if _is_launch_bound(body, command, spec):
        # A stage of so small a kernel takes as long as its code is, which recomputation adds to.
        unrolled = replace(repeated, recomputed_kernels=1)
        graphs.append((_scan_steps(outer, command, UNROLLED_STEPS), unrolled))
    return graphs


def _is_launch_bound(body: Graph, scan: Command, spec: DeviceSpec) -> bool:
    """Return whether unrolling pays, because several steps then share a persistent kernel."""
    varying = body.inputs[: scan.attrs["carries"] + scan.attrs["scanned"]]
    is_small = not body.variables and all(
        body.values[value].size <= _SMALL_ELEMENTS for value in (*varying, *body.outputs)
    )
    is_short = len(body.commands) <= _SMALL_COMMANDS and not any(c.regions for c in body.commands)
    return bool(spec.chain) and is_small and is_short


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


def _scan_steps(outer: Graph, scan: Command, steps: int) -> Graph:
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

    def ahead(by: Any) -> int:
        offsets = np.array(np.multiply(by, -1 if scan.attrs["reverse"] else 1), int32)
        spec, start = Spec(offsets.shape, int32), counter
        if offsets.ndim:
            start = add("broadcast_to", spec, counter, shape=spec.shape)
        return add("add", spec, start, builder.constant(offsets))

    carries, stacked = inputs[:count], []
    for step in range(steps):
        position = ahead(step) if step else counter
        slices = [
            add("gather", body.values[value], xs, position, axis=0)
            for xs, value in zip(operands[:scanned], body.inputs[count:], strict=False)
        ]
        results = inline(builder, body, [*carries, *slices, *operands[scanned:]])
        carries = list(results[:count])
        stacked.append(results[count:])
    updates = {}
    for stack, own in zip(ys, zip(*stacked, strict=True), strict=True):
        if is_empty(builder.values[stack].shape):
            continue
        spec = builder.values[own[0]]
        rows = [reshaped(y, 1, spec.size) for y in own]
        if steps == 1:
            written = reshaped(counter, 1), rows[0]
        else:
            joined = add("concat", Spec((steps, spec.size), spec.dtype), *rows, axis=0)
            written = ahead(range(steps)), joined
        updates[stack] = add("write_rows", builder.values[stack], stack, *written)
    return builder.finish((counter, *inputs), (ahead(steps), *carries), updates)
