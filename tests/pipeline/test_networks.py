import json
import logging
from pathlib import Path

import jsonschema
import numpy as np
import pytest

from polytape_pipeline import (
    NetworkError,
    PortError,
    Queue,
    apply_patch,
    load_network,
    network_schema,
    register_cpu_op,
    save_network,
)
from tests.pipeline.support import (
    X,
    as_lists,
    connection,
    expression,
    link,
    network,
    op,
    output,
    pipeline,
    port,
    run_json,
    stage,
)
from tests.support import ROOT, python

STORED = Path(__file__).parent / "data/version1.json"
DOUBLE = stage("double", op("multiplyScalar", 2))


def patch(*ops, id="front"):
    return {"type": "patch", "pipeline_id": id, "ops": list(ops)}


def set_param(stage, name, value):
    return {"op": "set_param", "stage_id": stage, "name": name, "value": value}


def test_a_stored_network_of_version_1_runs(engine, engines):
    engines("webgpu")
    with load_network(STORED) as loaded:
        front, back = loaded.pipelines.values()
        assert not loaded.report.warnings and back.queue == Queue("process_all")
        assert front.queue == Queue(
            "latest_n", max_items_per_stream=2, max_total_items=5, batch_size=3
        )
        result = front.run_once({"samples": X})
        assert result["output"].device is engine and as_lists(result) == {
            "output": [3.25, 16.25, 29.25, 42.25]
        }
        assert as_lists(back.run_once({})) == {"output": [-3.25, -16.25, -29.25, -42.25]}
        with pytest.raises(ValueError, match=r"takes the shape \(4,\)"):
            back.run_once({"input": X[:3]})
        results = back.results()
        loaded.start().pipelines["front"].run_once({"samples": 0 * X})
        assert as_lists(next(results)) == {"output": [-0.25, -10.25, -20.25, -30.25]}


def test_saving_round_trips_and_normalizes(tmp_path):
    load_network(STORED).save(saved := tmp_path / "saved é.json")
    assert json.loads(saved.read_bytes()) == json.loads(STORED.read_bytes())
    nested = {
        "from": {"pipeline": "p", "output": "output"},
        "to": {"pipeline": "p", "input": "input"},
    }
    untidy = pipeline(
        stage("s", inputs=[], extra=1, order=None, parameters={"a": 2, "b": 2.0}), queue={}
    )
    save_network(
        network(untidy, inter_pipeline_links=[nested | {"mode": "Sometimes"}], assets=[]), saved
    )
    tidy = {
        "type": "stage",
        "stage_id": "s",
        "stage_kind": "DynamicStage",
        "parameters": {"a": 2, "b": 2.0},
    }
    expected = network(
        pipeline(tidy, type="pipeline"), inter_pipeline_links=[link("p", "p", mode="latest")]
    )
    assert json.loads(saved.read_bytes()) == expected and '"b": 2.0' in saved.read_text()
    with pytest.raises(NetworkError):
        save_network(network(untidy, untidy), saved)
    assert json.loads(saved.read_bytes()) == expected


def schema_fields(schema):
    """Return each key's description and limit, which do not vary with pydantic's version."""
    return {
        (name, key): (field.get("description"), field.get("maxItems"))
        for name, model in {**schema["$defs"], "Network": schema}.items()
        for key, field in model["properties"].items()
    }


def test_the_published_schema_accepts_networks_and_is_current():
    published = json.loads((ROOT / "docs/network.schema.json").read_bytes())
    for schema in (published, network_schema()):
        jsonschema.Draft202012Validator.check_schema(schema)
        jsonschema.validate(json.loads(STORED.read_bytes()), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(network(pipeline(queue={"strategy": "newest"})), schema)
    assert schema_fields(published) == schema_fields(network_schema())
    assert all(description for description, _ in schema_fields(published).values())


def test_a_patch_on_a_document_gives_a_new_one():
    document = json.loads(STORED.read_bytes())
    adding = [
        {"op": "add_operation", "stage_id": "tail", "operation": op(name), "index": index}
        for name, index in [("abs", None), ("sin", -5), ("cos", 99), ("exp", 1)]
    ]
    replacing = {
        "op": "replace_stage",
        "target_stage_id": "head",
        "stage": stage("new", parameters={"a": 1}),
    }
    front = apply_patch(document, patch(*adding, replacing, set_param("new", "a", None)))[
        "pipelines"
    ][0]
    names = [x.get("operation") for x in front["stages"][0]["operations"]]
    assert names == ["sin", "exp", None, "passthrough", "abs", "cos"]
    assert front["connections"][0]["from_stage"] == "new" and front["stages"][1]["parameters"] == {
        "a": None
    }
    assert document == json.loads(STORED.read_bytes())


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (set_param("head", "gian", 1), r"ops\[1\].name.*did you mean 'gain'"),
        (set_param("gone", "gain", 1), "unknown stage"),
        (
            {"op": "replace_stage", "target_stage_id": "head", "stage": stage("tail")},
            "another stage",
        ),
        (
            {"op": "add_operation", "stage_id": "tail", "operation": op("nothing")},
            "OP_NAME_UNKNOWN",
        ),
        ({"op": "set_param", "stage_id": "head", "name": "gain"}, r"ops\[1\].value"),
        ({"op": "remove_stage"}, "SCHEMA_INVALID"),
    ],
)
def test_a_patch_is_atomic(wrong, message, caplog):
    loaded = load_network(STORED)
    both = patch(set_param("tail", "lift", 1), wrong)
    with pytest.raises(ValueError, match=message):
        loaded.rebuilt(both)
    assert loaded.patch(both) is False and "not applied" in caplog.text
    assert loaded.pipelines["front"].stages["tail"].parameters["lift"] == 0.25
    assert loaded.document == json.loads(STORED.read_bytes())


