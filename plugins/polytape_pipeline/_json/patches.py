"""Applies patches to a network document."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NoReturn, TypeVar

from polytape_pipeline._errors import is_integer, unknown_name
from polytape_pipeline._json import schema
from polytape_pipeline._json.reading import Document, document_name, read
from polytape_pipeline._json.report import Issue, NetworkError, Report

M = TypeVar("M", bound=schema.Model)
T = TypeVar("T")


def apply_patch(document: Document, patch: Document) -> dict[str, Any]:
    """Return a patched copy of a network document, without validating the result.

    A patch has a `pipeline_id` and a list of `ops`, which apply atomically. Each has an `op` key:

    - `set_param` sets the existing parameter `name` of the stage `stage_id` to `value`. A float
      parameter stays a float.
    - `add_operation` inserts `operation` into the stage `stage_id` at `index`. By default it goes
      last, and a negative index puts it first.
    - `replace_stage` replaces the stage `target_stage_id` with `stage`. Connections follow the
      stage if its id changes.

    Args:
        document: The network, as a dict or a file path.
        patch: The patch, as a dict or a file path.

    Raises:
        NetworkError: If either is malformed, or with the code `PATCH_INVALID` if the patch uses an
            unknown name.
    """
    network, changes = parse(document, schema.Network), parse(patch, schema.Patch)
    pipeline = lookup(
        {x.id: x for x in network.pipelines}, changes.pipeline_id, "pipeline", "pipeline_id"
    )
    stages = {stage.stage_id: stage for stage in pipeline.stages}
    positions = {stage.stage_id: k for k, stage in enumerate(pipeline.stages)}
    ends: dict[str, list[tuple[schema.Connection, str]]] = defaultdict(list)
    for connection, end in itertools.product(pipeline.connections, ("from_stage", "to_stage")):
        ends[getattr(connection, end)].append((connection, end))
    for k, op in enumerate(changes.ops):
        if isinstance(op, schema.ReplaceStage):
            old = lookup(stages, op.target_stage_id, "stage", f"ops[{k}].target_stage_id")
            if stages.get(op.stage.stage_id, old) is not old:
                reject(f"ops[{k}].stage.stage_id", f"another stage is called {op.stage.stage_id!r}")
            before, id = old.stage_id, op.stage.stage_id
            del stages[before]
            positions[id] = positions.pop(before)
            stages[id] = pipeline.stages[positions[id]] = op.stage
            moved = ends.pop(before, [])
            ends[id] += moved
            continue
        stage = lookup(stages, op.stage_id, "stage", f"ops[{k}].stage_id")
        if isinstance(op, schema.SetParam):
            old_value = lookup(stage.parameters, op.name, "parameter", f"ops[{k}].name")
            stays_float = isinstance(old_value, float) and is_integer(op.value)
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


def parse(document: Document, model: type[M]) -> M:
    report = Report()
    found = read(document, model, report)
    if found is None:
        raise NetworkError(document_name(document, f"the {model.__name__.lower()}"), report)
    return found


def lookup(known: Mapping[str, T], name: str, what: str, path: str) -> T:
    if name not in known:
        reject(path, unknown_name(what, name, known))
    return known[name]


def reject(path: str, message: str) -> NoReturn:
    raise NetworkError("the patch", Report([Issue("PATCH_INVALID", path, message)]))
