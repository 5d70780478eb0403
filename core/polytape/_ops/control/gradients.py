"""The VJPs of `scan` and `cond`, which differentiate a region by replaying its commands.

A scan's VJP is a scan in the other direction. The forward pass stacks the carries and the results
of expensive ops for it, and it rematerializes the rest. The gradient of a weight that all steps
share is one GEMM after the loop, in place of a small one in each step (loop fission).
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from polytape._base.dtypes import Spec, kind
from polytape._base.op import ControlFlow, Decomposition
from polytape._base.symbolic.bounds import identical
from polytape._ops.control.ops import cond_op, scan_op, stop_gradient
from polytape._ops.creation import zeros
from polytape._ops.shape.views import moveaxis, permute_dims
from polytape._tape.graph import Command, Graph, Region, needed
from polytape._tensor import autograd
from polytape._tensor.context import grad_enabled, no_grad_or_autocast, setting
from polytape._tensor.dispatch import apply
from polytape._tensor.recorder import value_of
from polytape._tensor.regions import RegionRecorder, replay
from polytape._tensor.tensor import Tensor, call

Total = Callable[[], Tensor]  # Computes a tensor after the backward loop has been recorded.


class _Pullback:
    """Records a region, and its VJP from some of its outputs to some of its inputs.

    Attributes:
        values: Where each value of the region is in the recording.
        seeds: The values that take the gradients of the outputs, by position.
        gradients: The values that hold those of the inputs, by position. Some may be zeros.
    """

    def __init__(self, graph: Graph, inputs: Collection[int], outputs: Collection[int]) -> None:
        with no_grad_or_autocast():
            recorder = self.recorder = RegionRecorder("a gradient", keeps_checks=False)
            with recorder.resumed(), setting(grad_enabled, True):
                given = [self.new_input(graph.values[value]) for value in graph.inputs]
                for i in inputs:
                    given[i].set_grad_leaf(True)
                tensors = replay(recorder, graph, given)
                seeds = {i: self.new_input(graph.values[graph.outputs[i]]) for i in outputs}
                edges = ((tensors[graph.outputs[i]].grad_edge(), x) for i, x in seeds.items())
                found = autograd.gradients(
                    [(edge, seed) for edge, seed in edges if edge is not None],
                    [given[i] for i in inputs],
                    retain=False,
                )
                self.gradients = {
                    i: value_of(_or_zeros(x, given[i])) for i, x in zip(inputs, found, strict=True)
                }
        self.values = {value: value_of(x) for value, x in tensors.items()}
        self.seeds = {i: value_of(x) for i, x in seeds.items()}

    def new_input(self, spec: Spec) -> Tensor:
        return self.recorder.tensor(self.recorder.builder.value(spec))


def _or_zeros(gradient: Tensor | None, like: Tensor) -> Tensor:
    return zeros(like.shape, dtype=like.dtype) if gradient is None else gradient


def _differentiated(
    graph: Graph, wanted: Sequence[bool], seeded: Sequence[bool], carries: int = 0
) -> tuple[list[int], list[int]]:
    """Return the inputs and the outputs on the paths from wanted inputs to seeded outputs."""
    commands = [command for command in graph.commands if command.op is not stop_gradient]
    carried = list(zip(graph.inputs[:carries], graph.outputs, strict=False))

    def reachable(start: Any, edges: list[tuple[Sequence[int], Sequence[int]]]) -> set[int]:
        found: set[int] = set(start)
        count = -1
        while len(found) != count:
            count = len(found)
            for sources, targets in edges:
                if not found.isdisjoint(sources):
                    found.update(v for v in targets if kind(graph.values[v].dtype) in "fc")
        return found

    edges: list[tuple[Sequence[int], Sequence[int]]] = [(c.operands, c.results) for c in commands]
    edges += [([output], [given]) for given, output in carried]
    active = reachable((v for v, x in zip(graph.inputs, wanted, strict=True) if x), edges)
    ends = [v for v, x in zip(graph.outputs, seeded, strict=True) if x]
    live = reachable(ends, [(targets, sources) for sources, targets in reversed(edges)])
    # A carry counts if either its input or its output does, since a gradient passes between steps.
    passing = [
        i
        for i, pair in enumerate(carried)
        if not active.isdisjoint(pair) and (seeded[i] or pair[0] in live)
    ]
    inputs = [i for i, v in enumerate(graph.inputs) if i >= carries and wanted[i] and v in live]
    outputs = [i for i, v in enumerate(graph.outputs) if i >= carries and seeded[i] and v in active]
    return [*passing, *inputs], [*passing, *outputs]


@cond_op.gradient
def _cond_vjp(
    grads: Sequence[Tensor | None],
    predicate: Tensor,
    *operands: Tensor,
    wanted: Sequence[bool],
    **branches: Region,
) -> list[Tensor | None]:
    inputs = [i for i, is_wanted in enumerate(wanted[1:]) if is_wanted]
    seeds = {i: grad for i, grad in enumerate(grads) if grad is not None}
    regions = {}
    for name, branch in branches.items():
        pullback = _Pullback(branch.graph, inputs, seeds)
        ports = [
            *(pullback.values[value] for value in branch.graph.inputs),
            *pullback.seeds.values(),
        ]
        regions[name] = pullback.recorder.region(ports, list(pullback.gradients.values()))
    results = apply(cond_op, [predicate, *operands, *seeds.values()], regions)
    found = dict(zip(inputs, results, strict=True))
    return [None, *map(found.get, range(len(operands)))]


@scan_op.gradient
def _scan_vjp(
    grads: Sequence[Tensor | None], *operands: Tensor, wanted: Sequence[bool], **attrs: Any
) -> list[Tensor | None]:
    body, count = attrs["body"].graph, attrs["carries"]
    end = count + attrs["scanned"]
    inputs, outputs = _differentiated(body, wanted, [x is not None for x in grads], count)
    if not (inputs and outputs):
        return [None] * len(operands)
    pullback = _Pullback(body, inputs, outputs)
    recorder, values, gradients = pullback.recorder, pullback.values, pullback.gradients
    saved = [*body.inputs[:count], *_expensive_values(body, end)]
    # The backward loop's operands, by the value that takes each.
    carries = {pullback.seeds[i]: _or_zeros(grads[i], operands[i]) for i in inputs if i < count}
    scanned: dict[int, Any] = {values[body.inputs[i]]: operands[i] for i in range(count, end)}
    scanned |= {pullback.seeds[i]: grads[i] for i in outputs if i >= count}
    shared = {values[body.inputs[i]]: operands[i] for i in range(end, len(operands))}

    given = {*scanned, *(values[value] for value in saved)}
    fission = _Fission(recorder.builder.finish((), (), {}), given, attrs["length"])
    results = {i: fission.stacked(gradients[i]) for i in inputs if count <= i < end}
    carried = {i: gradients[i] for i in inputs if i < count}
    for i in (i for i in inputs if i >= end):
        if (total := fission.total(gradients[i])) is not None:
            results[i] = total
            continue
        with recorder.resumed(), no_grad_or_autocast():
            running = pullback.new_input(operands[i].spec)
            carried[i] = value_of(running + recorder.tensor(gradients[i]))
        carries[value_of(running)] = _or_zeros(None, operands[i])

    ends = [*carried.values(), *fission.outputs]
    graph = recorder.builder.finish((), ends, {})
    graph = replace(graph, commands=tuple(c for c in graph.commands if _is_kept(c, given)))
    commands = needed(graph)
    read = {*ends, *fission.read, *(value for command in commands for value in command.operands)}
    saved = [value for value in saved if values[value] in read]
    if saved:  # The compiler merges this with the forward scan.
        saving = Region(replace(body, outputs=(*body.outputs, *saved)))
        stacks = apply(scan_op, operands, attrs | {"body": saving})[len(body.outputs) :]
        scanned |= {values[value]: stack for value, stack in zip(saved, stacks, strict=True)}
    recorder.builder.commands = commands
    backward = {
        "body": recorder.region([*carries, *scanned, *shared], ends),
        "carries": len(carries),
        "scanned": len(scanned),
        "length": attrs["length"],
        "reverse": not attrs["reverse"],
    }
    taken = [*carries.values(), *scanned.values(), *shared.values()]
    found = apply(scan_op, taken, backward) if ends else []
    fission.stacks = scanned | dict(zip(fission.outputs, found[len(carried) :], strict=True))
    totals = {i: total() for i, total in results.items()} | dict(zip(carried, found, strict=False))
    return list(map(totals.get, range(len(operands))))


def _is_kept(command: Command, given: Collection[int]) -> bool:
    return not all(value in given for value in command.results)


def _expensive_values(body: Graph, varying_inputs: int) -> list[int]:
    """Return the values that differ between steps, and would take more than a pass to recompute."""
    varying, found = set(body.inputs[:varying_inputs]), list[int]()
    for command in body.commands:
        if varying.isdisjoint(command.operands):
            continue
        varying.update(command.results)
        lowering, shape = command.op.lowering, body.values[command.result].shape
        # Such as a linear layer or a convolution, and unlike an activation.
        mixes = isinstance(lowering, Decomposition) and len(command.operands) > 1
        mixes = mixes and not all(identical(body.values[v].shape, shape) for v in command.operands)
        if mixes or command.op.has_kernels or isinstance(lowering, ControlFlow):
            found += command.results
    return found


class _Fission:
    """Moves work on a step's values out of the loop, where it is done on their stacks.

    Attributes:
        outputs: The values that the loop has to stack for that.
        read: The values whose stacks it needs, of those that are `given` as stacks.
        stacks: The stack of each of these, once the loop has been recorded.
    """

    def __init__(self, graph: Graph, given: Collection[int], length: int) -> None:
        self._graph, self._given, self._length = graph, given, length
        self.outputs: list[int] = []
        self.read: set[int] = set()
        self.stacks: dict[int, Tensor] = {}

    def stacked(self, value: int) -> Total:
        """Plan the stack of a value over the steps. Views are taken after the loop."""
        command, spec = self._producer(value), self._graph.values[value]
        if command is not None and command.op.name == "reshape":
            inner = self.stacked(command.operands[0])
            return lambda: inner().reshape(self._length, *spec.shape)
        if command is not None and command.op.name == "permute_dims":
            inner, axes = self.stacked(command.operands[0]), command.attrs["axes"]
            return lambda: permute_dims(inner(), (0, *(axis + 1 for axis in axes)))
        if value in self._given:
            self.read.add(value)
        elif value not in self.outputs:
            self.outputs.append(value)
        return lambda: self.stacks[value]

    def total(self, value: int) -> Total | None:
        """Plan the sum of a value over the steps, if it is linear in matmuls and sums."""
        command = self._producer(value)
        if command is None or not self._is_sum_of_products(value):
            return None
        if command.op.name == "matmul":
            return functools.partial(_summed_product, *map(self.stacked, command.operands))
        if command.op.name == "sum":
            inner, axes = self.stacked(command.operands[0]), command.attrs["axes"]
            return lambda: call("sum", inner(), axis=(0, *(axis + 1 for axis in axes)))
        totals: list[Any] = [self.total(operand) for operand in command.operands]
        return lambda: apply(command.op, [total() for total in totals], command.attrs)[0]

    def _is_sum_of_products(self, value: int) -> bool:
        command, values = self._producer(value), self._graph.values
        if command is None or kind(values[value].dtype) not in "fc":
            return False
        if command.op.name in ("matmul", "sum"):
            return command.op.name == "sum" or len(values[value].shape) == 2
        is_linear = command.op.name in ("reshape", "permute_dims", "astype", "add", "negative")
        return is_linear and all(map(self._is_sum_of_products, command.operands))

    def _producer(self, value: int) -> Command | None:
        return None if value in self._given else self._graph.producers.get(value)


def _summed_product(left: Total, right: Total) -> Tensor:
    a, b = moveaxis(left(), 0, 1), right()
    depth = b.shape[0] * b.shape[1]
    return a.reshape(a.shape[0], depth) @ b.reshape(depth, b.shape[2])
