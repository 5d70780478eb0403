"""Ports get the values that they name and no result is lost, in `run_once` and in streams."""

import json
import random

import numpy as np
import pytest

import polytape as pt
from polytape_pipeline import (
    AssetError,
    Input,
    IterableStream,
    NetworkError,
    Pipeline,
    PortError,
    StageBuilder,
    load_network,
    register_cpu_op,
    validate,
)
from tests.pipeline.support import (
    X,
    as_lists,
    connection,
    expression,
    network,
    op,
    output,
    pipeline,
    port,
    run,
    run_json,
    shader,
    stage,
)

DOUBLE = stage("double", op("multiplyScalar", 2))
NAMED = stage("named", op("multiplyScalar", 2), outputs=[output("twice")])
PLUS = op("addScalar", 1)
FORK = stage(
    "fork",
    op("abs", input_keys=["input", "input"], output_keys=["a", "b"]),
    outputs=[output("a"), output("b")],
)


@register_cpu_op("test_returns")
def returns(arrays, shapes, parameters):
    return {key: -next(iter(arrays.values())) for key in parameters["keys"]}


def cpu(*keys, **more):
    return op("test_returns", kind="cpu", named_arguments={"keys": list(keys)}, **more)


def once_and_streamed(stages, inputs=X, **more):
    """Run the stages both ways, and return each way's outputs as lists, or its error."""

    def streamed(built):
        built.add_stream(IterableStream("a", [inputs]))
        return next(built.results())

    found = []
    for how in (lambda built: built.run_once(inputs), streamed):
        with load_network(network(pipeline(*stages, **more))) as loaded:
            try:
                found.append(as_lists(how(loaded.pipelines["p"])))
            except pt.PolytapeError as error:
                found.append(error)
    return found


def stage_with_ports(*operations, inputs):
    return stage("s", *operations, inputs=[port(name) for name in inputs])


@pytest.mark.parametrize(
    ("stages", "inputs", "expected"),
    [
        ([DOUBLE, stage_with_ports(PLUS, inputs=["input"])], X, 2 * X + 1),
        ([NAMED, stage("s", PLUS)], X, 2 * X + 1),
        ([DOUBLE, NAMED, stage("s", PLUS)], X, 4 * X + 1),
        ([NAMED, stage_with_ports(PLUS, inputs=["twice"])], X, 2 * X + 1),
        ([NAMED, stage("s", op("abs", input_keys=["twice"]))], X, 2 * X),
        ([NAMED, stage_with_ports(op("add", "tensor:twice"), inputs=["input", "twice"])], X, 3 * X),
        ([DOUBLE, stage_with_ports(op("add", "tensor:output"), inputs=["input"])], X, 3 * X),
        ([DOUBLE, stage_with_ports(op("abs", input_keys=["any"]), inputs=["any"])], X, 2 * X),
        ([stage_with_ports(PLUS, inputs=["samples"])], X, X + 1),
        ([DOUBLE, stage("empty")], {"any": X}, 2 * X),
        ([DOUBLE], {"output": -X, "input": X}, 2 * X),
        ([stage("s", op("add", "tensor:k"))], {"k": 10 * X, "input": X}, 11 * X),
        ([DOUBLE, stage_with_ports(op("passthrough", kind="cpu"), inputs=["input"])], X, 2 * X),
        ([stage("s", cpu("output", output_keys=["a"]), op("exp", input_keys=["a"]))], 0 * X, X / X),
        ([stage("s", PLUS, cpu())], X, X + 1),
        ([stage("s", cpu("only"))], X, -X),
        (
            [
                DOUBLE,
                stage_with_ports(PLUS | {"output_keys": ["y"]}, inputs=["input"])
                | {"outputs": [output("output")]},
            ],
            X,
            2 * X + 1,
        ),
    ],
)
def test_run_once_and_a_stream_give_the_same_result(reference, stages, inputs, expected):
    assert once_and_streamed(stages, inputs) == [{"output": expected.tolist()}] * 2


