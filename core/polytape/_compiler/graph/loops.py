"""Loop optimizations: fusion of equal scans, dead code elimination and loop-invariant code motion.

before:  ys = scan(f(x, cast(w)), xs);  unused, saved = scan(the same, with more results)
after:   v = cast(w);  ys, saved = scan(f(x, v), xs)
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from polytape._base.dtypes import Spec
from polytape._base.op import ControlFlow
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import hint
from polytape._compiler.graph.commands import is_view
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph, GraphBuilder, Region, extract, inline, needed


def optimize_loops(graph: Graph, target: Target) -> Graph:
    if not any(isinstance(command.op.lowering, ControlFlow) for command in graph.commands):
        return graph
    graph = _fuse_scans(graph)
    live, commands = set(graph.results), []
    for command in reversed(graph.commands):
        if command.op.effects or not live.isdisjoint(command.results):
            commands.append(_without_dead_code(command, live) if _is_loop(command) else command)
            live.update(commands[-1].operands)
    builder = GraphBuilder()
    builder.values, builder.constants = list(graph.values), dict(graph.constants)
    for command in reversed(commands):
        if command.op.name == "scan" and command.attrs["length"] == 1:
            _unroll(builder, command)
            continue
        command = _hoist_invariants(builder, command) if _is_loop(command) else command
        if command.op.name == "scan":
            _stack_carries_late(builder, command)
        else:
            builder.commands.append(command)
    return builder.finish(graph.inputs, graph.outputs, graph.updates)


def _is_loop(command: Command) -> bool:
    return command.op.name in ("scan", "while_loop")


def _fuse_scans(graph: Graph) -> Graph:
    """Merge scans that differ only in what they stack, as a scan and its VJP's forward pass do."""
    first: dict[object, int] = {}
    commands: list[Command] = []
    renamed: dict[int, int] = {}
    for command in graph.commands:
        command = replace(command, operands=tuple(renamed.get(v, v) for v in command.operands))
        position = len(commands)
        if command.op.name == "scan":
            body, count = command.attrs["body"].graph, command.attrs["carries"]
            carrying = Region(replace(body, outputs=body.outputs[:count]))
            key = command.operands, repr({**command.attrs, "body": carrying})
            position = first.setdefault(key, position)
        if position == len(commands):
            commands.append(command)
            continue
        earlier = commands[position]
        outputs, results = list(earlier.attrs["body"].graph.outputs), list(earlier.results)
        renamed.update(zip(command.results[:count], results, strict=False))
        for output, result in zip(body.outputs[count:], command.results[count:], strict=True):
            if output in outputs[count:]:
                renamed[result] = results[outputs.index(output, count)]
            else:
                outputs.append(output)
                results.append(result)
        attrs = {**earlier.attrs, "body": Region(replace(body, outputs=tuple(outputs)))}
        commands[position] = replace(earlier, attrs=attrs, results=tuple(results))
    return replace(
        graph,
        commands=tuple(commands),
        outputs=tuple(renamed.get(v, v) for v in graph.outputs),
        updates={target: renamed.get(v, v) for target, v in graph.updates.items()},
    )


def _without_dead_code(loop: Command, live: Collection[int]) -> Command:
    """Drop the results that nothing uses, and the operands and carries that they alone need."""
    body, count = loop.attrs["body"].graph, loop.attrs["carries"]
    kept = {i for i, value in enumerate(loop.results) if value in live}
    if loop.op.name == "while_loop":
        kept.add(0)  # The predicate.
    while True:
        outputs = [body.outputs[i] for i in sorted(kept)]
        commands = needed(replace(body, outputs=tuple(outputs)))
        read = {*outputs, *(value for command in commands for value in command.operands)}
        carries = {i for i in range(count) if i in kept or body.inputs[i] in read}
        if carries <= kept:
            break
        kept |= carries
    taken = [i for i, value in enumerate(body.inputs) if i in carries or value in read]
    region = Region(extract(body, commands, _picked(body.inputs, taken), outputs))
    attrs = {**loop.attrs, "body": region, "carries": len(carries)}
    if "scanned" in attrs:
        attrs["scanned"] = sum(count <= i < count + loop.attrs["scanned"] for i in taken)
    operands, results = _picked(loop.operands, taken), _picked(loop.results, sorted(kept))
    return replace(loop, operands=operands, attrs=attrs, results=results)


