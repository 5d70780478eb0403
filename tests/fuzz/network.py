"""Fuzz target for networks and patches: load, validate, save, patch, and run on the reference.

Mutated bytes are rarely valid JSON. So an input that begins with a zero byte is decoded as edits to
the JSON trees of a valid network and patch, and any other input is used as a file. No network is
started, so no asset is loaded.
"""

import copy
import json
import logging
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import polytape as pt
from polytape_pipeline import NetworkError, apply_patch, load_network, network_schema, validate
from polytape_pipeline._json.report import MAX_ISSUES, RUN_ERRORS
from polytape_pipeline._ports import ShapeRule
from polytape_pipeline._steps.registry import CPU_OPS, TENSOR_OPS
from tests.pipeline.support import (
    connection,
    expression,
    link,
    network,
    op,
    output,
    pipeline,
    port,
    stage,
)
from tests.support import ROOT

MODULES = ["polytape_pipeline"]
STORED = json.loads((ROOT / "tests/pipeline/data/version1.json").read_bytes())
HEAD = stage(
    "head",
    op("fft", named_arguments={"isRealInput": True}, output_keys=["a"]),
    op("sum", named_arguments={"axis": "param:axis"}, input_keys=["a"], output_keys=["b"]),
    op("add", "tensor:b", input_keys=["input", "b"], output_keys=["a", "temp_1"]),
    expression("x * gain + k + b", arguments={"k": "size:a"}, input_keys=["a", "b"]),
    op("debug_info", kind="cpu", input_keys=["output", "temp_1"], named_arguments={"k": "shape:a"}),
    inputs=[port("input", min_dimensions=1), port("k", required=False)],
    outputs=[output("a", op="concat_along", inputs=["a", "b"]), output("output")],
    parameters={"axis": -1, "gain": 2.0, "taps": [1, 2.5], "on": True, "n": 2},
)
TAIL = stage(
    "tail",
    op("divideScalar", "param:n"),
    outputs=[output("output", op="fixed", shape=["param:n", 2])],
    parameters={"n": 2},
)
NETWORKS = [
    STORED,
    network(pipeline(HEAD, TAIL, id="front")),
    network(
        pipeline(TAIL, HEAD, id="front", connections=[connection("head", "tail")]),
        pipeline(TAIL, id="back", queue={"strategy": "batched"}),
        inter_pipeline_links=[link("front", "back", mode="latest_autorun")],
        assets=[{"name": "a", "source": {"type": "file", "path": "a", "data": "AQID"}}],
    ),
]
SET = {"op": "set_param", "stage_id": "head", "name": "gain", "value": 3}
ADD = {"op": "add_operation", "stage_id": "tail", "operation": op("abs"), "index": 1}
REPLACE = {"op": "replace_stage", "target_stage_id": "tail", "stage": stage("new", op("sqrt"))}
PATCHES = [{"pipeline_id": "front", "ops": ops} for ops in ([SET], [SET, ADD, REPLACE])]
INPUTS = dict.fromkeys(["input", "samples", "k"], np.float32([1, -2, 0, 4]))


def _places(tree):
    """Yield a (container, key) pair for every node of a JSON tree."""
    keys = tree if isinstance(tree, dict) else range(len(tree)) if isinstance(tree, list) else ()
    for key in keys:
        yield tree, key
        yield from _places(tree[key])


_KNOWN = list(_places([NETWORKS, PATCHES]))
_SCHEMA = list(_places(network_schema()))
KEYS = sorted(
    {key for _, key in _KNOWN if isinstance(key, str)}
    | {name for tree, key in _SCHEMA if key == "properties" for name in tree[key]}
)
VALUES = [None, True, False, 0, 1, -1, 2, 2**31, 2**63 - 1, -(2**63), 0.5, 1e39, -1e308, [], {}]
VALUES += ["", "*", "é", "\ud800", "\0", [[1]], [0], [2**62, 2**62], ["*"], ["a", "a"], "1/0", "i"]
VALUES += [
    f"{kind}:{name}"
    for kind in ("param", "tensor", "shape", "size")
    for name in ("a", "input", "gain", "taps", "on", "")
]
VALUES += [x for tree, key in _SCHEMA if key == "enum" for x in tree[key]]
VALUES += sorted(name for name in (*TENSOR_OPS, *CPU_OPS) if not name.startswith("test"))
VALUES += list({json.dumps(tree[key]): tree[key] for tree, key in _KNOWN}.values())
WORDS = [json.dumps(x).encode() for x in (*KEYS, *VALUES) if len(json.dumps(x)) < 24]
WORDS += [b"\\u", b"1e999", b"NaN", b"\xef\xbb\xbf", b"\xff\xfe", b"//", b",]"]
EDIT, MOST_EDITS = 5, 24


