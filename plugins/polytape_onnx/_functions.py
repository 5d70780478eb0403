"""Expands the ops that ONNX's schemas define as functions of other ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from polytape.op import Spec, is_static
from polytape_onnx._errors import ModelError
from polytape_onnx._files import TensorReader
from polytape_onnx._graph import Expand, Graph
from polytape_onnx._parse import Context, Parser, schema_of
from polytape_onnx._values import Value


def expand(work: Expand, specs: Sequence[Spec | None]) -> tuple[Graph, list[Value]]:
    """Return the function's body for inputs of these types, and the body's constants."""
    schema = schema_of(work.node.op_type, work.opset)
    assert schema is not None
    body = onnx.FunctionProto.FromString(_body(schema, work, specs))
    if not body.node:
        raise ModelError("ONNX does not define it for these inputs and attributes")
    del body.output[len(work.node.output) :]  # Skip the outputs that the node omits.
    defaults = [a.default_value for a in schema.attributes.values() if a.default_value.type]
    reader = TensorReader()
    parser = Parser(reader)
    graph = parser.function(body, [*defaults, *work.node.attribute], Context(work.opset))
    parser.finish()
    return graph, [Value(array=reader.read(*tensor)) for tensor in parser.tensors]


def _body(schema: onnx.defs.OpSchema, work: Expand, specs: Sequence[Spec | None]) -> bytes:
    def nearest(versions: Sequence[int]) -> int:
        return max((v for v in versions if v <= work.opset), default=min(versions))

    untyped: Any = schema  # The schema's function methods have no type stubs.
    if untyped.has_function:
        return untyped.get_function_with_opset_version(nearest(untyped.function_opset_versions))
    types = [_type(spec).SerializeToString() for spec in specs]
    version = nearest(untyped.context_dependent_function_opset_versions)
    node = work.node.SerializeToString()
    return untyped.get_context_dependent_function_with_opset_version(version, node, types)


def _type(spec: Spec | None) -> onnx.TypeProto:
    if spec is None:
        return onnx.TypeProto()
    code = onnx.helper.np_dtype_to_tensor_dtype(spec.dtype)
    return onnx.helper.make_tensor_type_proto(
        code, [n if is_static(n) else None for n in spec.shape]
    )
