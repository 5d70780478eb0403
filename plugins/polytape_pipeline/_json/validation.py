"""Validates a network: its pipelines with their connections, its links and its assets."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import polytape as pt
from polytape_pipeline import _asset, _dataflow, _pairing, _queue, _wiring
from polytape_pipeline._errors import AssetError, PortError, is_integer, unknown
from polytape_pipeline._json import schema
from polytape_pipeline._json.building import stage_of
from polytape_pipeline._json.reading import Document, name_of, read
from polytape_pipeline._json.report import RUN_ERRORS, Full, NetworkError, Report
from polytape_pipeline._json.sources import source_of
from polytape_pipeline._json.stage_checks import check_stage, is_new
from polytape_pipeline._steps.tensors import TensorOp

_MODES = ("latest", "latest_autorun")


@dataclass
class Wired:
    """A pipeline's stages by id, its sound connections, and the stage that runs last."""

    stages: dict[str, schema.Stage]
    connections: list[_wiring.Connection]
    last: schema.Stage | None

    def reads(self, name: str) -> bool:
        """Whether a run's input of this name reaches a stage."""
        return name in self._unfed or None in self._unfed

    @cached_property
    def _unfed(self) -> set[str | None]:
        """The names of the inputs that no connection feeds. None is a stage that takes any."""
        fed = {(x.target, name) for x in self.connections for name in (x.input, None)}
        return {
            name
            for id, stage in self.stages.items()
            for name in [port.name for port in stage.inputs] or [None]  # type: ignore[list-item]
            if (id, name) not in fed
        }


def validate(document: Document) -> Report:
    """Check the network in a file or a dict. Nothing is loaded, compiled or run."""
    return _checked(document)[1]


def valid(document: Document) -> tuple[schema.Network, Report]:
    """The network with its report, or a NetworkError if it cannot be built."""
    network, report = _checked(document)
    if network is None or any(x.code not in RUN_ERRORS for x in report.errors):
        raise NetworkError(name_of(document, "the network"), report)
    return network, report


def _checked(document: Document) -> tuple[schema.Network | None, Report]:
    if (network := read(document, schema.Network, report := Report())) is not None:
        with suppress(Full):
            _check(network, report)
    return network, report


def _check(network: schema.Network, report: Report) -> None:
    pipelines: dict[str, Wired] = {}
    seen: set[str] = set()
    for k, pipeline in enumerate(network.pipelines):
        path = f"pipelines[{k}]"
        is_new(pipeline.id, seen, "pipeline id", f"{path}.id", report)
        _check_queue(pipeline.queue or schema.Queue(), f"{path}.queue", report)
        ids: set[str] = set()
        for j, stage in enumerate(pipeline.stages):
            is_new(stage.stage_id, ids, "stage id", f"{path}.stages[{j}].stage_id", report)
            check_stage(stage, f"{path}.stages[{j}]", report)
        pipelines.setdefault(pipeline.id, wired(pipeline, f"{path}.connections", report))
    _check_links(network, pipelines, report)
    _check_assets(network, report)
    if report.ok:
        for k, pipeline in enumerate(network.pipelines):
            _check_data_flow(pipeline, pipelines[pipeline.id], f"pipelines[{k}]", report)
        for k, link in enumerate(network.inter_pipeline_links):
            if link.mode.lower() not in _MODES:
                message = unknown("mode", link.mode, _MODES)
                report._error("LINK_MODE_UNKNOWN", f"inter_pipeline_links[{k}].mode", message)
        edges = [
            _pairing.Edge(x.from_pipeline, x.to_pipeline, x.to_input, x.autorun)
            for x in network.inter_pipeline_links
        ]
        for edge, error in _pairing.unpaired_links(edges):
            report._error(str(error.code), f"inter_pipeline_links[{edges.index(edge)}]", str(error))


def _check_data_flow(pipeline: schema.Pipeline, wiring: Wired, path: str, report: Report) -> None:
    """No result or argument is dropped. The pipeline has no other errors."""
    stages = {x.stage_id: stage_of(x) for x in pipeline.stages}
    paths = {id: f"{path}.stages[{k}]" for k, id in enumerate(stages)}
    for id, stage in stages.items():
        for k, step in enumerate(stage._steps):
            try:
                if isinstance(step, TensorOp):
                    step.check({})
            except pt.ArgumentError as error:
                report._error("OP_ARGUMENTS_INVALID", f"{paths[id]}.operations[{k}]", str(error))
        for k, unread in reversed(list(_dataflow.unread_steps(stage))):
            advice = "; an operation reads 'input' unless it has input_keys"
            report._error(str(unread.code), f"{paths[id]}.operations[{k}]", f"{unread}{advice}")
    order = _wiring.ordered(stages, [(x.source, x.target) for x in wiring.connections])
    found = _dataflow.miswired_stages([stages[id] for id in order], wiring.connections)
    for stage, miswired in reversed(list(found)):
        report._error(str(miswired.code), paths[stage.id], str(miswired))


def _check_queue(queue: schema.Queue, path: str, report: Report) -> None:
    for key, value in queue.saved().items():
        if key == "strategy" and value not in _queue.STRATEGIES:
            message = unknown("strategy", value, _queue.STRATEGIES)
            report._error("QUEUE_STRATEGY_UNKNOWN", f"{path}.{key}", message)
        elif key != "strategy" and not (is_integer(value) and value >= 1):
            report._error(
                "QUEUE_INVALID", f"{path}.{key}", f"it is an integer from 1 on, not {value!r:.60}"
            )


