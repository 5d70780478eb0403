"""Input over a size limit is rejected in little memory, and below it the work is linear."""

import inspect
import itertools
import json
import sys

import pytest

from polytape_pipeline import (
    ExpressionError,
    NetworkError,
    Pipeline,
    PortError,
    StageBuilder,
    apply_patch,
    load_network,
    save_network,
    validate,
)
from polytape_pipeline._json.reading import MAX_BYTES, MAX_VALUES
from polytape_pipeline._steps.expression_parser import parse
from polytape_pipeline._steps.preprocessor import MAX_LENGTH, Template, with_constants
from tests.pipeline.support import (
    X,
    as_lists,
    connection,
    count_calls,
    expression,
    link,
    memory_limit,
    network,
    op,
    output,
    pipeline,
    port,
    run_json,
    stage,
)

PASS = op("passthrough", kind="cpu")


def one_stage_network(*operations, **more):
    return network(pipeline(stage("s", *operations, **more)))


def ids(count):
    return [f"n{k}" for k in range(count)]


def test_a_file_of_too_many_bytes_or_brackets_is_not_parsed(tmp_path):
    with (file := tmp_path / "n.json").open("wb") as opened:
        opened.truncate(2 * MAX_BYTES)
    with memory_limit(MAX_BYTES + (1 << 20)):
        assert "more than 33,554,432 bytes" in str(validate(file))
    file.write_bytes(b"[" + b"{}," * MAX_VALUES + b"0]")
    with memory_limit(MAX_BYTES + (1 << 20)):
        assert "more than 1,000,000 values" in str(validate(file))


def test_shared_values_count_each_time_and_a_byte_list_counts_once(monkeypatch):
    monkeypatch.setattr("polytape_pipeline._json.reading.MAX_VALUES", 1000)
    doubled = [0]
    for _ in range(50):
        doubled = [doubled, doubled]
    assert "values" in validate(one_stage_network(resource={"a": doubled})).errors[0].message
    assert "values" in validate(network(*[0] * 1000)).errors[0].message
    assert validate(network(assets=[{"name": "a", "source": {"bytes": [0] * 5000}}])).ok


def test_a_network_too_large_to_load_is_not_saved(tmp_path):
    (file := tmp_path / "n.json").write_bytes(b"old")
    with pytest.raises(NetworkError, match="more than 33,554,432 bytes"):
        save_network(network(notes="a" * MAX_BYTES), file)
    assert file.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("maximum", "make"),
    [
        (10_000, lambda n: network(*(pipeline(id=id) for id in ids(n)))),
        (10_000, lambda n: network(assets=[{"name": x, "source": {"text": ""}} for x in ids(n)])),
        (
            10_000,
            lambda n: network(pipeline(stage("s")), inter_pipeline_links=[link("p", "p")] * n),
        ),
        (1000, lambda n: one_stage_network(*[op("abs", output_keys=["input"])] * n)),
        (1000, lambda n: one_stage_network(inputs=[*map(port, ids(n))])),
        (1000, lambda n: one_stage_network(outputs=[*map(output, ids(n))])),
        (1000, lambda n: one_stage_network(parameters=dict.fromkeys(ids(n), 1))),
        (1000, lambda n: one_stage_network(assets=ids(n))),
        (64, lambda n: one_stage_network(op("abs", workgroup_size=[1] * n))),
        (256, lambda n: one_stage_network(PASS | {"input_keys": ids(n)})),
        (256, lambda n: one_stage_network(op("abs", output_keys=ids(n)))),
        (64, lambda n: one_stage_network(outputs=[output("a", op="fixed", shape=[1] * n)])),
        (20_000, lambda n: one_stage_network(expression("x".ljust(n)))),
    ],
)
def test_each_count_is_accepted_up_to_its_limit(maximum, make):
    assert validate(make(maximum)).ok
    (error,) = validate(make(maximum + 1)).errors
    assert f"at most {maximum:,} " in error.message


def test_a_patch_has_a_limit_too():
    change = {"op": "set_param", "stage_id": "s", "name": "a", "value": 1}
    with pytest.raises(NetworkError, match="at most 10,000 items, not 10,001"):
        apply_patch(one_stage_network(), {"pipeline_id": "p", "ops": [change] * 10_001})


def test_a_report_ends_at_100_issues_and_its_hints_are_short():
    wires = [connection(id, "?" * 5000) for id in ids(500)]
    stages = [stage(id, extra=1) for id in ids(500)]
    report = validate(network(pipeline(*stages, connections=wires)))
    assert (len(report.errors), len(report.warnings)) == (100, 100)
    assert report.errors[0].message.endswith("n39 and 460 more")


def test_errors_beyond_the_report_limit_use_no_memory():
    document = network(pipeline(*[{}] * 20_000), inter_pipeline_links=[link("p", "p")])
    with memory_limit():
        assert len(validate(document).errors) == 100


