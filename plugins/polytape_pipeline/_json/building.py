"""Makes a stage of its valid description."""

from __future__ import annotations

from polytape_pipeline._json import schema, shapes
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Input, Output
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.cpu import CpuOp
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.shader import Shader
from polytape_pipeline._steps.step import EVERYTHING, Step
from polytape_pipeline._steps.tensors import TensorOp


def stage_of(given: schema.Stage) -> Stage:
    return Stage(
        given.stage_id,
        [_step(operation) for operation in given.operations],
        inputs=[_input(port) for port in given.inputs],
        outputs=[Output(x.name, x.shape_expr and shapes.rule(x.shape_expr)) for x in given.outputs],  # type: ignore[arg-type]
        parameters=[Parameter(name, value) for name, value in given.parameters.items()],
        from_json=True,
    )


def _input(port: schema.Port) -> Input:
    if port.port_type == "exact_input":
        return Input(port.name, shapes.literal(port.shape_expr))
    return Input(
        port.name,
        min_dimensions=port.min_dimensions,
        max_dimensions=port.max_dimensions,
        required=port.required is not False,
    )


def _step(given: schema.Operation) -> Step:
    name, inputs, outputs = given.operation or "", given.input_keys, given.output_keys
    if given.op_kind == "shader":
        threads = next(iter(given.workgroup_size), None)
        return Shader(
            given.wgsl or "", "shader", inputs, outputs, given.shader_parameters, threads=threads
        )
    if given.op_kind == "expression_cpu":
        texts = {key: str(text) for key, text in given.named_arguments.items()}
        return Expression(
            texts, "expression", inputs or ["input"], outputs or [*texts], given.arguments
        )
    named = {key: x for key, x in given.arguments.items() if key != "args"} | given.named_arguments
    if given.op_kind == "cpu":
        return CpuOp(name, inputs or EVERYTHING, outputs, named)
    arguments = given.arguments.get("args", [])
    arguments = arguments if isinstance(arguments, list) else [arguments]
    return TensorOp(name, inputs or ["input"], outputs or ["output"], arguments, named)
