"""Validates a network: its pipelines with their connections, its links and its assets."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polytape as pt
from polytape_pipeline import _asset, _dataflow, _link_sync, _queue, _wiring
from polytape_pipeline._errors import AssetError, PortError, is_integer, unknown_name
from polytape_pipeline._json import schema
from polytape_pipeline._json.asset_sources import parse_source
from polytape_pipeline._json.building import build_stage
from polytape_pipeline._json.reading import Document, document_name, read
from polytape_pipeline._json.report import RUN_ERRORS, NetworkError, Report, ReportFull
from polytape_pipeline._json.stage_checks import check_stage, check_unique
from polytape_pipeline._steps.tensors import TensorOp

_MODES = ("latest", "latest_autorun")


@dataclass
class WiredPipeline:
    """A pipeline's stages by id, its valid connections, and the stage that runs last."""

    stages: dict[str, schema.Stage]
    connections: list[_wiring.Connection]
    last: schema.Stage | None

    def reads(self, name: str) -> bool:
        """Return whether a run input with this name reaches a stage."""
        return name in self._unfed or None in self._unfed

    @cached_property
    def _unfed(self) -> set[str | None]:
        """The names of the unconnected inputs. None stands for a stage that accepts any name."""
        fed = {(x.target, name) for x in self.connections for name in (x.input, None)}
        return {
            name
            for id, stage in self.stages.items()
            for name in [port.name for port in stage.inputs] or [None]  # type: ignore[list-item]
            if (id, name) not in fed
        }


