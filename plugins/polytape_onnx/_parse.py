"""Validates nodes against ONNX's schemas and the converters, and collects what is unsupported."""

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
from polytape_onnx import _ops  # noqa: F401  Registers the converters.
from polytape_onnx._errors import ModelError, decode_text, error_context
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Branch, Call, Convert, Expand, Graph, Loop, Node, Scan, Work
from polytape_onnx._inlining import FunctionKey, check_inlining
from polytape_onnx._limits import MAX_INLINED_BYTES
from polytape_onnx._ports import dtype_of
from polytape_onnx._registry import NEWEST_OPSET, OLDEST_OPSET, Converter, Expansion, lookup
from polytape_onnx._rewrite import rewrite

# A scoped set of names: a branch also sees those of the enclosing graphs.
_Names = ChainMap[str, None]
_CONSTANT_DTYPES = {
    **dict.fromkeys(("value_float", "value_floats"), np.float32),
    **dict.fromkeys(("value_int", "value_ints"), np.int64),
}


@dataclass(frozen=True)
class Context:
    """The opset of a model or a function, and the attributes that the function was called with."""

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
    """Converts protobufs to `Graph`s.

    An unsupported node is noted and left out, so that parsing can go on and find the others. The
    graph is then incomplete, and `finish` raises.
    """

    def __init__(self, reader: TensorReader) -> None:
        self._reader = reader
        self.tensors: list[tuple[str, TensorProto]] = []
        self.unsupported: set[str] = set()
        self._functions: dict[FunctionKey, FunctionProto] = {}
        self._called: set[FunctionKey] = set()
        self._copied = 0

    @contextmanager
    def collecting_unsupported(self, prefix: str = "") -> Iterator[None]:
        """Record an UnsupportedError that the block raises, and continue."""
        try:
            yield
        except pt.UnsupportedError as error:
            self.unsupported.add(f"{prefix}{error}")

    def finish(self) -> None:
        if self.unsupported:
            raise pt.UnsupportedError(f"not supported: {'; '.join(sorted(self.unsupported))}")

    def model(self, proto: onnx.ModelProto) -> Graph:
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        check_inlining(proto.graph.node, self._functions)
        return self._graph(proto.graph, Context(_opset_of(proto.opset_import)), ChainMap())

    def _graph(self, proto: GraphProto, context: Context, outer: _Names) -> Graph:
        if proto.sparse_initializer:
            self.unsupported.add("sparse initializers")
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
            proto = self._bind_attributes(proto, context)
            name = proto.name or next(iter(proto.output), "")
            with error_context(f"{proto.op_type} {name!r}"):
                if missing := [x for x in proto.input if x not in defined]:
                    raise ModelError(f"no earlier node produces its input {missing[0]!r}")
                if redefined := [x for x in proto.output if x and x in defined]:
                    raise ModelError(f"it redefines {redefined[0]!r}")
                _check_unique((attribute.name for attribute in proto.attribute), "attribute")
                subgraphs = {
                    attribute.name: self._graph(attribute.g, context, defined)
                    for attribute in proto.attribute
                    if attribute.type == AttributeProto.GRAPH
                }
                with self.collecting_unsupported():
                    if work := self._resolve(proto, context, subgraphs, stored):
                        ports = _without_trailing_empty(proto.input), tuple(proto.output)
                        nodes.append(Node(proto.op_type, name, *ports, work))
            defined.update(dict.fromkeys(proto.output))
        if missing := [x for x in outputs if not x or x not in defined]:
            raise ModelError(f"no node produces the output {missing[0]!r}")
        if damaged := [x for x in (*inputs, *outputs, *stored) if not isinstance(x, str)]:
            # Protobuf returns such a name as bytes.
            raise ModelError(f"the name {damaged[0]!r} is not UTF-8")
        return Graph(tuple(inputs), tuple(outputs), stored, rewrite(nodes))

    def _resolve(
        self, proto: NodeProto, context: Context, graphs: dict[str, Graph], stored: dict[str, int]
    ) -> Work | None:
        op = proto.op_type
        if function := self._functions.get((proto.domain, op, proto.overload)):
            if len(proto.input) > len(function.input) or len(proto.output) > len(function.output):
                raise ModelError("it has more inputs or outputs than its function")
            return Call(self.function(function, proto.attribute, context))
        if proto.domain not in ("", "ai.onnx"):
            raise pt.UnsupportedError(f"{proto.domain}.{op}")
        if context.opset is None:
            raise ModelError("the model imports no opset for it, so it may be truncated")
        entry = lookup(op, context.opset)
        if entry is None and op not in ("Constant", "If", "Loop", "Scan"):
            raise pt.UnsupportedError(op)
        schema = _schema(op, context.opset)
        _check_against_schema(proto, schema)
        if isinstance(entry, Converter):
            return Convert(entry, self._attributes(proto, entry), _same_dtype_groups(proto, schema))
        if isinstance(entry, Expansion):
            return Expand(entry, NodeProto.FromString(proto.SerializeToString()), context.opset)
        if op == "If":
            if any(g.inputs or len(g.outputs) != len(proto.output) for g in graphs.values()):
                raise ModelError(
                    "a branch takes inputs, or has a different number of outputs than the node"
                )
            return Branch(graphs["then_branch"], graphs["else_branch"])
        if op in ("Loop", "Scan"):
            return (_loop if op == "Loop" else _scan)(proto, graphs["body"])
        stored[proto.output[0]] = self._store(proto.output[0], _constant(proto))
        return None

    def _bind_attributes(self, proto: NodeProto, context: Context) -> NodeProto:
        """Substitute the function's attributes into a node, and drop references to unset ones."""
        if not any(attribute.ref_attr_name for attribute in proto.attribute):
            return proto
        bound = NodeProto()
        bound.CopyFrom(proto)
        del bound.attribute[:]
        for attribute in proto.attribute:
            reference = attribute.ref_attr_name
            given = context.attributes.get(reference) if reference else attribute
            if given:
                self._count_copy(given)
                bound.attribute.append(given)
                bound.attribute[-1].name = attribute.name
        return bound

    def _count_copy(self, proto: FunctionProto | AttributeProto) -> None:
        """Enforce the inlining limit. An UnsupportedError would be collected and not stop it."""
        self._copied += proto.ByteSize()
        if self._copied > MAX_INLINED_BYTES:
            raise ModelError(
                f"the calls of its functions repeat more than {MAX_INLINED_BYTES:,} bytes of "
                "nodes and tensors: make the large tensors initializers, and pass them as inputs"
            )

    def _store(self, name: str, tensor: TensorProto) -> int:
        with self.collecting_unsupported():
            dtype_of(tensor.data_type)
        self.tensors.append((name, tensor))
        return len(self.tensors) - 1

    def _attributes(self, proto: NodeProto, converter: Converter) -> dict:
        op, outputs = proto.op_type, len(_without_trailing_empty(proto.output))
        if converter.max_outputs is not None and outputs > converter.max_outputs:
            self.unsupported.add(f"{op} with {outputs} outputs")
        found: dict[str, Any] = (
            {"outputs": len(proto.output)} if "outputs" in converter.hints else {}
        )
        for attribute in proto.attribute:
            with self.collecting_unsupported(f"{op} with "):
                found[attribute.name] = _attribute(attribute, converter, self._reader)
        return found


