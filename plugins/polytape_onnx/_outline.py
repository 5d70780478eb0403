"""All that is known of a model before its weights are read and its shapes are given."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass

import onnx

from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Branch, Call, Convert, Graph, Node
from polytape_onnx._parse import Context, Parser, opset_of
from polytape_onnx._ports import Port, port
from polytape_onnx._table import DATA_ROLES, KNOWN_ROLES

_Sources = frozenset[str]


@dataclass(frozen=True)
class Outline:
    """`fixed` has the inputs whose values must be known, each with a node that needs it."""

    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    fixed: dict[str, str]
    tensors: list[tuple[str, onnx.TensorProto]]

    @property
    def required(self) -> dict[str, Port]:
        """The inputs that have no initializer to fall back on."""
        return {name: port for name, port in self.inputs.items() if name not in self.graph.stored}


def outline(model: onnx.ModelProto, reader: TensorReader) -> Outline:
    """Raises one UnsupportedError for everything in the model that is refused."""
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ModelError(f"it is truncated or not an ONNX model: it has no {missing}")
    parser = Parser(reader, model.functions)
    graph = parser.graph(model.graph, Context(opset_of(model.opset_import)))

    def ports(infos: Iterable[onnx.ValueInfoProto], *, typed: bool) -> dict[str, Port]:
        found = {}
        for info in infos:
            with parser.noting():
                found[info.name] = port(info, typed=typed)
        return found

    inputs, outputs = ports(model.graph.input, typed=True), ports(model.graph.output, typed=False)
    tracer = _Tracer(graph, parser.refused)
    parser.finish()
    return Outline(graph, inputs, outputs, tracer.fixed, parser.tensors)


class _Tracer:
    """Follows each input's values, as against its shape, to the nodes that must know them."""

    def __init__(self, graph: Graph, refused: set[str]) -> None:
        self.fixed: dict[str, str] = {}
        self._refused = refused
        self._required = set(graph.inputs) - graph.stored.keys()
        self._graph(graph, {name: frozenset([name]) for name in graph.inputs})

    def _graph(self, graph: Graph, sources: MutableMapping[str, _Sources]) -> list[_Sources]:
        for node in graph.nodes:
            given = [sources.get(name, frozenset()) for name in node.inputs]
            found = zip(node.outputs, self._node(node, given, sources), strict=False)
            sources.update({name: origin for name, origin in found if name})
        return [sources.get(name, frozenset()) for name in graph.outputs]

    def _node(
        self, node: Node, given: list[_Sources], outer: MutableMapping[str, _Sources]
    ) -> list[_Sources]:
        work = node.work
        if isinstance(work, Call):
            return self._graph(work.body, dict(zip(work.body.inputs, given, strict=False)))
        if isinstance(work, Branch):
            self._fix(given[0], node)
            then, otherwise = (
                self._graph(branch, ChainMap(dict.fromkeys(branch.stored, frozenset()), outer))
                for branch in (work.then, work.otherwise)
            )
            return [a | b for a, b in zip(then, otherwise, strict=True)]
        entry = work.converter if isinstance(work, Convert) else work.expansion
        constants_only = isinstance(work, Convert) and work.converter.constants_only
        if constants_only and any(origin & self._required for origin in given):
            self._refused.add(f"{node.op} of run-time data, whose shape depends on the data")
        passed: set[str] = set()
        for position, origin in enumerate(given):
            if entry.role(position) in KNOWN_ROLES:
                self._fix(origin, node)
            elif entry.role(position) in DATA_ROLES:
                passed |= origin
        return [frozenset(passed)] * len(node.outputs)

    def _fix(self, names: _Sources, node: Node) -> None:
        for name in names:
            self.fixed.setdefault(name, str(node))