def validate(document: Document) -> Report:
    """Check a JSON network, given as a dict or a file path, without loading or running anything.

    Shaders are not compiled, and references such as `param:NAME` are not checked.

    These errors make `load_network` raise `NetworkError`:

    - `JSON_INVALID`: a syntax error such as a comment or a trailing comma, reported with its line
      and column; a lone surrogate; or a document that is too large or too deep.
    - `SCHEMA_INVALID`: a key is missing, has the wrong type or has too many items. Nothing more is
      checked after this.
    - `UNSUPPORTED_SCHEMA_VERSION`: the version is not 1.
    - `DUP_PIPELINE_ID`, `DUP_STAGE_ID`, `DUP_PORT_NAME`, `DUP_ASSET_NAME`: a duplicate name.
    - `QUEUE_STRATEGY_UNKNOWN`: an unknown queue strategy.
    - `QUEUE_INVALID`: a queue limit is not a positive integer.
    - `PORT_TYPE_UNKNOWN`: the port type is not valid for an input, or for an output.
    - `PORT_SHAPE_INVALID`: an exact input has no fixed shape.
    - `PORT_DIMENSIONS_INVALID`: no rank satisfies the dimension bounds.
    - `SHAPE_INVALID_DIM`: a fixed shape has an invalid size.
    - `SHAPE_PARAM_MISSING`: a fixed shape names no integer parameter of the stage.
    - `SHAPE_EVAL_ERROR`: a fixed shape is not a list of up to 64 sizes.
    - `SHAPE_OP_UNKNOWN`: an unknown shape op.
    - `SHAPE_INPUT_UNKNOWN`: a shape refers to an input that the shader or stage does not have.
    - `SHAPE_RESULT_EMPTY`, `SHAPE_AXIS_OOB`: `concat_along` has no inputs, or an invalid axis.
    - `OP_KIND_MISSING`, `OP_KIND_UNKNOWN`: `op_kind` is empty or unknown.
    - `OP_KIND_UNSUPPORTED`: `op_kind` is `dynamic_cpu`, `merge` or `split`.
    - `OP_NAME_MISSING`, `OP_NAME_UNKNOWN`: the op has no name, or is not registered.
    - `OP_INPUTS_INVALID`: an operation other than `cpu` has the `input_keys` `["*"]`.
    - `SHADER_SOURCE_MISSING`: a shader has no `wgsl`.
    - `EXPRESSION_MISSING`, `EXPRESSION_INVALID`, `EXPRESSION_UNKNOWN_NAME`: an expression is
      missing, does not parse, or uses an unknown name.
    - `CONNECTION_UNKNOWN_STAGE`, `CONNECTION_UNKNOWN_OUTPUT`, `CONNECTION_UNKNOWN_INPUT`: an
      endpoint does not exist.
    - `CONNECTION_AMBIGUOUS_OUTPUT`, `CONNECTION_AMBIGUOUS_INPUT`: a port is omitted, and the stage
      has several with none called `output` or `input`.
    - `CONNECTION_DUPLICATE_INPUT`: an input is connected twice.
    - `CONNECTION_CYCLE`, `LINK_AUTORUN_CYCLE`: connections or autorun links form a cycle.
    - `LINK_UNKNOWN_FROM_PIPELINE`, `LINK_UNKNOWN_TO_PIPELINE`: the pipeline does not exist.
    - `LINK_UNKNOWN_FROM_OUTPUT`: the source's last stage has no such output.
    - `LINK_UNKNOWN_TO_INPUT`: no stage of the target reads that input from the run.
    - `ASSET_STRATEGY_UNKNOWN`: an unknown asset strategy.
    - `ASSET_SOURCE_INVALID`: a malformed source. For an optional asset it is a warning.

    A network with only the following errors loads, so that it can be shown, patched and saved, but
    `run_once` and `start` raise `NetworkError`:

    - `OP_RESULT_UNUSED`: nothing reads an operation's result. Give the next operation
      `"input_keys": ["output"]`, or remove this one.
    - `OP_ARGUMENTS_INVALID`: a tensor op lacks an argument, or has an unknown one.
    - `STAGE_RESULT_UNUSED`: nothing reads the result of a stage without output ports. Connect the
      stage, or declare a port and read it with `Pipeline.latest`.
    - `STAGE_INPUT_AMBIGUOUS`: `input` could be the run's input or the previous result, because a
      later stage reads that result by name. Add connections.
    - `LINK_MODE_UNKNOWN`: an unknown link `mode`.
    - `LINK_FRAMES_UNPAIRED`: links branch and rejoin, so a run could mix different frames. Make the
      branches connected stages of one pipeline.

    These are warnings:

    - `KEY_UNKNOWN`: an unknown key, reported with the closest known one.
    - `STAGE_KIND_UNKNOWN`: `stage_kind` is not `DynamicStage`.
    - `ARGUMENTS_UNUSED`: a shader has `arguments` or `named_arguments`.
    - `ASSET_UNDECLARED`: a stage names an asset that the network does not have.
    - `LINK_DUPLICATE_INPUT`: two links set the same input.

    Example:
        >>> from polytape_pipeline import validate
        >>> report = validate({"schema_version": 2, "pipelines": []})
        >>> report.ok, report.errors[0].code
        (False, 'UNSUPPORTED_SCHEMA_VERSION')
    """
    return _parse_and_check(document)[1]


def parse_valid(document: Document) -> tuple[schema.Network, Report]:
    """Return the parsed network and its report, or raise NetworkError if it cannot be built."""
    network, report = _parse_and_check(document)
    if network is None or any(x.code not in RUN_ERRORS for x in report.errors):
        raise NetworkError(document_name(document, "the network"), report)
    return network, report


def _parse_and_check(document: Document) -> tuple[schema.Network | None, Report]:
    report = Report()
    network = read(document, schema.Network, report)
    if network is not None:
        with suppress(ReportFull):
            _check(network, report)
    return network, report


