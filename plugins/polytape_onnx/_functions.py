"""The bodies that ONNX's schemas give for ops that are defined by other ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from polytape.op import Spec
from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Expand, Graph
from polytape_onnx._parse import Context, Parser, schema_of
from polytape_onnx._values import Value


def expand(work: Expand, specs: Sequence[Spec | None]) -> tuple[Graph, list[Value]]:
    """The body for inputs of these types, and its constants."""
    schema = schema_of(work.node.op_type, work.opset)
    assert schema is not None
    body = onnx.FunctionProto.FromString(_body(schema, work, specs))
    if not body.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    del body.output[len(work.node.output) :]  # It does not make those that the node leaves out.
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    parser = Parser(reader := TensorReader())
    graph = parser.function(body, [*defaults, *work.node.attribute], Context(work.opset))
    parser.finish()
    return graph, [Value(array=reader.read(*tensor)) for tensor in parser.tensors]


def _body(schema: onnx.defs.OpSchema, work: Expand, specs: Sequence[Spec | None]) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= work.opset), default=min(versions))

    found: Any = schema  # Its methods for functions have no type stubs.
    if found.has_function:
        return found.get_function_with_opset_version(nearest(found.function_opset_versions))
    types = [_type(spec).SerializeToString() for spec in specs]
    version = nearest(found.context_dependent_function_opset_versions)
    node = work.node.SerializeToString()
    return found.get_context_dependent_function_with_opset_version(version, node, types)


def _type(spec: Spec | None) -> onnx.TypeProto:
    if spec is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
    return onnx.helper.make_tensor_type_proto(code, spec.shape)
