import json
import re

import pytest

from polytape_pipeline import NetworkError, load_network, validate
from tests.pipeline.support import (
    connection,
    expression,
    link,
    network,
    op,
    output,
    pipeline,
    port,
    shader,
    stage,
)

S = "pipelines[0].stages[0]"
OP, SHAPE = f"{S}.operations[0]", f"{S}.outputs[0].shape_expr"
C, L = "pipelines[0].connections", "inter_pipeline_links"
A, B = stage("a"), stage("b")
TWO_OUT, TWO_IN = (
    stage("a", outputs=[output("x"), output("y")]),
    stage("b", inputs=[port("x"), port("y")]),
)
TEXT = {"name": "a", "source": {"text": ""}}


def one_stage_network(*operations, **more):
    return network(pipeline(stage("s", *operations, **more)))


def shaped(*operations, **shape):
    return one_stage_network(
        *operations, outputs=[output("output", **shape)], parameters={"real": 2.0}
    )


def connected(*connections, stages=(A, B)):
    return network(pipeline(*stages, connections=connections))


def linked(*links, target=A):
    return network(pipeline(A), pipeline(target, id="q"), inter_pipeline_links=list(links))


ERRORS = [
    ("UNSUPPORTED_SCHEMA_VERSION", "schema_version", network() | {"schema_version": 2}),
    ("SCHEMA_INVALID", "schema_version", network() | {"schema_version": True}),
    ("SCHEMA_INVALID", "pipelines[0].connections", network({"id": "p", "stages": []})),
    ("SCHEMA_INVALID", f"{OP}.input_keys[0]", one_stage_network(op("abs", input_keys=[1]))),
    ("JSON_INVALID", f"{OP}.arguments.args[0]", one_stage_network(op("addScalar", 2**63))),
    ("JSON_INVALID", f"{S}.parameters.n", one_stage_network(parameters={"n": float("nan")})),
    ("DUP_PIPELINE_ID", "pipelines[1].id", network(pipeline(), pipeline())),
    ("DUP_STAGE_ID", "pipelines[0].stages[1].stage_id", network(pipeline(A, A))),
    (
        "DUP_PORT_NAME",
        f"{S}.inputs[1].name",
        one_stage_network(inputs=[port("a")] * 2, outputs=[output("a")]),
    ),
    ("DUP_ASSET_NAME", "assets[1].name", network(assets=[TEXT, TEXT])),
    (
        "QUEUE_STRATEGY_UNKNOWN",
        "pipelines[0].queue.strategy",
        network(pipeline(queue={"strategy": ["x"]})),
    ),
    ("QUEUE_INVALID", "pipelines[0].queue.batch_size", network(pipeline(queue={"batch_size": 0}))),
    (
        "QUEUE_INVALID",
        "pipelines[0].queue.max_total_items",
        network(pipeline(queue={"max_total_items": "2"})),
    ),
    ("PORT_TYPE_UNKNOWN", f"{S}.inputs[0].port_type", one_stage_network(inputs=[output("a")])),
    (
        "PORT_SHAPE_INVALID",
        f"{S}.inputs[0].shape_expr",
        one_stage_network(inputs=[port("a", "exact_input")]),
    ),
    (
        "PORT_DIMENSIONS_INVALID",
        f"{S}.inputs[0]",
        one_stage_network(inputs=[port("a", min_dimensions=2, max_dimensions=1)]),
    ),
    (
        "PORT_DIMENSIONS_INVALID",
        f"{S}.inputs[0]",
        one_stage_network(inputs=[port("a", max_dimensions=-1)]),
    ),
    ("SHAPE_INVALID_DIM", SHAPE, shaped(op="fixed", shape=[2, 0])),
    ("SHAPE_PARAM_MISSING", SHAPE, shaped(op="fixed", shape=["param:real"])),
    ("SHAPE_EVAL_ERROR", SHAPE, shaped(op="fixed")),
    ("SHAPE_INPUT_UNKNOWN", SHAPE, shaped(op="broadcast_pair", a="input", b="other")),
    (
        "SHAPE_INPUT_UNKNOWN",
        SHAPE,
        shaped(shader("x", input_keys=["a"]), op="same_as", input="input"),
    ),
    ("SHAPE_RESULT_EMPTY", SHAPE, shaped(op="concat_along", inputs=[])),
    ("SHAPE_AXIS_OOB", SHAPE, shaped(op="concat_along", inputs=["input"], axis=-1)),
    ("SHAPE_OP_UNKNOWN", SHAPE, shaped(op="square")),
    ("OP_KIND_MISSING", f"{OP}.op_kind", one_stage_network({"op_kind": ""})),
    *[
        ("OP_KIND_UNSUPPORTED", f"{OP}.op_kind", one_stage_network({"op_kind": x}))
        for x in ("dynamic_cpu", "merge", "split")
    ],
    ("OP_KIND_UNKNOWN", f"{OP}.op_kind", one_stage_network({"op_kind": "tensor"})),
    ("OP_NAME_MISSING", f"{OP}.operation", one_stage_network({"op_kind": "cpu"})),
    ("OP_NAME_UNKNOWN", f"{OP}.operation", one_stage_network(op("passthrough"))),
    ("OP_NAME_UNKNOWN", f"{OP}.operation", one_stage_network(op("abs", kind="cpu"))),
    ("OP_INPUTS_INVALID", f"{OP}.input_keys", one_stage_network(op("abs", input_keys=["*"]))),
    ("SHADER_SOURCE_MISSING", f"{OP}.wgsl", one_stage_network(shader(" \n"))),
    (
        "EXPRESSION_MISSING",
        f"{OP}.named_arguments",
        one_stage_network({"op_kind": "expression_cpu"}),
    ),
    ("EXPRESSION_INVALID", f"{OP}.named_arguments.output", one_stage_network(expression("pow(x)"))),
    (
        "EXPRESSION_UNKNOWN_NAME",
        f"{OP}.named_arguments.output",
        one_stage_network(expression("on"), parameters={"on": True}),
    ),
    ("CONNECTION_UNKNOWN_STAGE", f"{C}[0].to_stage", connected(connection("a", "c"))),
    (
        "CONNECTION_UNKNOWN_OUTPUT",
        f"{C}[0].from_output",
        connected(connection("a", "b", from_output="x")),
    ),
    (
        "CONNECTION_UNKNOWN_INPUT",
        f"{C}[0].to_input",
        connected(connection("a", "b", to_input="z"), stages=[A, TWO_IN]),
    ),
    (
        "CONNECTION_AMBIGUOUS_OUTPUT",
        f"{C}[0]",
        connected(connection("a", "b"), stages=[TWO_OUT, B]),
    ),
    ("CONNECTION_AMBIGUOUS_INPUT", f"{C}[0]", connected(connection("a", "b"), stages=[A, TWO_IN])),
    (
        "CONNECTION_DUPLICATE_INPUT",
        f"{C}[1]",
        connected(connection("a", "b"), connection("a", "b", to_input="input")),
    ),
    ("CONNECTION_CYCLE", C, connected(connection("a", "b"), connection("b", "a"))),
    (
        "LINK_UNKNOWN_FROM_PIPELINE",
        f"{L}[0].from_pipeline",
        linked({"to": {"pipeline": "q", "input": "input"}}),
    ),
    (
        "LINK_UNKNOWN_TO_PIPELINE",
        f"{L}[0].to_pipeline",
        linked(link("p", "r", mode="latest_autorun")),
    ),
    ("LINK_UNKNOWN_FROM_OUTPUT", f"{L}[0].from_output", linked(link("p", "q", output="x"))),
    ("LINK_UNKNOWN_TO_INPUT", f"{L}[0].to_input", linked(link("p", "q"), target=TWO_IN)),
    (
        "LINK_AUTORUN_CYCLE",
        L,
        linked(link("p", "q", mode="LATEST_autorun"), link("q", "p", mode="latest_autorun")),
    ),
    (
        "ASSET_STRATEGY_UNKNOWN",
        "assets[0].strategy",
        network(assets=[TEXT | {"strategy": "eager"}]),
    ),
    *[
        (
            "ASSET_SOURCE_INVALID",
            "assets[0].source",
            network(assets=[TEXT | {"required": True, "source": x}]),
        )
        for x in (
            {},
            {"type": "ftp"},
            {"type": "file"},
            {"type": "url"},
            {"text": 1},
            {"bytes": "*"},
            {"data": [-1]},
        )
    ],
]
ABS = stage("a", op("abs"))
NAMED = [stage(id, op("abs"), outputs=[output(id)]) for id in "xy"]
RUN_ERRORS = [
    ("OP_RESULT_UNUSED", OP, one_stage_network(op("abs"), op("abs"))),
    ("OP_ARGUMENTS_INVALID", OP, one_stage_network(op("sum", named_arguments={"axes": 0}))),
    ("OP_ARGUMENTS_INVALID", OP, one_stage_network(op("addScalar"))),
    ("STAGE_RESULT_UNUSED", S, connected(connection("b", "c"), stages=[ABS, B, stage("c")])),
    ("STAGE_RESULT_UNUSED", S, connected(stages=[ABS, TWO_IN])),
    ("STAGE_INPUT_AMBIGUOUS", "pipelines[0].stages[1]", connected(stages=[*NAMED, TWO_IN])),
    ("LINK_MODE_UNKNOWN", f"{L}[0].mode", linked(link("p", "q", mode="autorun"))),
    (
        "LINK_FRAMES_UNPAIRED",
        f"{L}[1]",
        network(
            *(pipeline(ABS, id=id) for id in "pqr"),
            inter_pipeline_links=[
                link("p", "q", mode="latest_autorun"),
                link("q", "r", input="other"),
                link("p", "r", mode="latest_autorun"),
            ],
        ),
    ),
]
WARNINGS = [
    ("STAGE_KIND_UNKNOWN", f"{S}.stage_kind", one_stage_network(stage_kind="Other")),
    ("ARGUMENTS_UNUSED", OP, one_stage_network(shader("x", arguments={"a": 1}))),
    ("ASSET_SOURCE_INVALID", "assets[0].source", network(assets=[TEXT | {"source": {}}])),
    (
        "ASSET_UNDECLARED",
        f"{S}.assets[1]",
        one_stage_network(assets=["a", "b"]) | {"assets": [TEXT]},
    ),
    ("LINK_DUPLICATE_INPUT", f"{L}[2]", linked(link("p", "q"), link("q", "p"), link("q", "q"))),
    ("KEY_UNKNOWN", f"{OP}.input_key", one_stage_network(op("abs", input_key="x"))),
]