def _check(network: schema.Network, report: Report) -> None:
    pipelines: dict[str, WiredPipeline] = {}
    seen: set[str] = set()
    for k, pipeline in enumerate(network.pipelines):
        path = f"pipelines[{k}]"
        check_unique(pipeline.id, seen, "pipeline id", f"{path}.id", report)
        _check_queue(pipeline.queue or schema.Queue(), f"{path}.queue", report)
        ids: set[str] = set()
        for j, stage in enumerate(pipeline.stages):
            check_unique(stage.stage_id, ids, "stage id", f"{path}.stages[{j}].stage_id", report)
            check_stage(stage, f"{path}.stages[{j}]", report)
        pipelines.setdefault(
            pipeline.id, resolve_connections(pipeline, f"{path}.connections", report)
        )
    _check_links(network, pipelines, report)
    _check_assets(network, report)
    if report.ok:
        for k, pipeline in enumerate(network.pipelines):
            _check_data_flow(pipeline, pipelines[pipeline.id], f"pipelines[{k}]", report)
        for k, link in enumerate(network.inter_pipeline_links):
            if link.mode.lower() not in _MODES:
                message = unknown_name("mode", link.mode, _MODES)
                report._error("LINK_MODE_UNKNOWN", f"inter_pipeline_links[{k}].mode", message)
        edges = [
            _link_sync.Edge(x.from_pipeline, x.to_pipeline, x.to_input, x.autorun)
            for x in network.inter_pipeline_links
        ]
        for edge, error in _link_sync.unsynchronized_links(edges):
            report._error(str(error.code), f"inter_pipeline_links[{edges.index(edge)}]", str(error))


def _check_data_flow(
    pipeline: schema.Pipeline, wiring: WiredPipeline, path: str, report: Report
) -> None:
    """Report unused results and invalid arguments. The pipeline must have no other errors."""
    stages = {x.stage_id: build_stage(x) for x in pipeline.stages}
    paths = {id: f"{path}.stages[{k}]" for k, id in enumerate(stages)}
    for id, stage in stages.items():
        for k, step in enumerate(stage._steps):
            try:
                if isinstance(step, TensorOp):
                    step.check({})
            except pt.ArgumentError as error:
                report._error("OP_ARGUMENTS_INVALID", f"{paths[id]}.operations[{k}]", str(error))
        for k, unread in reversed(list(_dataflow.unused_steps(stage))):
            advice = "; an operation reads 'input' unless it has input_keys"
            report._error(str(unread.code), f"{paths[id]}.operations[{k}]", f"{unread}{advice}")
    order = _wiring.topological_order(stages, [(x.source, x.target) for x in wiring.connections])
    found = _dataflow.miswired_stages([stages[id] for id in order], wiring.connections)
    for stage, miswired in reversed(list(found)):
        report._error(str(miswired.code), paths[stage.id], str(miswired))


def _check_queue(queue: schema.Queue, path: str, report: Report) -> None:
    for key, value in queue.saved().items():
        if key == "strategy" and value not in _queue.STRATEGIES:
            message = unknown_name("strategy", value, _queue.STRATEGIES)
            report._error("QUEUE_STRATEGY_UNKNOWN", f"{path}.{key}", message)
        elif key != "strategy" and not (is_integer(value) and value >= 1):
            report._error(
                "QUEUE_INVALID",
                f"{path}.{key}",
                f"{key} must be a positive integer, not {value!r:.60}",
            )


def resolve_connections(pipeline: schema.Pipeline, path: str, report: Report) -> WiredPipeline:
    """Resolve a pipeline's connections to ports, and report the invalid ones."""
    stages: dict[str, schema.Stage] = {}
    for stage in pipeline.stages:
        stages.setdefault(stage.stage_id, stage)
    outputs = {id: dict.fromkeys(x.name for x in stage.outputs) for id, stage in stages.items()}
    inputs = {id: dict.fromkeys(x.name for x in stage.inputs) for id, stage in stages.items()}
    connections, fed = [], set()
    for k, connection in enumerate(pipeline.connections):
        output = _resolve_endpoint(connection, "from", outputs, f"{path}[{k}]", report)
        input = _resolve_endpoint(connection, "to", inputs, f"{path}[{k}]", report)
        if input is not None:
            if (connection.to_stage, input) in fed:
                error = _wiring.duplicate_input_error(connection.to_stage, input)
                report._error(str(error.code), f"{path}[{k}]", str(error))
            fed.add((connection.to_stage, input))
            connections.append(
                _wiring.Connection(connection.from_stage, output or "", connection.to_stage, input)
            )
    edges = [(x.from_stage, x.to_stage) for x in pipeline.connections]
    order: list[str] = []
    try:
        if all(name in stages for edge in edges for name in edge):
            order = _wiring.topological_order(stages, edges)
    except PortError as error:
        report._error("CONNECTION_CYCLE", path, str(error))
    return WiredPipeline(stages, connections, stages[order[-1]] if order else None)