@pytest.mark.parametrize(
    ("stages", "inputs", "message"),
    [
        (
            [stage_with_ports(op("add", "tensor:b", input_keys=["a"]), inputs="ab")],
            {"a": X},
            "'b' is missing",
        ),
        ([stage_with_ports(op("add", "tensor:mask"), inputs=["mask"])], X, "'mask' is missing"),
        ([stage_with_ports(PLUS, inputs=["samples"])], {"sampels": X}, "'samples' is missing"),
        (
            [DOUBLE, stage_with_ports(PLUS, inputs=["gain"])],
            {"input": X, "gian": X},
            "did you mean 'gian'",
        ),
        ([NAMED, stage_with_ports(PLUS, inputs=["twise"])], X, "'twise' is missing"),
        ([stage("s", op("abs", input_keys=["inptu"]))], X, "reads 'inptu'"),
        ([stage("s", cpu("output", input_keys=["absent"]))], X, "reads 'absent'"),
        ([stage("s", cpu("outptu", output_keys=["output"]))], X, "must produce 'output'"),
        ([stage("s", PLUS, cpu("other"))], X, "its last step returned other"),
        ([stage("s", cpu("a", "b"))], X, "its last step returned a, b"),
        ([DOUBLE], {"a": X, "b": X}, "got a, b"),
        (
            [DOUBLE, stage_with_ports(PLUS, inputs=["k"])],
            {"input": X, "k": X},
            "nothing reads the result",
        ),
        ([FORK, DOUBLE], X, "got a, b"),
        (
            [DOUBLE, stage_with_ports(op("add", "tensor:k"), inputs=["input", "k"])],
            {"k": X},
            "got k",
        ),
        (
            [stage("s", op("add", "tensor:k"), inputs=[port("input"), port("k", required=False)])],
            X,
            "refers to 'k'",
        ),
        (
            [stage("s", PLUS, inputs=[port("input"), port("mask", required=False)])],
            {"input": X, "maks": X},
            "did you mean 'mask'",
        ),
    ],
)
def test_a_missing_value_is_never_substituted(reference, stages, inputs, message):
    for error in once_and_streamed(stages, inputs):
        assert isinstance(error, PortError) and message in str(error)


def test_random_networks_give_the_same_result_once_and_streamed(reference):
    rng, names, ran = random.Random(0), ["input", "input", "output", "output", "a", "b"], 0
    for _ in range(300):
        stages = []
        for id in "xyz"[: rng.randint(1, 3)]:
            keys = {"input_keys": [rng.choice(names[:3])], "output_keys": [rng.choice(names[2:])]}
            step = rng.choice([op("addScalar", ord(id)), op("add", f"tensor:{rng.choice(names)}")])
            ports = {
                "inputs": [port(x) for x in set(rng.sample(names, rng.randint(0, 1)))],
                "outputs": [output(x) for x in keys["output_keys"][: rng.randint(0, 1)]],
            }
            stages.append(stage(id, step | keys, **ports))
        once, streamed = once_and_streamed(stages, {"input": X, "a": -3 * X})
        assert str(once) == str(streamed)
        ran += isinstance(once, dict)
    assert ran > 50


@pytest.mark.parametrize(
    ("operations", "unread"),
    [
        ([PLUS, PLUS], [0]),
        ([PLUS, op("debug_info", kind="cpu")], [0]),
        ([PLUS, cpu("output", input_keys=["input"])], [0]),
        ([PLUS, PLUS, cpu("output")], [0]),
        ([PLUS | {"output_keys": ["temp_0"]}, PLUS | {"input_keys": ["temp_1"]}], [0]),
        ([PLUS | {"input_keys": ["input", "input"]}], [0]),
        ([shader("return 1.0;"), expression("x"), expression("x")], [0, 1]),
        ([expression("x") | {"named_arguments": {"output": "x", "other": "x"}}], [0]),
        ([PLUS, PLUS | {"input_keys": ["output"]}], []),
        ([PLUS, op("addScalar", "size:output")], []),
        ([op("debug_info", kind="cpu"), PLUS], []),
        ([PLUS, cpu("output")], []),
        ([shader("return 1.0;", output_keys=["output", "scratch"])], []),
    ],
)
def test_validation_finds_each_result_that_nothing_reads(operations, unread):
    errors = validate(network(pipeline(stage("s", *operations)))).errors
    assert [(x.code, x.path) for x in errors] == [
        ("OP_RESULT_UNUSED", f"pipelines[0].stages[0].operations[{k}]") for k in unread
    ]