@pytest.mark.parametrize(("code", "path", "document"), ERRORS, ids=[x[0] for x in ERRORS])
def test_each_error_has_its_code_and_path_and_stops_loading(code, path, document, tmp_path):
    (file := tmp_path / "n.json").write_text(json.dumps(document))
    report = validate(file)
    assert [(x.code, x.path, x.severity) for x in report.errors] == [(code, path, "error")]
    assert report.errors[0].message and not report.ok and not report.warnings
    with pytest.raises(NetworkError, match=code) as raised:
        load_network(file)
    assert raised.value.report == report


@pytest.mark.parametrize(("code", "path", "document"), RUN_ERRORS, ids=[x[0] for x in RUN_ERRORS])
def test_a_data_flow_error_allows_loading_but_not_running(reference, code, path, document):
    report = validate(document)
    assert [(x.code, x.path) for x in report.errors] == [(code, path)] and not report.ok
    with load_network(document) as loaded:
        for attempt in (loaded.start, loaded.pipelines["p"].run_once):
            with pytest.raises(NetworkError, match=code) as raised:
                attempt()
            assert raised.value.report == loaded.report == report


@pytest.mark.parametrize(("code", "path", "document"), WARNINGS, ids=[x[0] for x in WARNINGS])
def test_each_warning_has_its_code_and_path_and_allows_loading(code, path, document, caplog):
    report = validate(document)
    assert [(x.code, x.path, x.severity) for x in report.warnings] == [(code, path, "warning")]
    assert report.ok and load_network(document).report == report and code in caplog.text