def test_a_patch_applies_live_or_by_rebuilding(engine):
    scaled = stage(
        "s",
        op("multiplyScalar", "param:a"),
        expression("x + b", input_keys=["output"]),
        parameters={"a": 2.0, "b": 1},
    )
    with load_network(network(pipeline(scaled))) as old:
        live = old.pipelines["p"]
        assert as_lists(live.run_once(X)) == {"output": [3, 5, 7, 9]}
        assert old.patch(patch(set_param("s", "a", 3), set_param("s", "b", 0), id="p"))
        assert not old.patch(patch(set_param("s", "a", 9), set_param("s", "b", "text"), id="p"))
        assert (
            as_lists(live.run_once(X)) == {"output": [3, 6, 9, 12]} and live.stats().recordings == 1
        )
        with old.rebuilt(patch(set_param("s", "a", 2), set_param("s", "b", 0.5), id="p")) as new:
            assert repr(new.pipelines["p"].stages["s"].parameters["a"]) == "2.0"
            assert as_lists(new.pipelines["p"].run_once(X)) == {"output": [2.5, 4.5, 6.5, 8.5]}
            assert new.assets is old.assets and new.pipelines["p"].engine is engine


def test_a_stage_may_have_no_input_but_must_produce_each_output(reference):
    assert as_lists(run_json(DOUBLE | {"operations": []}, inputs={})) == {}
    with pytest.raises(PortError, match="must produce 'b'"):
        run_json(stage("s", op("abs", output_keys=["a"]), outputs=[output("a"), output("b")]))


def test_an_unconnected_input_reads_the_runs_input(reference):
    last = stage(
        "last", op("subtract", "tensor:k", input_keys=["fed"]), inputs=[port("fed"), port("k")]
    )
    first = stage("first", op("add", "tensor:k"))
    wires = [connection("double", "last", to_input="fed"), connection("first", "double")]
    found = run_json(last, DOUBLE, first, connections=wires, inputs={"input": X, "k": np.ones(4)})
    assert as_lists(found) == {"output": [3, 5, 7, 9]}


def test_a_tensor_op_runs_for_each_input(reference):
    each = op("multiplyScalar", "size:a", input_keys=["a", "input"], output_keys=["x", "y"])
    ports = {"inputs": [port("a")], "outputs": [output("x"), output("y")]}
    found = run_json(stage("s", each, **ports), inputs={"a": [1, 2], "input": [5]})
    assert as_lists(found) == {"x": [2, 4], "y": [10]}
    for name in ("param:gone", "tensor:gone", "shape:gone"):
        with pytest.raises(ValueError, match="'gone'"):
            run_json(stage("s", op("addScalar", name)))


def test_the_contract_of_a_cpu_op(engine, caplog):
    seen = {}

    @register_cpu_op("test_contract")
    def contract(arrays, shapes, parameters):
        seen.update(arrays=list(arrays), shapes=shapes, parameters=parameters)
        flat = arrays["temp_10"].ravel().astype(np.uint8)
        return {
            "like": flat,
            "told": flat,
            "told_shape": np.int32([4, 1]),
            "flat": flat[:3],
            "input": flat[:1],
        }

    arguments = {"args": [1], "a": 1, "b": 1, "c": 1, "d": "shape:temp_2"}
    custom = op(
        "test_contract",
        kind="cpu",
        input_keys=["temp_10", "input"],
        named_arguments={"b": 2, "c": 2},
    )
    temporaries = [op("addScalar", k, output_keys=[f"temp_{k}"]) for k in (10, 2)]
    names = ["like", "told", "flat", "input", "derived_input_1"]
    ports = {"outputs": [output(name) for name in names], "parameters": {"c": 3}}
    found = run_json(
        stage("s", *temporaries, custom | {"arguments": arguments}, **ports), inputs=X.reshape(2, 2)
    )
    assert list(as_lists(found).values()) == [
        [[11, 12], [13, 14]],
        [[11], [12], [13], [14]],
        [11, 12, 13],
        [[1, 2], [3, 4]],
        [11],
    ]
    assert found["like"].dtype == np.uint8
    assert seen["parameters"] == {"a": 1, "b": 2, "c": 3, "d": (2, 2)}
    assert seen["shapes"] == {"temp_10": (2, 2), "input": (2, 2)}
    with caplog.at_level(logging.INFO, "polytape"):
        assert as_lists(run_json(stage("s", op("debug_info", kind="cpu")))) == {
            "output": X.tolist()
        }
    assert "input is float32 of (4,), from 1.0 to 4.0" in caplog.text


def test_pydantic_is_needed_only_for_networks():
    code = """
import sys
sys.modules["pydantic"] = sys.modules["av"] = sys.modules["cloudpickle"] = None
import polytape_pipeline as p
print(p.Pipeline("p", [p.StageBuilder("s").op("abs").build()]).run_once(-1).numpy())
p.validate
"""
    done = python("-c", code)
    assert done.stdout == "1\n" and 'pip install ".[pipeline]"' in done.stderr
