"""Analyzes a model without its weights or shapes, to find the inputs that must be static."""

from __future__ import annotations

import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import onnx

from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Branch, Call, Convert, Graph, Loop, Node, Scan
from polytape_onnx._limits import MAX_FIXED_ELEMENTS
from polytape_onnx._parse import Parser
from polytape_onnx._ports import Port, port_of
from polytape_onnx._registry import DATA_ROLES, STATIC_ROLES, Role


@dataclass(frozen=True)
class ModelInfo:
    """The result of `analyze`.

    `fixed` maps each input whose value must be known while recording to a node that needs it.
    """

    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    fixed: dict[str, str]
    tensors: list[tuple[str, onnx.TensorProto]]

    @property
    def required(self) -> dict[str, Port]:
        """The inputs that have no initializer as a default."""
        return {name: port for name, port in self.inputs.items() if name not in self.graph.stored}


def analyze(model: onnx.ModelProto, reader: TensorReader) -> ModelInfo:
    """Validate a model. Raise one UnsupportedError that lists everything unsupported in it."""
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(f"it is truncated or not an ONNX model: it has no {missing}")
    parser = Parser(reader)
    graph = parser.model(model)

    def ports(infos: Iterable[onnx.ValueInfoProto], *, typed: bool) -> dict[str, Port]:
        found = {}
        for info in infos:
            with parser.collecting_unsupported():
                found[info.name] = port_of(info, typed=typed)
        return found

    inputs, outputs = ports(model.graph.input, typed=True), ports(model.graph.output, typed=False)
    finder = _StaticInputFinder(graph, inputs)
    parser.finish()
    return ModelInfo(graph, inputs, outputs, finder.fixed, parser.tensors)


@dataclass(eq=False)
class _Source:
    """Where a value's elements come from: the input `name`, or the `parents`.

    This is a graph, because a set of input names for each value would take quadratic space.
    """

    parents: Sequence[_Source] = ()
    name: str | None = None
    visited: int = 0  # The highest of `_CONDITION`, `_INTEGERS` and `_ANY` that has needed it.


# What a node needs while it is recorded. A run can read the first two from data instead.
_CONDITION, _INTEGERS, _ANY = 1, 2, 3


def _is_option(port: Port, need: int) -> bool:
    """Return whether an input looks like an option, for which the model is recorded separately."""
    shape, is_integer = port.shape or (), port.dtype is not None and port.dtype.kind in "bui"
    size = math.prod(n for n in shape if isinstance(n, int))
    is_static = all(isinstance(n, int) for n in shape)
    if need == _CONDITION:
        return is_integer and is_static and size == 1
    is_small = size <= MAX_FIXED_ELEMENTS and (is_static or len(shape) <= 1)
    return is_small and (need == _ANY or (is_integer and len(shape) <= 1))


class _StaticInputFinder:
    """Traces the values of inputs, but not their shapes, to nodes that need static values."""

    def __init__(self, graph: Graph, ports: Mapping[str, Port]) -> None:
        self.fixed: dict[str, str] = {}
        self._ports = ports
        self._graph(graph, ChainMap({name: _Source(name=name) for name in ports}))

    def _graph(self, graph: Graph, sources: ChainMap[str, _Source]) -> list[_Source]:
        for node in graph.nodes:
            given = [sources.get(name) or _Source() for name in node.inputs]
            found = zip(node.outputs, self._node(node, given, sources), strict=False)
            sources.update({name: source for name, source in found if name})
        return [sources.get(name) or _Source() for name in graph.outputs]

    def _subgraph(self, graph: Graph, outer: ChainMap[str, _Source]) -> list[_Source]:
        own = dict.fromkeys((*graph.stored, *graph.inputs), _Source())
        return self._graph(graph, outer.new_child(own))

    def _node(
        self, node: Node, given: list[_Source], outer: ChainMap[str, _Source]
    ) -> list[_Source]:
        work = node.work
        if isinstance(work, Call):
            return self._graph(
                work.body, ChainMap(dict(zip(work.body.inputs, given, strict=False)))
            )
        if isinstance(work, Branch):
            self._fix(given[0], node, _CONDITION)
            then, otherwise = (self._subgraph(x, outer) for x in (work.then, work.otherwise))
            return [_Source(pair) for pair in zip(then, otherwise, strict=True)]
        if isinstance(work, Loop | Scan):
            self._subgraph(work.body, outer)
            return [_Source()] * len(node.outputs)
        entry = work.converter if isinstance(work, Convert) else work.expansion
        data_sources = []
        for position, source in enumerate(given):
            role = entry.role(position)
            if role in STATIC_ROLES:
                self._fix(source, node, _INTEGERS if role in (Role.INTS, Role.INT) else _ANY)
            elif role in DATA_ROLES:
                data_sources.append(source)
        return [_Source(data_sources)] * len(node.outputs)

    def _fix(self, source: _Source, node: Node, need: int) -> None:
        pending = [source]
        while pending:
            source = pending.pop()
            if source.visited < need:
                source.visited = need
                pending += source.parents
                if source.name is not None and _is_option(self._ports[source.name], need):
                    self.fixed.setdefault(source.name, str(node))
