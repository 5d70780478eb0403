"""All that is known of a model before its weights are read and its shapes are given."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx

from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Branch, Call, Convert, Graph, Node
from polytape_onnx._parse import Parser
from polytape_onnx._ports import Port, port_of
from polytape_onnx._table import DATA_ROLES, KNOWN_ROLES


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
    parser = Parser(reader)
    graph = parser.model(model)

    def ports(infos: Iterable[onnx.ValueInfoProto], *, typed: bool) -> dict[str, Port]:
        found = {}
        for info in infos:
            with parser.noting():
                found[info.name] = port_of(info, typed=typed)
        return found

    inputs, outputs = ports(model.graph.input, typed=True), ports(model.graph.output, typed=False)
    tracer = _Tracer(graph, parser.refused)
    parser.finish()
    return Outline(graph, inputs, outputs, tracer.fixed, parser.tensors)


@dataclass(eq=False)
class _Origin:
    """Where a value's elements come from: an input with a `name`, or other origins.

    Sets of the inputs' names would grow with the square of a graph that has many.
    """

    parents: Sequence[_Origin] = ()
    name: str | None = None
    is_run_time: bool = False  # Whether an input with no initializer is among them.
    is_fixed: bool = False

    @staticmethod
    def of(parents: Sequence[_Origin]) -> _Origin:
        return _Origin(parents, is_run_time=any(parent.is_run_time for parent in parents))


class _Tracer:
    """Follows each input's values, as against its shape, to the nodes that must know them."""

    def __init__(self, graph: Graph, refused: set[str]) -> None:
        self.fixed: dict[str, str] = {}
        self._refused = refused
        inputs = {x: _Origin(name=x, is_run_time=x not in graph.stored) for x in graph.inputs}
        self._graph(graph, ChainMap(inputs))

    def _graph(self, graph: Graph, origins: ChainMap[str, _Origin]) -> list[_Origin]:
        for node in graph.nodes:
            given = [origins.get(name) or _Origin() for name in node.inputs]
            found = zip(node.outputs, self._node(node, given, origins), strict=False)
            origins.update({name: origin for name, origin in found if name})
        return [origins.get(name) or _Origin() for name in graph.outputs]

    def _node(
        self, node: Node, given: list[_Origin], outer: ChainMap[str, _Origin]
    ) -> list[_Origin]:
        work = node.work
        if isinstance(work, Call):
            return self._graph(
                work.body, ChainMap(dict(zip(work.body.inputs, given, strict=False)))
            )
        if isinstance(work, Branch):
            self._fix(given[0], node)
            then, otherwise = (
                self._graph(branch, outer.new_child(dict.fromkeys(branch.stored, _Origin())))
                for branch in (work.then, work.otherwise)
            )
            return [_Origin.of(pair) for pair in zip(then, otherwise, strict=True)]
        entry = work.converter if isinstance(work, Convert) else work.expansion
        constants_only = isinstance(work, Convert) and work.converter.constants_only
        if constants_only and any(origin.is_run_time for origin in given):
            self._refused.add(f"{node.op} of run-time data, whose shape depends on the data")
        passed = []
        for position, origin in enumerate(given):
            if entry.role(position) in KNOWN_ROLES:
                self._fix(origin, node)
            elif entry.role(position) in DATA_ROLES:
                passed.append(origin)
        return [_Origin.of(passed)] * len(node.outputs)

    def _fix(self, origin: _Origin, node: Node) -> None:
        waiting = [origin]
        while waiting:
            if not (origin := waiting.pop()).is_fixed:
                origin.is_fixed = True
                waiting += origin.parents
                if origin.name is not None:
                    self.fixed[origin.name] = str(node)