def _loop(proto: NodeProto, body: Graph) -> Loop:
    carried = max(len(proto.input), 2) - 2
    if len(body.inputs) != 2 + carried or not carried <= len(proto.output) == len(body.outputs) - 1:
        raise ModelError("its body's inputs and outputs do not match its own")
    return Loop(body)


def _scan(proto: NodeProto, body: Graph) -> Scan:
    given = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}
    carried = len(proto.input) - given["num_scan_inputs"]
    matches = len(body.inputs) == len(proto.input) and len(body.outputs) == len(proto.output)
    if not (matches and 0 <= carried < len(proto.input) and carried <= len(proto.output)):
        raise ModelError("its body's inputs and outputs, and num_scan_inputs, do not match its own")

    def layouts(side: str, count: int) -> tuple[tuple[int, bool], ...]:
        axes, directions = (
            given.get(f"scan_{side}_{x}", [0] * count) for x in ("axes", "directions")
        )
        if not len(axes) == len(directions) == count or not set(directions) <= {0, 1}:
            raise ModelError(f"it needs an axis and a direction for each of {count} scan {side}s")
        return tuple(zip(axes, map(bool, directions), strict=True))

    inputs, outputs = len(proto.input) - carried, len(proto.output) - carried
    return Scan(body, layouts("input", inputs), layouts("output", outputs))


