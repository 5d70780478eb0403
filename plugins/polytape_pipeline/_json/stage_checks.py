"""Validates one stage: its ports and its operations."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from polytape_pipeline._errors import (
    ExpressionError,
    is_number,
    join_names,
    suggestion,
    unknown_name,
)
from polytape_pipeline._json import schema, shapes
from polytape_pipeline._json.report import Report
from polytape_pipeline._steps import expression, expression_parser
from polytape_pipeline._steps.registry import CPU_OPS, TENSOR_OPS
from polytape_pipeline._steps.step import ALL_KEYS

_UNSUPPORTED = ("dynamic_cpu", "merge", "split")


def check_stage(stage: schema.Stage, path: str, report: Report) -> None:
    if stage.stage_kind != "DynamicStage":
        message = f"{stage.stage_kind!r} is built as a DynamicStage, which is the only kind"
        report._warn("STAGE_KIND_UNKNOWN", f"{path}.stage_kind", message)
    _check_ports(stage.inputs, schema.INPUT_TYPES, f"{path}.inputs", report)
    _check_ports(stage.outputs, schema.OUTPUT_TYPES, f"{path}.outputs", report)
    _check_shapes(stage, f"{path}.outputs", report)
    numbers = dict.fromkeys(name for name, value in stage.parameters.items() if is_number(value))
    for k, operation in enumerate(stage.operations):
        _check_operation(operation, numbers, f"{path}.operations[{k}]", report)


def check_unique(name: str, seen: set[str], what: str, path: str, report: Report) -> bool:
    """Report a duplicate name, or add it to `seen`. `what`, such as "stage id", gives the code."""
    if name in seen:
        report._error(
            f"DUP_{what.upper().replace(' ', '_')}", path, f"the {what} {name!r} is already in use"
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
        check_unique(port.name, seen, "port name", f"{path}.name", report)
        if port.port_type not in types:
            message = (
                f"the port type must be one of {join_names(types)} here, not {port.port_type!r}"
            )
            report._error("PORT_TYPE_UNKNOWN", f"{path}.port_type", message)
        if port.port_type == "exact_input" and shapes.literal(port.shape_expr) is None:
            message = "an exact_input needs a shape_expr whose shape is a list of positive integers"
            report._error("PORT_SHAPE_INVALID", f"{path}.shape_expr", message)
        min_rank, max_rank = port.min_dimensions or 0, port.max_dimensions
        if min_rank < 0 or (max_rank is not None and max_rank < min_rank):
            message = (
                f"min_dimensions ({min_rank}) and max_dimensions ({max_rank}) must be non-negative "
                "and in ascending order"
            )
            report._error("PORT_DIMENSIONS_INVALID", path, message)


def _check_shapes(stage: schema.Stage, path: str, report: Report) -> None:
    """Check output shapes. A shader's may refer only to its inputs, and others to any key."""
    available = dict.fromkeys(key for x in stage.operations for key in x.input_keys)
    available |= dict.fromkeys(["input", *(x.name for x in stage.inputs)])
    available |= dict.fromkeys(key for x in stage.operations for key in x.output_keys)
    shaders: dict[str, list[schema.Operation]] = {}
    for operation in stage.operations:
        for key in operation.output_keys if operation.op_kind == "shader" else ():
            shaders.setdefault(key, []).append(operation)
    for k, port in enumerate(stage.outputs):
        if port.shape_expr is not None:
            read = dict.fromkeys(key for x in shaders.get(port.name, ()) for key in x.input_keys)
            visible = read if port.name in shaders else available
            for error in shapes.problems(port.shape_expr, visible, stage.parameters):
                report._error(str(error.code), f"{path}[{k}].shape_expr", str(error))


def _check_operation(
    operation: schema.Operation, numbers: Collection[str], path: str, report: Report
) -> None:
    """Check one operation. `numbers` names the stage's numeric parameters."""
    match operation.op_kind:
        case "tensor_op" | "cpu":
            _check_name(operation, path, report)
        case "shader":
            _check_shader(operation, path, report)
        case "expression_cpu":
            _check_expressions(operation, numbers, path, report)
        case _:
            _report_bad_kind(operation, path, report)
    if operation.op_kind != "cpu" and tuple(operation.input_keys) == ALL_KEYS:
        message = "only a cpu operation can read all keys: list the keys that this operation reads"
        report._error("OP_INPUTS_INVALID", f"{path}.input_keys", message)


def _report_bad_kind(operation: schema.Operation, path: str, report: Report) -> None:
    kind, path = operation.op_kind, f"{path}.op_kind"
    if not kind:
        report._error(
            "OP_KIND_MISSING",
            path,
            f"op_kind is empty, and must be one of {join_names(schema.OP_KINDS)}",
        )
    elif kind in _UNSUPPORTED:
        report._error(
            "OP_KIND_UNSUPPORTED", path, f"{kind} is not supported: use an expression or a shader"
        )
    else:
        report._error("OP_KIND_UNKNOWN", path, unknown_name("kind", kind, schema.OP_KINDS))


def _check_name(operation: schema.Operation, path: str, report: Report) -> None:
    name, known = operation.operation, CPU_OPS if operation.op_kind == "cpu" else TENSOR_OPS
    if not name:
        report._error("OP_NAME_MISSING", f"{path}.operation", f"a {operation.op_kind} needs a name")
    elif name not in known:
        message = f"no {operation.op_kind} is registered as {name!r}; {suggestion(name, known)}"
        report._error("OP_NAME_UNKNOWN", f"{path}.operation", message)


def _check_shader(operation: schema.Operation, path: str, report: Report) -> None:
    if not (operation.wgsl or "").strip():
        report._error("SHADER_SOURCE_MISSING", f"{path}.wgsl", "a shader needs its source")
    if operation.arguments or operation.named_arguments:
        report._warn(
            "ARGUMENTS_UNUSED",
            path,
            "a shader ignores arguments: use shader_parameters or the stage's parameters",
        )


def _check_expressions(
    operation: schema.Operation, numbers: Collection[str], path: str, report: Report
) -> None:
    path, keys = f"{path}.named_arguments", operation.input_keys or ["input"]
    if not operation.named_arguments:
        report._error(
            "EXPRESSION_MISSING", path, "named_arguments needs an expression for each output key"
        )
    bound = numbers, operation.arguments, expression.secondary_inputs(keys)
    for key, text in operation.named_arguments.items():
        try:
            for message in expression.unknown_names(expression_parser.parse(str(text)), *bound):
                report._error("EXPRESSION_UNKNOWN_NAME", f"{path}.{key}", message)
        except ExpressionError as error:
            report._error("EXPRESSION_INVALID", f"{path}.{key}", str(error))
