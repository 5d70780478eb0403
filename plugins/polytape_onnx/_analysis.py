"""Analyzes a model without its weights or shapes, to find the inputs that must be static."""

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
from polytape_onnx._registry import DATA_ROLES, STATIC_ROLES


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
    finder = _StaticInputFinder(graph, parser.unsupported)
    parser.finish()
    return ModelInfo(graph, inputs, outputs, finder.fixed, parser.tensors)


@dataclass(eq=False)
class _Source:
    """Where a value's elements come from: the input `name`, or the `parents`.

    This is a graph, because a set of input names for each value would take quadratic space.
    """

    parents: Sequence[_Source] = ()
    name: str | None = None
    is_run_time: bool = False  # Whether it depends on an input that has no initializer.
    is_fixed: bool = False

    @staticmethod
    def of(parents: Sequence[_Source]) -> _Source:
        return _Source(parents, is_run_time=any(parent.is_run_time for parent in parents))


class _StaticInputFinder:
    """Traces the values of inputs, but not their shapes, to nodes that need static values."""

    def __init__(self, graph: Graph, unsupported: set[str]) -> None:
        self.fixed: dict[str, str] = {}
        self._unsupported = unsupported
        inputs = {x: _Source(name=x, is_run_time=x not in graph.stored) for x in graph.inputs}
        self._graph(graph, ChainMap(inputs))

    def _graph(self, graph: Graph, sources: ChainMap[str, _Source]) -> list[_Source]:
        for node in graph.nodes:
            given = [sources.get(name) or _Source() for name in node.inputs]
            found = zip(node.outputs, self._node(node, given, sources), strict=False)
            sources.update({name: source for name, source in found if name})
        return [sources.get(name) or _Source() for name in graph.outputs]

    def _node(
        self, node: Node, given: list[_Source], outer: ChainMap[str, _Source]
    ) -> list[_Source]:
        work = node.work
        if isinstance(work, Call):
            return self._graph(
                work.body, ChainMap(dict(zip(work.body.inputs, given, strict=False)))
            )
        if isinstance(work, Branch):
            self._fix(given[0], node)
            then, otherwise = (
                self._graph(branch, outer.new_child(dict.fromkeys(branch.stored, _Source())))
                for branch in (work.then, work.otherwise)
            )
            return [_Source.of(pair) for pair in zip(then, otherwise, strict=True)]
        entry = work.converter if isinstance(work, Convert) else work.expansion
        constants_only = isinstance(work, Convert) and work.converter.constants_only
        if constants_only and any(source.is_run_time for source in given):
            self._unsupported.add(f"{node.op} of run-time data, whose shape depends on the data")
        data_sources = []
        for position, source in enumerate(given):
            if entry.role(position) in STATIC_ROLES:
                self._fix(source, node)
            elif entry.role(position) in DATA_ROLES:
                data_sources.append(source)
        return [_Source.of(data_sources)] * len(node.outputs)

    def _fix(self, source: _Source, node: Node) -> None:
        pending = [source]
        while pending:
            source = pending.pop()
            if not source.is_fixed:
                source.is_fixed = True
                pending += source.parents
                if source.name is not None:
                    self.fixed[source.name] = str(node)
