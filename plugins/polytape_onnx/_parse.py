"""Checks a model's nodes against ONNX's schemas and the table, and gathers all that is refused."""

from __future__ import annotations

import functools
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto
from onnx.defs import OpSchema

import polytape as pt
from polytape_onnx import _ops  # noqa: F401  It fills the table.
from polytape_onnx._errors import ModelError, text_of, within
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Branch, Call, Convert, Expand, Graph, Node
from polytape_onnx._inlining import FunctionKey, check_inlining
from polytape_onnx._limits import MOST_COPIED_BYTES
from polytape_onnx._ports import dtype_of
from polytape_onnx._rewrite import rewritten
from polytape_onnx._table import NEWEST_OPSET, OLDEST_OPSET, Converter, Expansion, lookup

_Names = ChainMap[str, None]  # A set, in which a branch also finds those of the graphs around it.
_CONSTANT_DTYPES = {
    **dict.fromkeys(("value_float", "value_floats"), np.float32),
    **dict.fromkeys(("value_int", "value_ints"), np.int64),
}


@dataclass(frozen=True)
class Context:
    """What holds inside a model or a function: its opset, and the attributes that it was given."""

    opset: int | None
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)


def _opset_of(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    return next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), None)


@functools.cache
def schema_of(op: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except onnx.defs.SchemaError:
        return None


class Parser:
    """A node that is refused is left out of its graph, which is then only good for finding more."""

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self.tensors: list[tuple[str, TensorProto]] = []
        self.refused: set[str] = set()
        self._functions: dict[FunctionKey, FunctionProto] = {}
        self._called: set[FunctionKey] = set()
        self._copied = 0

    @contextmanager
    def noting(self, prefix: str = "") -> Iterator[None]:
        """Note what the block refuses, and go on."""
        try:
            yield
        except pt.UnsupportedError as error:
            self.refused.add(f"{prefix}{error}")

    def finish(self) -> None:
        if self.refused:
            raise pt.UnsupportedError(f"not supported: {'; '.join(sorted(self.refused))}")

    def model(self, proto: onnx.ModelProto) -> Graph:
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        check_inlining(proto.graph.node, self._functions)
        return self._graph(proto.graph, Context(_opset_of(proto.opset_import)), ChainMap())

    def _graph(self, proto: GraphProto, context: Context, outer: _Names) -> Graph:
        if proto.sparse_initializer:
            self.refused.add("sparse initializers")
        _check_unique((tensor.name for tensor in proto.initializer), "initializer")
        stored = {tensor.name: self._store(tensor.name, tensor) for tensor in proto.initializer}
        inputs, outputs = ([port.name for port in ports] for ports in (proto.input, proto.output))
        sparse = dict.fromkeys(tensor.values.name for tensor in proto.sparse_initializer)
        return self._body(inputs, outputs, proto.node, stored, context, outer.new_child(sparse))

    def function(
        self, proto: FunctionProto, given: Iterable[AttributeProto], caller: Context
    ) -> Graph:
        key = proto.domain, proto.name, proto.overload
        attributes = {a.name: a for a in (*proto.attribute_proto, *given)}
        if any(attribute.type == AttributeProto.GRAPH for attribute in attributes.values()):
            raise pt.UnsupportedError("a function with a graph for an attribute")
        opset = _opset_of(proto.opset_import) or caller.opset
        context = Context(opset, attributes)
        if key in self._called:
            self._count_copy(proto)
        self._called.add(key)
        return self._body(proto.input, proto.output, proto.node, {}, context, ChainMap())

    def _body(
        self,
        inputs: Sequence[str],
        outputs: Sequence[str],
        protos: Iterable[NodeProto],
        stored: dict[str, int],
        context: Context,
        defined: _Names,
    ) -> Graph:
        defined.update(dict.fromkeys(("", *inputs, *stored)))
        nodes = []
        for proto in protos:
            proto = self._bound(proto, context)
            name = proto.name or next(iter(proto.output), "")
            with within(f"{proto.op_type} {name!r}"):
                if missing := [x for x in proto.input if x not in defined]:
                    raise ModelError(f"nothing before it makes its input {missing[0]!r}")
                if again := [x for x in proto.output if x and x in defined]:
                    raise ModelError(f"something before it also makes {again[0]!r}")
                _check_unique((attribute.name for attribute in proto.attribute), "attribute")
                subgraphs = {
                    attribute.name: self._graph(attribute.g, context, defined)
                    for attribute in proto.attribute
                    if attribute.type == AttributeProto.GRAPH
                }
                with self.noting():
                    if work := self._work(proto, context, subgraphs, stored):
                        ports = _trimmed(proto.input), tuple(proto.output)
                        nodes.append(Node(proto.op_type, name, *ports, work))
            defined.update(dict.fromkeys(proto.output))
        if missing := [x for x in outputs if not x or x not in defined]:
            raise ModelError(f"nothing makes the output {missing[0]!r}")
        if damaged := [x for x in (*inputs, *outputs, *stored) if not isinstance(x, str)]:
            raise ModelError(f"the name {damaged[0]!r} is not UTF-8")  # Protobuf then gives bytes.
        return Graph(tuple(inputs), tuple(outputs), stored, rewritten(nodes))

    def _work(
        self, proto: NodeProto, context: Context, graphs: dict[str, Graph], stored: dict[str, int]
    ) -> Convert | Expand | Call | Branch | None:
        op = proto.op_type
        if function := self._functions.get((proto.domain, op, proto.overload)):
            if len(proto.input) > len(function.input) or len(proto.output) > len(function.output):
                raise ModelError("it has more inputs or outputs than its function")
            return Call(self.function(function, proto.attribute, context))
        if proto.domain not in ("", "ai.onnx"):
            raise pt.UnsupportedError(f"{proto.domain}.{op}")
        if context.opset is None:
            raise ModelError("the model names no opset for it, and so may be truncated")
        entry = lookup(op, context.opset)
        if entry is None and op not in ("Constant", "If"):
            raise pt.UnsupportedError(op)
        schema = _schema(op, context.opset)
        _check(proto, schema)
        if isinstance(entry, Converter):
            return Convert(entry, self._attributes(proto, entry), _alike(proto, schema))
        if isinstance(entry, Expansion):
            return Expand(entry, NodeProto.FromString(proto.SerializeToString()), context.opset)
        if op == "If":
            if any(g.inputs or len(g.outputs) != len(proto.output) for g in graphs.values()):
                raise ModelError("a branch takes inputs, or has another number of outputs")
            return Branch(graphs["then_branch"], graphs["else_branch"])
        stored[proto.output[0]] = self._store(proto.output[0], _constant(proto))
        return None

    def _bound(self, proto: NodeProto, context: Context) -> NodeProto:
        """The node with its references to a function's attributes filled in, or dropped."""
        if not any(attribute.ref_attr_name for attribute in proto.attribute):
            return proto
        bound = NodeProto()
        bound.CopyFrom(proto)
        del bound.attribute[:]
        for attribute in proto.attribute:
            reference = attribute.ref_attr_name
            if given := context.attributes.get(reference) if reference else attribute:
                self._count_copy(given)
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound

    def _count_copy(self, proto: FunctionProto | AttributeProto) -> None:
        """Its error is no refusal to note, after which the copying would go on."""
        self._copied += proto.ByteSize()
        if self._copied > MOST_COPIED_BYTES:
            raise ModelError(
                f"the calls of its functions repeat more than {MOST_COPIED_BYTES:,} bytes of "
                "nodes and tensors: make the large tensors initializers, and pass them as inputs"
            )

    def _store(self, name: str, tensor: TensorProto) -> int:
        with self.noting():
            dtype_of(tensor.data_type)
        self.tensors.append((name, tensor))
        return len(self.tensors) - 1

    def _attributes(self, proto: NodeProto, converter: Converter) -> dict:
        op, outputs = proto.op_type, len(_trimmed(proto.output))
        if converter.most_outputs is not None and outputs > converter.most_outputs:
            self.refused.add(f"{op} with {outputs} outputs")
        found: dict[str, Any] = (
            {"outputs": len(proto.output)} if "outputs" in converter.hints else {}
        )
        for attribute in proto.attribute:
            with self.noting(f"{op} with "):
                found[attribute.name] = _attribute(attribute, converter, self._reader)
        return found


def _attribute(attribute: AttributeProto, converter: Converter, reader: TensorReader) -> Any:
    name = attribute.name
    value = _plain(onnx.helper.get_attribute_value(attribute), name)
    if name not in converter.hints:
        raise pt.UnsupportedError(f"the attribute {name}")
    if not converter.takes(name, value):
        raise pt.UnsupportedError(f"{name}={value!r}")
    if np.dtype in converter.hints[name]:
        return dtype_of(value) if value or name == "to" else None
    return reader.read(name, value) if isinstance(value, TensorProto) else value


def _plain(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return tuple(_plain(item, name) for item in value)
    return text_of(value, f"its attribute {name}") if isinstance(value, bytes) else value


def _check_unique(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ModelError(f"it has the {what} {repeated[0]!r} twice")


def _trimmed(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((i + 1 for i, name in enumerate(names) if name), default=0)])


def _schema(op: str, opset: int) -> OpSchema:
    """An older opset does for an op that did not change between it and the oldest."""
    if opset < 1:
        raise ModelError(f"there is no opset {opset}")
    if opset > (newest := min(NEWEST_OPSET, onnx.defs.onnx_opset_version())):
        remedy = "" if opset > NEWEST_OPSET else f" that onnx {onnx.__version__} knows"
        raise pt.UnsupportedError(f"opset {opset} (the newest{remedy} is {newest})")
    schema = schema_of(op, opset)
    if schema is None:
        raise pt.UnsupportedError(f"{op} in opset {opset}, which does not have it")
    oldest = schema_of(op, max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        raise pt.UnsupportedError(f"{op} of opset {opset} (the oldest is {OLDEST_OPSET})")
    return schema


def _check(proto: NodeProto, schema: OpSchema) -> None:
    limits = {
        "inputs": (len(proto.input), schema.min_input, schema.max_input),
        "outputs": (len(proto.output), schema.min_output, schema.max_output),
    }
    for what, (count, least, most) in limits.items():
        if not least <= count <= most:
            raise ModelError(f"it cannot have {count} {what}")
    for name, formal in zip(proto.input, _formal_inputs(proto, schema), strict=True):
        # Exporters leave out the inputs of Resize that opset 11 would have as empty tensors.
        needed = formal.option != OpSchema.FormalParameterOption.Optional
        if not name and needed and formal.name not in ("roi", "scales"):
            raise ModelError(f"its input {formal.name} is left out")
    formals = schema.attributes
    given = {a.name: AttributeProto.AttributeType.Name(a.type) for a in proto.attribute}
    for name, kind in given.items():
        if name not in formals or getattr(OpSchema.AttrType, kind, None) != formals[name].type:
            raise ModelError(f"its opset has no attribute {name} of the type that it is given")
    if missing := [name for name, a in formals.items() if a.required and name not in given]:
        raise ModelError(f"it lacks the attribute {missing[0]}")


def _formal_inputs(proto: NodeProto, schema: OpSchema) -> list[OpSchema.FormalParameter]:
    formals = schema.inputs
    return [formals[min(i, len(formals) - 1)] for i in range(len(proto.input))]


def _alike(proto: NodeProto, schema: OpSchema) -> tuple[tuple[int, ...], ...]:
    positions = defaultdict(list)
    for position, formal in enumerate(_formal_inputs(proto, schema)):
        if proto.input[position] and formal.is_homogeneous:
            positions[formal.type_str].append(position)
    return tuple(tuple(group) for group in positions.values() if len(group) > 1)


def _constant(proto: NodeProto) -> TensorProto:
    if len(proto.attribute) != 1:
        raise ModelError("it must have one value")
    (attribute,) = proto.attribute
    if attribute.name == "value":
        return attribute.t
    if attribute.name not in _CONSTANT_DTYPES:
        raise pt.UnsupportedError(f"Constant with the attribute {attribute.name}")
    value = onnx.helper.get_attribute_value(attribute)
    return onnx.numpy_helper.from_array(np.array(value, _CONSTANT_DTYPES[attribute.name]))
