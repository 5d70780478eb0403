"""Validates one stage: its ports and its operations."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from polytape_pipeline._errors import ExpressionError, hint, is_number, listed, unknown
from polytape_pipeline._json import schema, shapes
from polytape_pipeline._json.report import Report
from polytape_pipeline._steps import expression, parsing
from polytape_pipeline._steps.registry import CPU_OPS, TENSOR_OPS

_UNSUPPORTED = ("dynamic_cpu", "merge", "split")


def check_stage(stage: schema.Stage, path: str, report: Report) -> None:
    if stage.stage_kind != "DynamicStage":
        message = f"{stage.stage_kind!r} is built as a DynamicStage, which is the only kind"
        report._warn("STAGE_KIND_UNKNOWN", f"{path}.stage_kind", message)
    _check_ports(stage.inputs, schema.INPUT_TYPES, f"{path}.inputs", report)
    _check_ports(stage.outputs, schema.OUTPUT_TYPES, f"{path}.outputs", report)
    for k, port in enumerate(stage.outputs):
        if port.shape_expr is not None:
            for error in shapes.problems(port.shape_expr, _visible(stage, port), stage.parameters):
                report._error(str(error.code), f"{path}.outputs[{k}].shape_expr", str(error))
    for k, operation in enumerate(stage.operations):
        check = _BY_KIND.get(operation.op_kind, _refuse_kind)
        check(operation, stage, f"{path}.operations[{k}]", report)


def is_new(name: str, seen: set[str], what: str, path: str, report: Report) -> bool:
    """`what` is such as `stage id`."""
    if name in seen:
        report._error(
            f"DUP_{what.upper().replace(' ', '_')}", path, f"the {what} {name!r} is taken"
        )
        return False
    seen.add(name)
    return True


def _check_ports(
    ports: Sequence[schema.Port], types: Collection[str], side: str, report: Report
) -> None:
    seen: set[str] = set()
    for k, port in enumerate(ports):
        path = f"{side}[{k}]"
        is_new(port.name, seen, "port name", f"{path}.name", report)
        if port.port_type not in types:
            message = f"on this side the types are {listed(types)}, not {port.port_type!r}"
            report._error("PORT_TYPE_UNKNOWN", f"{path}.port_type", message)
        if port.port_type == "exact_input" and shapes.literal(port.shape_expr) is None:
            message = "an exact_input needs a shape_expr whose shape is a list of positive integers"
            report._error("PORT_SHAPE_INVALID", f"{path}.shape_expr", message)
        least, most = port.min_dimensions or 0, port.max_dimensions
        if least < 0 or (most is not None and most < least):
            message = f"no rank is from min_dimensions {least} to max_dimensions {most}"
            report._error("PORT_DIMENSIONS_INVALID", path, message + ", or one is negative")


def _visible(stage: schema.Stage, port: schema.Port) -> list[str]:
    shaders = [x for x in stage.operations if x.op_kind == "shader" and port.name in x.output_keys]
    names = [key for x in shaders or stage.operations for key in x.input_keys]
    if not shaders:
        names += ["input", *(x.name for x in stage.inputs)]
        names += [key for x in stage.operations for key in x.output_keys]
    return list(dict.fromkeys(names))


def _refuse_kind(
    operation: schema.Operation, stage: schema.Stage, path: str, report: Report
) -> None:
    kind, path = operation.op_kind, f"{path}.op_kind"
    if not kind:
        report._error(
            "OP_KIND_MISSING", path, f"it is one of {listed(schema.OP_KINDS)}, and is empty"
        )
    elif kind in _UNSUPPORTED:
        report._error(
            "OP_KIND_UNSUPPORTED", path, f"{kind} cannot run: write an expression or a shader"
        )
    else:
        report._error("OP_KIND_UNKNOWN", path, unknown("kind", kind, schema.OP_KINDS))


def _check_name(
    operation: schema.Operation, stage: schema.Stage, path: str, report: Report
) -> None:
    name, known = operation.operation, CPU_OPS if operation.op_kind == "cpu" else TENSOR_OPS
    if not name:
        report._error("OP_NAME_MISSING", f"{path}.operation", f"a {operation.op_kind} needs a name")
    elif name not in known:
        message = f"no {operation.op_kind} is registered as {name!r}; {hint(name, known)}"
        report._error("OP_NAME_UNKNOWN", f"{path}.operation", message)


def _check_shader(
    operation: schema.Operation, stage: schema.Stage, path: str, report: Report
) -> None:
    if not (operation.wgsl or "").strip():
        report._error("SHADER_SOURCE_MISSING", f"{path}.wgsl", "a shader needs its source")
    if operation.arguments or operation.named_arguments:
        report._warn(
            "ARGUMENTS_UNUSED", path, "a shader reads only shader_parameters and the stage's"
        )


def _check_expressions(
    operation: schema.Operation, stage: schema.Stage, path: str, report: Report
) -> None:
    path, keys = f"{path}.named_arguments", operation.input_keys or ["input"]
    if not operation.named_arguments:
        report._error("EXPRESSION_MISSING", path, "it needs an expression for each output key")
    bound = [name for name, value in stage.parameters.items() if is_number(value)]
    bound += [*operation.arguments, *(key for key in keys if key != expression.primary_key(keys))]
    for key, text in operation.named_arguments.items():
        try:
            for message in expression.unknown_names(parsing.parse(str(text)), bound):
                report._error("EXPRESSION_UNKNOWN_NAME", f"{path}.{key}", message)
        except ExpressionError as error:
            report._error("EXPRESSION_INVALID", f"{path}.{key}", str(error))


_BY_KIND: dict[str, Callable[[schema.Operation, schema.Stage, str, Report], None]] = {
    "tensor_op": _check_name,
    "cpu": _check_name,
    "shader": _check_shader,
    "expression_cpu": _check_expressions,
}