def _picked(values: Sequence[int], positions: Sequence[int]) -> tuple[int, ...]:
    return tuple(values[i] for i in positions)


def _unroll(builder: GraphBuilder, scan: Command) -> None:
    """Add the commands of a scan's only step, which can then fuse with those around it."""
    body, reshape = scan.attrs["body"].graph, registry["reshape"]
    specs, builder.origin = [body.values[value] for value in body.inputs], scan.origin
    pairs = zip(scan.operands, specs, strict=True)
    given = [builder.command(reshape, [v], {"shape": x.shape}, [x])[0] for v, x in pairs]
    for output, result in zip(inline(builder, body, given), scan.results, strict=True):
        attrs = {"shape": builder.values[result].shape}
        builder.commands.append(Command(reshape, (output,), attrs, (result,), scan.origin))


def _stack_carries_late(builder: GraphBuilder, scan: Command) -> None:
    """Add a scan that stacks a carry as each step takes it, and not as each step gives it.

    That store runs beside the step's first kernel, and not after its last. A VJP saves it anyway.
    """
    body, count, length = scan.attrs["body"].graph, scan.attrs["carries"], scan.attrs["length"]
    carries, pairs = body.outputs[:count], zip(body.outputs, scan.results, strict=True)
    stacks: list[tuple[int, int]] = []
    shifted = {}
    for output, result in list(pairs)[count:]:
        if output in carries and output not in body.inputs:
            shifted[result] = carries.index(output)
        else:
            stacks.append((output, result))
    for result, i in shifted.items():
        if body.inputs[i] not in dict(stacks):
            stacks.append((body.inputs[i], builder.value(builder.values[result])))
    region = Region(replace(body, outputs=(*carries, *(output for output, _ in stacks))))
    results = (*scan.results[:count], *(result for _, result in stacks))
    builder.commands.append(replace(scan, attrs={**scan.attrs, "body": region}, results=results))
    builder.origin, is_reversed = scan.origin, scan.attrs["reverse"]
    for result, i in shifted.items():
        shape, dtype = builder.values[scan.results[i]]
        row = Spec((1, *shape), dtype)
        last = builder.command(registry["reshape"], [scan.results[i]], {"shape": row.shape}, [row])
        parts = [dict(stacks)[body.inputs[i]], *last][:: -1 if is_reversed else 1]
        whole = builder.command(
            registry["concat"], parts, {"axis": 0}, [Spec((length + 1, *shape), dtype)]
        )
        attrs = {
            "starts": (0 if is_reversed else 1, *(0 for _ in shape)),
            "steps": (1,) * len(row.shape),
            "shape": (length, *shape),
        }
        builder.commands.append(
            Command(registry["slice"], tuple(whole), attrs, (result,), scan.origin)
        )


def _hoist_invariants(builder: GraphBuilder, loop: Command) -> Command:
    """Add the work that is the same in each step to the builder. Return the loop without it."""
    body = loop.attrs["body"].graph
    first = loop.attrs["carries"] + loop.attrs.get("scanned", 0)
    # For each invariant value, the size of the largest operand of the loop behind it.
    invariant = {value: hint(body.values[value].size) for value in body.inputs[first:]}
    invariant |= {value: array.size for value, array in body.constants.items()}
    hoisted: dict[int, None] = {}
    for command in body.commands:
        if command.op.is_inline or not all(value in invariant for value in command.operands):
            continue
        largest = max((invariant[value] for value in command.operands), default=0)
        invariant.update(dict.fromkeys(command.results, largest))
        # A view is free in the loop, and a broadcast would take more memory outside it.
        grows = any(hint(body.values[value].size) > largest for value in command.results)
        if not (is_view(command) or grows) and largest > 1:
            hoisted.update(dict.fromkeys(command.results))
    remaining = tuple(c for c in body.commands if hoisted.keys().isdisjoint(c.results))
    inside = needed(replace(body, commands=remaining))
    read = {*body.outputs, *(value for command in inside for value in command.operands)}
    values = tuple(value for value in hoisted if value in read)
    if not values:
        return loop
    before = extract(body, needed(replace(body, outputs=values)), body.inputs[first:], values)
    added = inline(builder, before, loop.operands[first:])
    region = Region(extract(body, inside, (*body.inputs, *values), body.outputs))
    loop = replace(loop, operands=(*loop.operands, *added), attrs={**loop.attrs, "body": region})
    return _without_dead_code(loop, loop.results)