def chain(count):
    return [stage(id, op("addScalar", 1), PASS | {"input_keys": ["output"]}) for id in ids(count)]


def staged_chain(count):
    assert as_lists(run_json(*chain(count))) == {"output": (X + count).tolist()}


def connected_chain(count):
    wires = [connection(*pair) for pair in itertools.pairwise(ids(count))]
    found = run_json(*chain(count)[::-1], connections=wires)
    assert as_lists(found) == {"output": (X + count).tolist()}


def linked_chain(count):
    links = [link(*pair, mode="latest_autorun") for pair in itertools.pairwise(ids(count))]
    pipelines = [pipeline(stage("s"), id=id) for id in ids(count)]
    with load_network(network(*pipelines, inter_pipeline_links=links[::-1])) as loaded:
        assert loaded.mermaid().count("==>") == count - 1


def links_to_a_long_pipeline(count):
    stages = [stage(id, inputs=[port(id)]) for id in ids(count)]
    links = [link("p", "p", input=id) for id in ids(count)]
    load_network(network(pipeline(*stages), inter_pipeline_links=links))


def wide_stage(count):
    operations = [
        expression("", output_keys=[id], named_arguments={id: f"x + {id}"}) for id in ids(count)
    ]
    outputs = [output(id, op="same_as", input=id) for id in ids(count)]
    load_network(
        one_stage_network(*operations, outputs=outputs, parameters=dict.fromkeys(ids(count), 1))
    )


def renaming_patch(count):
    wires = [connection(*pair) for pair in itertools.pairwise(ids(count))]
    ops = [{"op": "replace_stage", "target_stage_id": x, "stage": stage(x * 2)} for x in ids(count)]
    document = network(pipeline(*map(stage, ids(count)), connections=wires))
    patched = apply_patch(document, {"pipeline_id": "p", "ops": ops})
    assert validate(patched).ok and '"n0"' not in json.dumps(patched)


def built_in_python(count):
    for order in (1, -1):
        built = Pipeline("p", [StageBuilder(id).asset(id, b"").build() for id in ids(count)])
        for pair in list(itertools.pairwise(ids(count)))[::order]:
            built.connect(*pair)
        with pytest.raises(PortError, match="form a cycle"):
            built.connect(f"n{count - 1}", "n0")


def long_expression(count):
    assert run_json(stage("s", expression("+".join("x" * count)))).numpy()[0] == count


@pytest.mark.parametrize(
    "work",
    [
        staged_chain,
        connected_chain,
        linked_chain,
        links_to_a_long_pipeline,
        wide_stage,
        renaming_patch,
        built_in_python,
        long_expression,
    ],
)
def test_work_grows_linearly(reference, work):
    work(2)
    assert count_calls(lambda: work(160)) < 4.1 * count_calls(lambda: work(40))


@pytest.mark.slow
def test_thousands_of_stages_and_links_need_no_recursion(reference):
    connected_chain(2000), linked_chain(3000)


def test_the_deepest_nesting_needs_under_half_of_pythons_stack():
    def deep(n):
        return "0 || 0 && 0 == 0 < 0 + 0 * -abs(" * n + "x" + ")" * n

    def nested(n):
        return "#for i in range(1)\n" * n + "i\n" + "#endfor\n" * n

    def document(n):
        return network(pipeline(metadata=json.loads('{"a":' * n + "0" + "}" * n)))

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 400)
    try:
        assert len(parse(deep(63))) == 14 * 63 + 1
        assert Template(nested(32)).expanded({}).strip() == "0"
        assert load_network(document(61)).document["pipelines"][0]["metadata"]
    finally:
        sys.setrecursionlimit(limit)
    assert "deeper than 64" in str(validate(document(62)))
    for attempt in (lambda: parse(deep(64)), lambda: Template(nested(33))):
        with pytest.raises(ExpressionError, match="deeper than"):
            attempt()


@pytest.mark.parametrize(
    "source",
    [
        "${LIST}" * 10_000,
        "#for i in range(HUGE)\n${" + " " * 100_000 + "i}\n#endfor",
        "#for i in range(HUGE)\n#if " + "a" * 100_000 + "\n#endif\n#endfor",
        "#for i in range(HUGE)\n#for " + "j" * 100_000 + " in range(0)\n#endfor\n#endfor",
        "\n" * (MAX_LENGTH + 1),
    ],
    ids=["values", "placeholder", "condition", "loop", "source"],
)
def test_no_directive_bypasses_the_shader_length_limit(source):
    with memory_limit(), pytest.raises(ExpressionError, match="1,048,576 characters"):
        Template(source).expanded({"LIST": [0.1] * 1000, "HUGE": 2**62})


def test_a_shader_at_the_length_limit_is_accepted():
    source = "let a = b;".ljust(MAX_LENGTH)
    found = with_constants(Template(source).expanded({}), {"a": None, "b": 1})
    assert found == f"{source}\nconst b: i32 = 1;"