def _attribute(attribute: AttributeProto, converter: Converter, reader: TensorReader) -> Any:
    name = attribute.name
    value = _to_python(onnx.helper.get_attribute_value(attribute), name)
    if name not in converter.hints:
        raise pt.UnsupportedError(f"the attribute {name}")
    if not converter.accepts(name, value):
        raise pt.UnsupportedError(f"{name}={value!r}")
    if np.dtype in converter.hints[name]:
        return dtype_of(value) if value or name == "to" else None
    return reader.read(name, value) if isinstance(value, TensorProto) else value


def _to_python(value: Any, name: str) -> Any:
    if isinstance(value, list):
        return tuple(_to_python(item, name) for item in value)
    return decode_text(value, f"its attribute {name}") if isinstance(value, bytes) else value


def _check_unique(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ModelError(f"it has the {what} {repeated[0]!r} twice")


def _without_trailing_empty(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(names[: max((i + 1 for i, name in enumerate(names) if name), default=0)])


def _schema(op: str, opset: int) -> OpSchema:
    """Return an op's schema. An opset below the oldest is accepted if the op has not changed."""
    if opset < 1:
        raise ModelError(f"there is no opset {opset}")
    newest = min(NEWEST_OPSET, onnx.defs.onnx_opset_version())
    if opset > newest:
        remedy = "" if opset > NEWEST_OPSET else f" that onnx {onnx.__version__} knows"
        raise pt.UnsupportedError(f"opset {opset} (the newest{remedy} is {newest})")
    schema = schema_of(op, opset)
    if schema is None:
        raise pt.UnsupportedError(f"{op} in opset {opset}, which does not have it")
    oldest = schema_of(op, max(opset, OLDEST_OPSET))
    if oldest is None or oldest.since_version != schema.since_version:
        raise pt.UnsupportedError(f"{op} of opset {opset} (the oldest is {OLDEST_OPSET})")
    return schema


def _check_against_schema(proto: NodeProto, schema: OpSchema) -> None:
    limits = {
        "inputs": (len(proto.input), schema.min_input, schema.max_input),
        "outputs": (len(proto.output), schema.min_output, schema.max_output),
    }
    for what, (count, minimum, maximum) in limits.items():
        if not minimum <= count <= maximum:
            raise ModelError(f"it cannot have {count} {what}")
    for name, formal in zip(proto.input, _formal_inputs(proto, schema), strict=True):
        # Exporters omit the inputs of Resize that opset 11 requires as empty tensors.
        needed = formal.option != OpSchema.FormalParameterOption.Optional
        if not name and needed and formal.name not in ("roi", "scales"):
            raise ModelError(f"its input {formal.name} is missing")
    formals = schema.attributes
    given = {a.name: AttributeProto.AttributeType.Name(a.type) for a in proto.attribute}
    for name, kind in given.items():
        if name not in formals or getattr(OpSchema.AttrType, kind, None) != formals[name].type:
            raise ModelError(f"its opset has no attribute {name} of the given type")
    if missing := [name for name, a in formals.items() if a.required and name not in given]:
        raise ModelError(f"it lacks the attribute {missing[0]}")


def _formal_inputs(proto: NodeProto, schema: OpSchema) -> list[OpSchema.FormalParameter]:
    formals = schema.inputs
    return [formals[min(i, len(formals) - 1)] for i in range(len(proto.input))]


def _same_dtype_groups(proto: NodeProto, schema: OpSchema) -> tuple[tuple[int, ...], ...]:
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
