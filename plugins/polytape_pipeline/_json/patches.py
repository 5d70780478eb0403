"""Changes to a network's document."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from polytape_pipeline._errors import is_integer, unknown
from polytape_pipeline._json import schema
from polytape_pipeline._json.reading import Document, name_of, read
from polytape_pipeline._json.report import Issue, NetworkError, Report

M = TypeVar("M", bound=schema.Model)
T = TypeVar("T")


def apply_patch(document: Document, patch: Document) -> dict[str, Any]:
    """A new document with all of the patch's ops, or a NetworkError. It is not validated."""
    network, changes = parsed(document, schema.Network), parsed(patch, schema.Patch)
    pipeline = named(
        {x.id: x for x in network.pipelines}, changes.pipeline_id, "pipeline", "pipeline_id"
    )
    stages = {stage.stage_id: stage for stage in pipeline.stages}
    places = {stage.stage_id: k for k, stage in enumerate(pipeline.stages)}
    ends: dict[str, list[tuple[schema.Connection, str]]] = defaultdict(list)
    for connection, end in itertools.product(pipeline.connections, ("from_stage", "to_stage")):
        ends[getattr(connection, end)].append((connection, end))
    for k, op in enumerate(changes.ops):
        if isinstance(op, schema.ReplaceStage):
            old = named(stages, op.target_stage_id, "stage", f"ops[{k}].target_stage_id")
            if stages.get(op.stage.stage_id, old) is not old:
                refuse(f"ops[{k}].stage.stage_id", f"another stage is called {op.stage.stage_id!r}")
            before, id = old.stage_id, op.stage.stage_id
            del stages[before]
            places[id] = places.pop(before)
            stages[id] = pipeline.stages[places[id]] = op.stage
            moved = ends.pop(before, [])
            ends[id] += moved
            continue
        stage = named(stages, op.stage_id, "stage", f"ops[{k}].stage_id")
        if isinstance(op, schema.SetParam):
            was = named(stage.parameters, op.name, "parameter", f"ops[{k}].name")
            stays_float = isinstance(was, float) and is_integer(op.value)
            stage.parameters[op.name] = float(op.value) if stays_float else op.value
        else:
            count = len(stage.operations)
            stage.operations.insert(
                count if op.index is None else min(max(op.index, 0), count), op.operation
            )
    for id, found in ends.items():
        for connection, end in found:
            setattr(connection, end, id)
    return network.saved()


def parsed(document: Document, model: type[M]) -> M:
    if (found := read(document, model, report := Report())) is None:
        raise NetworkError(name_of(document, f"the {model.__name__.lower()}"), report)
    return found


def named(known: Mapping[str, T], name: str, what: str, path: str) -> T:
    if name not in known:
        refuse(path, unknown(what, name, known))
    return known[name]


def refuse(path: str, message: str) -> NoReturn:
    raise NetworkError("the patch", Report([Issue("PATCH_INVALID", path, message)]))