def test_the_cases_cover_exactly_the_documented_codes():
    documented = set(re.findall(r"`([A-Z]+(?:_[A-Z]+)+)`", validate.__doc__))
    assert documented == {case[0] for case in (*ERRORS, *RUN_ERRORS, *WARNINGS)}
    assert len({case[0] for case in ERRORS} - {"SCHEMA_INVALID", "JSON_INVALID"}) == 41


def test_errors_come_in_the_order_of_the_format_and_keys_get_a_hint():
    first = pipeline(
        stage("s", op("nothing")), queue={"strategy": "x"}, connections=[connection("s", "t")]
    )
    document = network(first, assets=[TEXT, TEXT], inter_pipeline_links=[link("x", "p")], note="")
    report = validate(document | {"schema_version": 0})
    assert [x.code.split("_")[0] for x in report.errors] == [
        "UNSUPPORTED",
        "QUEUE",
        "OP",
        "CONNECTION",
        "LINK",
        "DUP",
    ]
    assert "did you mean 'notes'" in report.warnings[0].message
    assert (
        "there is 'pipeline'" in validate({"schema_version": 1, "pipeline": []}).errors[0].message
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_all_unicode_encodings_and_line_endings_load_the_same(tmp_path, encoding, newline):
    document = one_stage_network(shader("// é\nreturn 1.0;")) | {"notes": "naïve 音"}
    text = json.dumps(document, indent=2, ensure_ascii=False)
    (file := tmp_path / "n.json").write_text(text, encoding, newline=newline)
    assert load_network(file).document == load_network(document).document


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '{\r\n  "a": 1,\r\n}',
            "line 2, column 9: remove this trailing comma, before the } at line 3, column 1",
        ),
        ('{"a": [1, ]}', "line 1, column 9: remove this trailing comma"),
        ('{\n  // why\n  "a": 1}', "line 2, column 3: JSON has no comments"),
        ('{"é": 1 /* why */}', "line 1, column 9: JSON has no comments"),
        ('{"a": "open', "line 1, column 7: Unterminated string"),
        ("", "line 1, column 1"),
        ("[" * 100 + "]" * 100, "nests deeper"),
        ("[" * 100_000, "nests deeper"),
        ("1" * 100_000, "does not fit in 64 bits"),
        ('{"notes": "\\ud800"}', "half of a surrogate pair"),
        ('{"\\udc00": 1}', "half of a surrogate pair"),
    ],
    ids=lambda x: x[:12],
)
def test_invalid_json_is_reported_with_its_line_and_column(tmp_path, encoding, text, message):
    (file := tmp_path / "n.json").write_bytes(text.encode(encoding))
    (error,) = validate(file).errors
    assert error.code == "JSON_INVALID" and message in error.message
    with pytest.raises(ValueError, match=r"n\.json is not valid"):
        load_network(file)