def test_a_network_with_an_unused_result_loads_and_can_be_patched(reference, tmp_path):
    steps = [{"type": "operation"} | x for x in (op("multiplyScalar", 2), op("addScalar", 100))]
    saved = network(pipeline(stage("s", *steps, type="stage"), type="pipeline"), notes="kept")
    with load_network(saved) as loaded:
        loaded.save(tmp_path / "n.json")
        assert json.loads((tmp_path / "n.json").read_bytes()) == loaded.document == saved
        with pytest.raises(NetworkError, match="input_keys"):
            loaded.pipelines["p"].run_once([1.0])
        chained = stage("s", steps[0], steps[1] | {"input_keys": ["output"]})
        change = {"op": "replace_stage", "target_stage_id": "s", "stage": chained}
        with loaded.rebuilt({"pipeline_id": "p", "ops": [change]}) as repaired:
            assert as_lists(repaired.pipelines["p"].run_once([1.0])) == {"output": [102]}


def test_a_branch_ends_in_a_declared_output(reference):
    wires = [connection("double", "named"), connection("double", "last")]
    document = network(pipeline(DOUBLE, NAMED, stage("last", PLUS), connections=wires))
    with load_network(document) as loaded:
        assert as_lists(loaded.pipelines["p"].run_once(X)) == {"output": [3, 5, 7, 9]}
        assert as_lists(loaded.pipelines["p"].latest("named")) == {"twice": [4, 8, 12, 16]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b: b.op("abs").op("exp", inputs="input"), "nothing reads 'temp_0'"),
        (lambda b: b.apply(abs, outputs="a").cpu(abs, inputs="input"), "nothing reads 'a'"),
        (lambda b: b.op("abs", outputs="output").op("exp").output(), "the step exp"),
        (lambda b: b.op("abs", outputs="result").output("reslut"), "did you mean 'result'"),
        (lambda b: b.split(["a", "b"]).output(), "writes 'output'"),
    ],
)
def test_the_builder_rejects_an_unused_or_ambiguous_result(make, message):
    with pytest.raises(PortError, match=message):
        make(StageBuilder("s")).build()


def test_an_unused_stage_result_is_rejected_unless_it_is_in_keep(reference):
    stages = [
        StageBuilder("lost").op("abs").build(),
        StageBuilder("s").apply(pt.add, inputs=["a", "b"]).build(),
    ]
    inputs = {"input": -X, "a": X, "b": X}
    with pytest.raises(PortError, match="nothing reads the result of the stage 'lost'"):
        Pipeline("p", stages).run_once(inputs)
    (kept := Pipeline("p", stages, keep="lost")).run_once(inputs)
    assert as_lists(kept.latest("lost")) == {"output": X.tolist()}


def test_an_asset_port_is_never_silently_reshaped_narrowed_or_skipped(reference):
    def with_table(table, **options):
        builder = StageBuilder("s").asset("t", table).input(Input("t", asset="t", **options))
        return Pipeline("p", [builder.cpu(lambda x, t: x if t is None else t).build()])

    with (
        with_table(np.ones((2, 3)), shape=(3, 2)) as built,
        pytest.raises(PortError, match="shape"),
    ):
        built.start().run_once(X)
    with with_table(np.int32([300]), dtype=pt.uint8) as built, pytest.raises(AssetError):
        built.start().run_once(X)
    with with_table(np.int32([1, 2]), dtype=pt.uint8, shape=(2, 1), required=False) as built:
        with pytest.raises(pt.PolytapeError, match="start its pipeline"):
            built.run_once(X)
        assert as_lists(built.start().run_once(X)) == {"output": [[1], [2]]}


def test_a_misspelled_weight_is_refused(reference):
    with pytest.raises(PortError, match="the weight 'lefft'"):
        run(StageBuilder("s").merge("weighted_average", {"lefft": 3}), {"left": X, "right": X})


@pytest.mark.parametrize("name", ["y", "output"])
def test_a_stage_with_no_ports_that_names_the_previous_result_gets_the_runs_input(reference, name):
    first = stage("a", op("addScalar", 100), outputs=[output(name)])
    for second in (
        op("subtract", f"tensor:{name}"),
        expression(f"x - {name}", input_keys=["input", name]),
    ):
        assert run_json(first, stage("b", second)).numpy().tolist() == [-100] * 4