def wired(pipeline: schema.Pipeline, path: str, report: Report) -> Wired:
    stages: dict[str, schema.Stage] = {}
    for stage in pipeline.stages:
        stages.setdefault(stage.stage_id, stage)
    outputs = {id: dict.fromkeys(x.name for x in stage.outputs) for id, stage in stages.items()}
    inputs = {id: dict.fromkeys(x.name for x in stage.inputs) for id, stage in stages.items()}
    connections, fed = [], set()
    for k, given in enumerate(pipeline.connections):
        output = _end(given, "from", outputs, f"{path}[{k}]", report)
        input = _end(given, "to", inputs, f"{path}[{k}]", report)
        if input is not None:
            if (given.to_stage, input) in fed:
                error = _wiring.fed_twice(given.to_stage, input)
                report._error(str(error.code), f"{path}[{k}]", str(error))
            fed.add((given.to_stage, input))
            connections.append(
                _wiring.Connection(given.from_stage, output or "", given.to_stage, input)
            )
    edges = [(x.from_stage, x.to_stage) for x in pipeline.connections]
    order: list[str] = []
    try:
        if all(name in stages for edge in edges for name in edge):
            order = _wiring.ordered(stages, edges)
    except PortError as error:
        report._error("CONNECTION_CYCLE", path, str(error))
    return Wired(stages, connections, stages[order[-1]] if order else None)


def _end(
    given: schema.Connection,
    side: str,
    stages: Mapping[str, Collection[str]],
    path: str,
    report: Report,
) -> str | None:
    """The port at one end of a connection. `stages` has the ports of that side."""
    if (id := getattr(given, f"{side}_stage")) not in stages:
        message = unknown("stage", id, stages)
        report._error("CONNECTION_UNKNOWN_STAGE", f"{path}.{side}_stage", message)
        return None
    key, find = (
        ("from_output", _wiring.output_of) if side == "from" else ("to_input", _wiring.input_of)
    )
    try:
        return find(id, stages[id], name := getattr(given, key))
    except PortError as error:
        report._error(str(error.code), path if name is None else f"{path}.{key}", str(error))
        return None


def _check_links(network: schema.Network, pipelines: Mapping[str, Wired], report: Report) -> None:
    fed = set()
    for k, link in enumerate(network.inter_pipeline_links):
        path = f"inter_pipeline_links[{k}]"
        source, target = pipelines.get(link.from_pipeline), pipelines.get(link.to_pipeline)
        if source is None:
            message = unknown("pipeline", link.from_pipeline, pipelines)
            report._error("LINK_UNKNOWN_FROM_PIPELINE", f"{path}.from_pipeline", message)
        elif (last := source.last) is not None:
            try:
                _wiring.output_of(last.stage_id, [x.name for x in last.outputs], link.from_output)
            except PortError as error:
                report._error("LINK_UNKNOWN_FROM_OUTPUT", f"{path}.from_output", str(error))
        if target is None:
            message = unknown("pipeline", link.to_pipeline, pipelines)
            report._error("LINK_UNKNOWN_TO_PIPELINE", f"{path}.to_pipeline", message)
        elif not (link.to_input and target.reads(link.to_input)):
            message = f"no stage of {link.to_pipeline!r} reads a run's input {link.to_input!r}"
            report._error("LINK_UNKNOWN_TO_INPUT", f"{path}.to_input", message)
        if (link.to_pipeline, link.to_input) in fed:
            message = "another link has this input too, and the run that ends last wins"
            report._warn("LINK_DUPLICATE_INPUT", path, message)
        fed.add((link.to_pipeline, link.to_input))
    try:
        autorun_order(network)
    except PortError as error:
        report._error("LINK_AUTORUN_CYCLE", "inter_pipeline_links", str(error))


def autorun_order(network: schema.Network) -> list[str]:
    """Each pipeline comes before those that it runs."""
    edges = [(x.from_pipeline, x.to_pipeline) for x in network.inter_pipeline_links if x.autorun]
    ids = [*(x.id for x in network.pipelines), *(id for edge in edges for id in edge)]
    return _wiring.ordered(dict.fromkeys(ids), edges, "autorun links")


def _check_assets(network: schema.Network, report: Report) -> None:
    names: set[str] = set()
    for k, asset in enumerate(network.assets):
        is_new(asset.name, names, "asset name", f"assets[{k}].name", report)
        if asset.strategy not in _asset.STRATEGIES:
            message = unknown("strategy", asset.strategy, _asset.STRATEGIES)
            report._error("ASSET_STRATEGY_UNKNOWN", f"assets[{k}].strategy", message)
        try:
            source_of(asset, Path())
        except AssetError as error:
            tell = report._error if asset.required else report._warn
            tell("ASSET_SOURCE_INVALID", f"assets[{k}].source", str(error))
    for k, pipeline in enumerate(network.pipelines):
        for j, stage in enumerate(pipeline.stages):
            for i, name in enumerate(stage.assets):
                if name not in names:
                    path = f"pipelines[{k}].stages[{j}].assets[{i}]"
                    report._warn("ASSET_UNDECLARED", path, f"the network has no asset {name!r}")
