"""Removes work: dead code, repeats, constants, empty tensors and views that change nothing."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.op import Attrs, Contraction, Elementwise, IndexMap, Op, Reduction
from polytape._base.registry import registry
from polytape._tape.graph import Command, Graph, GraphBuilder, needed, prune
from polytape._tape.interpreter import evaluate

_FOLD_ELEMENTS = 1 << 16


def simplify(graph: Graph) -> Graph:
    out = _Simplifier()
    new = {value: out.builder.value(graph.values[value]) for value in graph.inputs}
    inputs = dict(new)
    new |= {value: out.constant(array) for value, array in graph.constants.items()}
    new |= {v: out.filled(0, graph.values[v]) for v in graph.inputs if not graph.values[v].size}
    commands = needed(graph)
    uses = Counter([*graph.results, *(v for command in commands for v in command.operands)])
    for command in commands:
        specs = [graph.values[value] for value in command.results]
        product = _transposed_product(graph, command, uses)
        out.builder.origin = (product or command).origin
        if product:
            a, b = (out.transpose(new[value]) for value in product.operands)
            results = out.command(product.op, (b, a), product.attrs, specs)
        else:
            operands = tuple(new[value] for value in command.operands)
            results = out.command(command.op, operands, command.attrs, specs)
        new.update(zip(command.results, results, strict=True))
    updates = {inputs[t]: new[value] for t, value in graph.updates.items() if new[value] != new[t]}
    return prune(out.builder.finish(inputs.values(), (new[v] for v in graph.outputs), updates))


def _swapped(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _transposed_product(graph: Graph, command: Command, uses: Counter[int]) -> Command | None:
    """The matmul that only this command uses, to transpose it: it can be made that way at once."""
    if command.op.name != "permute_dims" or uses[command.operands[0]] != 1:
        return None
    product, axes = graph.producers.get(command.operands[0]), command.attrs["axes"]
    if product and isinstance(product.op.lowering, Contraction) and axes == _swapped(len(axes)):
        return product
    return None


class _Simplifier:
    def __init__(self) -> None:
        self.builder = GraphBuilder()
        self._seen: dict[Hashable, Sequence[int]] = {}
        self._uniform: dict[int, np.ndarray] = {}  # Values whose elements are all this one.

    def constant(self, array: np.ndarray) -> int:
        if array.size != 1:
            return self.builder.constant(array)
        key = (array.shape, array.dtype, array.tobytes())
        if key not in self._seen:
            self._seen[key] = [self.builder.constant(array)]
        self._uniform[self._seen[key][0]] = array.reshape(())
        return self._seen[key][0]

    def filled(self, element: object, spec: Spec) -> int:
        if spec.size <= 1:
            return self.constant(np.full(spec.shape, element, spec.dtype))
        array = np.asarray(element, spec.dtype)
        op, attrs = registry["broadcast_to"], {"shape": spec.shape}
        (value,) = self._once(op, (self.constant(array),), attrs, [spec])
        self._uniform[value] = array
        return value

    def transpose(self, value: int) -> int:
        op, spec = registry["permute_dims"], self.builder.values[value]
        attrs = {"axes": _swapped(len(spec.shape))}
        return self.command(op, (value,), attrs, op.infer([spec], attrs))[0]

    def command(
        self, op: Op, operands: tuple[int, ...], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[int]:
        if op.effects:
            return self.builder.command(op, operands, attrs, specs)
        if not any(spec.size for spec in specs):
            return [self.filled(0, spec) for spec in specs]
        lowering, spec = op.lowering, specs[0]
        given = [self.builder.values[value] for value in operands]
        if isinstance(lowering, Contraction) and not given[0].size:
            return [self.filled(0, spec)]
        if isinstance(lowering, Reduction) and not given[0].size:
            return [self.filled(lowering.identity(spec.dtype), spec)]
        if isinstance(lowering, Reduction) and given[0].size == spec.size:
            return self.command(registry["reshape"], operands, {"shape": spec.shape}, specs)
        if isinstance(lowering, IndexMap) and lowering.source is None and given[0] == spec:
            return operands
        if all(value in self._uniform for value in operands):
            elements = [self._uniform[value] for value in operands]
            if isinstance(lowering, IndexMap):
                return [self.filled(elements[0], spec)]
            if isinstance(lowering, Elementwise):
                return [self.filled(evaluate(op, elements, attrs, [Spec((), spec.dtype)])[0], spec)]
        constants = self.builder.constants
        is_native = getattr(lowering, "native", None)  # It need not have a reference.
        if operands and not is_native and all(value in constants for value in operands):
            size = sum(spec.size for spec in specs)
            if size <= min(_FOLD_ELEMENTS, sum(spec.size for spec in given)):
                arrays = evaluate(op, [constants[value] for value in operands], attrs, specs)
                return [self.constant(np.array(array, order="C")) for array in arrays]
        return self._once(op, operands, attrs, specs)

    def _once(
        self, op: Op, operands: tuple[int, ...], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[int]:
        key = (op, operands, repr(attrs))  # By its text, since 0.0 == -0.0 == False.
        if key not in self._seen or op.is_inline:
            self._seen[key] = self.builder.command(op, operands, attrs, specs)
        return self._seen[key]
