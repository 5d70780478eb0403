"""Simplification: dead code elimination, CSE, constant folding and algebraic identities.

    before:  %1 = exp(%0);  %2 = exp(%0);  %3 = add(2, 3);  %4 = multiply(%1, %2);  add(%4, %3)
    after:   %1 = exp(%0);  %4 = multiply(%1, %1);  add(%4, 5)

It also removes empty tensors and identity reshapes, and rewrites `(a @ b).T` as `b.T @ a.T`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.op import (
    Attrs,
    Contraction,
    ControlFlow,
    Elementwise,
    IndexMap,
    Op,
    Reduction,
    Table,
)
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import is_static
from polytape._compiler.target import Target
from polytape._tape.graph import Command, Graph, GraphBuilder, needed, prune
from polytape._tape.interpreter import evaluate

_FOLD_ELEMENTS = 1 << 16  # Constant folding makes no larger result, and none beyond its operands.


def simplify(graph: Graph, target: Target) -> Graph:
    out = _Simplifier()
    new = {value: out.builder.value(graph.values[value]) for value in graph.inputs}
    inputs = dict(new)
    new |= {value: out.constant(array) for value, array in graph.constants.items()}
    new |= {v: out.splat(0, graph.values[v]) for v in graph.inputs if not graph.values[v].size}
    commands = needed(graph)
    uses = Counter([*graph.results, *(v for command in commands for v in command.operands)])
    for command in commands:
        specs = [graph.values[value] for value in command.results]
        matmul = _transposed_matmul(graph, command, uses)
        out.builder.origin = (matmul or command).origin
        if matmul:
            a, b = (out.transpose(new[value]) for value in matmul.operands)
            results = out.command(matmul.op, (b, a), matmul.attrs, specs)
        else:
            operands = tuple(new[value] for value in command.operands)
            results = out.command(command.op, operands, command.attrs, specs)
        new.update(zip(command.results, results, strict=True))
    updates = {inputs[t]: new[value] for t, value in graph.updates.items() if new[value] != new[t]}
    return prune(out.builder.finish(inputs.values(), (new[v] for v in graph.outputs), updates))


def _transposing_axes(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _transposed_matmul(graph: Graph, command: Command, uses: Counter[int]) -> Command | None:
    """Return the matmul that this command transposes, if nothing else uses its result."""
    if command.op.name != "permute_dims" or uses[command.operands[0]] != 1:
        return None
    matmul, axes = graph.producers.get(command.operands[0]), command.attrs["axes"]
    if (
        matmul
        and isinstance(matmul.op.lowering, Contraction)
        and axes == _transposing_axes(len(axes))
    ):
        return matmul
    return None


class _Simplifier:
    """A graph builder that simplifies each command as it is added."""

    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self._seen: dict[Hashable, Sequence[int]] = {}
        self._splats: dict[int, np.ndarray] = {}  # The element of each splat (uniform) value.

    def constant(self, array: np.ndarray) -> int:
        if array.size > _FOLD_ELEMENTS:
            return self.builder.constant(array)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._seen:
            self._seen[key] = [self.builder.constant(array)]
        if array.size == 1:
            self._splats[self._seen[key][0]] = array.reshape(())
        return self._seen[key][0]

    def splat(self, element: object, spec: Spec) -> int:
        if is_static(spec.shape) and spec.size <= 1:
            return self.constant(np.full(spec.shape, element, spec.dtype))
        array = np.asarray(element, spec.dtype)
        op, attrs = registry["broadcast_to"], {"shape": spec.shape}
        (value,) = self._deduplicated(op, (self.constant(array),), attrs, [spec])
        self._splats[value] = array
        return value

    def transpose(self, value: int) -> int:
        op, spec = registry["permute_dims"], self.builder.values[value]
        attrs = {"axes": _transposing_axes(len(spec.shape))}
        return self.command(op, (value,), attrs, op.infer([spec], attrs))[0]

    def command(
        self, op: Op, operands: tuple[int, ...], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[int]:
        if op.effects:
            return self.builder.command(op, operands, attrs, specs)
        if not any(spec.size for spec in specs):
            return [self.splat(0, spec) for spec in specs]
        lowering, spec = op.lowering, specs[0]
        operand_specs = [self.builder.values[value] for value in operands]
        if isinstance(lowering, Contraction) and not operand_specs[0].size:
            return [self.splat(0, spec)]
        if isinstance(lowering, Reduction) and not operand_specs[0].size:
            return [self.splat(lowering.identity(spec.dtype), spec)]
        if isinstance(lowering, Reduction) and operand_specs[0].size == spec.size:
            return self.command(registry["reshape"], operands, {"shape": spec.shape}, specs)
        if isinstance(lowering, IndexMap) and lowering.source is None and operand_specs[0] == spec:
            return operands
        if isinstance(lowering, Table) and is_static(attrs):
            return [self.constant(np.array(evaluate(op, [], attrs, specs)[0], order="C"))]
        if all(value in self._splats for value in operands):
            elements = [self._splats[value] for value in operands]
            if isinstance(lowering, IndexMap):
                return [self.splat(elements[0], spec)]
            if isinstance(lowering, Elementwise) and is_static(attrs):
                return [self.splat(evaluate(op, elements, attrs, [Spec((), spec.dtype)])[0], spec)]
        constants = self.builder.constants
        is_native = getattr(lowering, "native", None)  # A shader op may have no reference.
        is_constant = operands and all(value in constants for value in operands)
        if (
            is_constant
            and not is_native
            and not isinstance(lowering, ControlFlow)
            and is_static((attrs, specs))
        ):
            size = sum(spec.size for spec in specs)
            if size <= min(_FOLD_ELEMENTS, sum(spec.size for spec in operand_specs)):
                arrays = evaluate(op, [constants[value] for value in operands], attrs, specs)
                return [self.constant(np.array(array, order="C")) for array in arrays]
        return self._deduplicated(op, operands, attrs, specs)

    def _deduplicated(
        self, op: Op, operands: tuple[int, ...], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[int]:
        """Add a command unless an equal one exists. Each consumer keeps its own inline op."""
        key = (op, operands, repr(attrs))  # Compare the text, because 0.0 == -0.0 == False.
        if key not in self._seen or op.is_inline:
            self._seen[key] = self.builder.command(op, operands, attrs, specs)
        return self._seen[key]
