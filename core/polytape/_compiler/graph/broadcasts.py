"""Broadcast analysis: finds the scalars and the repeated axes that hide behind views and casts.

%1 = broadcast_to(%mask, shape=(8, 1, 128, 128))      # %mask is (8, 1, 1, 128)
%2 = where(%1, 0, -inf)                               # varies along the axes 0 and 3 only
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import numpy as np

from polytape._base.dtypes import Spec
from polytape._base.op import Elementwise, IndexMap
from polytape._base.symbolic.sizes import is_static
from polytape._kernel.index import Index, Symbol, flatten, unflatten
from polytape._tape.graph import Command, Graph
from polytape._tape.interpreter import evaluate
from polytape._templates.fused import sources

_MAX_DEPTH = 32  # The analysis looks behind so many commands in a row.


class Broadcasts:
    """Answers questions about one graph, whose elementwise ops may broadcast implicitly."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._scalars: dict[int, np.ndarray | None] = {}
        self._varying: dict[int, tuple[bool, ...]] = {}

    def scalar(self, value: int, depth: int = 0) -> np.ndarray | None:
        """Return the constant that all elements of the value are equal to, if there is one."""
        if value not in self._scalars:
            self._scalars[value] = self._find_scalar(value, depth)
        return self._scalars[value]

    def varying(self, value: int, depth: int = 0) -> tuple[bool, ...]:
        """Return for each axis whether the elements along it may differ."""
        if value not in self._varying:
            self._varying[value] = self._find_varying(value, depth)
        return self._varying[value]

    def _transparent_producer(self, value: int, depth: int) -> Command | None:
        command = self._graph.producers.get(value)
        if command is None or depth >= _MAX_DEPTH or command.op.effects or not command.operands:
            return None
        return command if isinstance(command.op.lowering, Elementwise | IndexMap) else None

    def _find_scalar(self, value: int, depth: int) -> np.ndarray | None:
        spec = self._graph.values[value]
        if not spec.size:
            return None
        if value in self._graph.constants:
            array = self._graph.constants[value]
            return None if any(self.varying(value)) else np.asarray(array.flat[0], spec.dtype)
        command, elements = self._transparent_producer(value, depth), []
        if command is None:
            return None
        if isinstance(command.op.lowering, Elementwise) and not is_static(command.attrs):
            return None
        for operand in command.operands:
            element = self.scalar(operand, depth + 1)
            if element is None:
                return None
            elements.append(element)
        if isinstance(command.op.lowering, IndexMap):
            return elements[0]
        return evaluate(command.op, elements, command.attrs, [Spec((), spec.dtype)])[0]

    def _find_varying(self, value: int, depth: int) -> tuple[bool, ...]:
        graph = self._graph
        shape, command = graph.values[value].shape, self._transparent_producer(value, depth)
        if value in graph.constants and graph.constants[value].size > 1:
            bits = np.frombuffer(graph.constants[value].tobytes(), np.uint8).reshape(*shape, -1)
            return tuple(bool((bits != bits.take([0], a)).any()) for a in range(len(shape)))
        if command is None or not graph.values[value].size:
            return tuple(size not in (0, 1) for size in shape)
        operands = [self.varying(operand, depth + 1) for operand in command.operands]
        if isinstance(command.op.lowering, Elementwise):
            aligned = [(False,) * (len(shape) - len(axes)) + axes for axes in operands]
            return tuple(map(any, zip(*aligned, strict=True)))
        flat = flatten([Index.symbol(axis, size) for axis, size in enumerate(shape)], shape)
        ((operand, address),) = sources(graph, command, flat)
        index = zip(unflatten(address, graph.values[operand].shape), operands[0], strict=True)
        read = {key for position, varies in index if varies for key in symbols_of(position)}
        return tuple(axis in read for axis in range(len(shape)))


def symbols_of(index: Index) -> Iterator[Hashable]:
    """Yield the key of each symbol that an index depends on."""
    for atom in index.terms:
        if isinstance(atom, Symbol):
            yield atom.key
        else:
            yield from symbols_of(atom.base)
