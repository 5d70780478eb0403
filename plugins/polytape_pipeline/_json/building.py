"""Builds a stage from its validated JSON description."""

from __future__ import annotations

from polytape_pipeline._json import schema, shapes
from polytape_pipeline._parameters import Parameter
from polytape_pipeline._ports import Input, Output
from polytape_pipeline._stage import Stage
from polytape_pipeline._steps.cpu import CpuOp
from polytape_pipeline._steps.expression import Expression
from polytape_pipeline._steps.shader import Shader
from polytape_pipeline._steps.step import ALL_KEYS, Step
from polytape_pipeline._steps.tensors import TensorOp


def build_stage(config: schema.Stage) -> Stage:
    return Stage(
        config.stage_id,
        [_step(operation) for operation in config.operations],
        inputs=[_input(port) for port in config.inputs],
        outputs=[_output(port) for port in config.outputs],
        parameters=[Parameter(name, value) for name, value in config.parameters.items()],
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


def _output(port: schema.Port) -> Output:
    shape = None if port.shape_expr is None else shapes.rule(port.shape_expr)
    return Output(port.name, shape)  # type: ignore[arg-type]


def _step(config: schema.Operation) -> Step:
    name, inputs, outputs = config.operation or "", config.input_keys, config.output_keys
    if config.op_kind == "shader":
        threads = next(iter(config.workgroup_size), None)
        return Shader(
            config.wgsl or "", "shader", inputs, outputs, config.shader_parameters, threads=threads
        )
    if config.op_kind == "expression_cpu":
        texts = {key: str(text) for key, text in config.named_arguments.items()}
        return Expression(
            texts, "expression", inputs or ["input"], outputs or [*texts], config.arguments
        )
    named = {
        key: x for key, x in config.arguments.items() if key != "args"
    } | config.named_arguments
    if config.op_kind == "cpu":
        return CpuOp(name, inputs or ALL_KEYS, outputs, named)
    arguments = config.arguments.get("args", [])
    arguments = arguments if isinstance(arguments, list) else [arguments]
    return TensorOp(name, inputs or ["input"], outputs or ["output"], arguments, named)