def seeds():
    trees = [bytes([0, k]) + bytes(EDIT) for k in range(len(NETWORKS) * len(PATCHES))]
    return [*trees, *(json.dumps(x).encode() for x in (*NETWORKS, *PATCHES))]


def edited(data):
    """Apply edits to the network and patch that the first byte selects.

    Each edit is an action, a location and a value.
    """
    number, start = divmod(int.from_bytes(data[:1]), len(NETWORKS))
    trees = json.loads(json.dumps([NETWORKS[start], PATCHES[number % len(PATCHES)]]))
    for at in range(1, len(data) - EDIT + 1, EDIT)[:MOST_EDITS]:
        places = [place for tree in trees for place in _places(tree)]
        if not places:
            break
        action, choice = data[at], int.from_bytes(data[at + 3 : at + 5])
        tree, key = places[int.from_bytes(data[at + 1 : at + 3]) % len(places)]
        value = copy.deepcopy(VALUES[choice % len(VALUES)])
        if action % 8 == 1:
            del tree[key]
        elif action % 8 == 2 and isinstance(tree, list):
            tree.insert(choice % len(tree), copy.deepcopy(tree[key]))
        elif action % 8 in (2, 3) and isinstance(tree, dict):
            tree[KEYS[(choice // len(VALUES) + action // 8 * 7) % len(KEYS)]] = value
        elif action % 8 == 4:
            tree[key] = value
        elif action % 8:
            alike = [x for x in VALUES if type(x) is type(tree[key])]
            tree[key] = copy.deepcopy(alike[choice % len(alike)])
    return trees


def check(data):
    with (
        mock.patch.object(logging.getLogger("polytape"), "disabled", True),
        warnings.catch_warnings(action="error"),
        pt.Engine("reference"),
    ):
        if data.startswith(b"\0"):
            return _check(*edited(data[1:]))
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "n.json")
            file.write_bytes(data)
            _check(file, PATCHES[0])
            _check_patch(NETWORKS[1], file)


def _check(document, patch):
    report = validate(document)
    assert max(len(report.errors), len(report.warnings)) <= MAX_ISSUES
    assert json.loads(json.dumps(report.to_dict(), ensure_ascii=False).encode())["ok"] == report.ok
    try:
        loaded = load_network(document)
    except NetworkError as error:
        assert error.report == report and not report.ok and str(error)
        with suppress(NetworkError):
            apply_patch(document, patch)
        return
    with loaded:
        assert all(x.code in RUN_ERRORS for x in report.errors) and loaded.mermaid().encode()
        saved = json.loads(json.dumps(loaded.document, allow_nan=False))
        with load_network(saved) as again:
            assert again.document == saved and again.mermaid() == loaded.mermaid()
        assert loaded.patch(patch) in (True, False)
        _run(loaded)
    _check_patch(saved, patch)


def _check_patch(document, patch):
    before = copy.deepcopy(document)
    with suppress(NetworkError):
        load_network(apply_patch(document, patch)).close()
    assert document == before


def _run(loaded):
    for found in loaded.pipelines.values():
        stages = found.stages.values()
        for each in stages:
            for rule in (x.shape for x in each.outputs if isinstance(x.shape, ShapeRule)):
                with suppress(pt.PolytapeError):
                    rule.compute({"input": (2, 3), "a": (1, 3), "b": ()}, each.parameters)
        if not any(step.name == "shader" for each in stages for step in each._steps):
            with suppress(pt.PolytapeError):
                found.run_once(INPUTS)