def _resolve_endpoint(
    connection: schema.Connection,
    side: str,
    stages: Mapping[str, Collection[str]],
    path: str,
    report: Report,
) -> str | None:
    """Resolve the port at one end of a connection. `stages` holds the ports on that side."""
    id = getattr(connection, f"{side}_stage")
    if id not in stages:
        message = unknown_name("stage", id, stages)
        report._error("CONNECTION_UNKNOWN_STAGE", f"{path}.{side}_stage", message)
        return None
    key, find = (
        ("from_output", _wiring.resolve_output)
        if side == "from"
        else ("to_input", _wiring.resolve_input)
    )
    name = getattr(connection, key)
    try:
        return find(id, stages[id], name)
    except PortError as error:
        report._error(str(error.code), path if name is None else f"{path}.{key}", str(error))
        return None


def _check_links(
    network: schema.Network, pipelines: Mapping[str, WiredPipeline], report: Report
) -> None:
    fed = set()
    for k, link in enumerate(network.inter_pipeline_links):
        path = f"inter_pipeline_links[{k}]"
        source, target = pipelines.get(link.from_pipeline), pipelines.get(link.to_pipeline)
        if source is None:
            message = unknown_name("pipeline", link.from_pipeline, pipelines)
            report._error("LINK_UNKNOWN_FROM_PIPELINE", f"{path}.from_pipeline", message)
        elif source.last is not None:
            last = source.last
            try:
                _wiring.resolve_output(
                    last.stage_id, [x.name for x in last.outputs], link.from_output
                )
            except PortError as error:
                report._error("LINK_UNKNOWN_FROM_OUTPUT", f"{path}.from_output", str(error))
        if target is None:
            message = unknown_name("pipeline", link.to_pipeline, pipelines)
            report._error("LINK_UNKNOWN_TO_PIPELINE", f"{path}.to_pipeline", message)
        elif not (link.to_input and target.reads(link.to_input)):
            message = f"no stage of {link.to_pipeline!r} reads a run input called {link.to_input!r}"
            report._error("LINK_UNKNOWN_TO_INPUT", f"{path}.to_input", message)
        if (link.to_pipeline, link.to_input) in fed:
            message = "another link sets the same input, so the run that finishes last wins"
            report._warn("LINK_DUPLICATE_INPUT", path, message)
        fed.add((link.to_pipeline, link.to_input))
    try:
        autorun_order(network)
    except PortError as error:
        report._error("LINK_AUTORUN_CYCLE", "inter_pipeline_links", str(error))


def autorun_order(network: schema.Network) -> list[str]:
    """Return the pipeline ids in topological order of the autorun links."""
    edges = [(x.from_pipeline, x.to_pipeline) for x in network.inter_pipeline_links if x.autorun]
    ids = [*(x.id for x in network.pipelines), *(id for edge in edges for id in edge)]
    return _wiring.topological_order(dict.fromkeys(ids), edges, "autorun links")


def _check_assets(network: schema.Network, report: Report) -> None:
    names: set[str] = set()
    for k, asset in enumerate(network.assets):
        check_unique(asset.name, names, "asset name", f"assets[{k}].name", report)
        if asset.strategy not in _asset.STRATEGIES:
            message = unknown_name("strategy", asset.strategy, _asset.STRATEGIES)
            report._error("ASSET_STRATEGY_UNKNOWN", f"assets[{k}].strategy", message)
        try:
            parse_source(asset, Path())
        except AssetError as error:
            add_issue = report._error if asset.required else report._warn
            add_issue("ASSET_SOURCE_INVALID", f"assets[{k}].source", str(error))
    for k, pipeline in enumerate(network.pipelines):
        for j, stage in enumerate(pipeline.stages):
            for i, name in enumerate(stage.assets):
                if name not in names:
                    path = f"pipelines[{k}].stages[{j}].assets[{i}]"
                    report._warn("ASSET_UNDECLARED", path, f"the network has no asset {name!r}")
