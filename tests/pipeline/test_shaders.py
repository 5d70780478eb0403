import numpy as np
import pytest

import polytape as pt
from polytape_pipeline import ExpressionError, Pipeline, PortError, StageBuilder, load_network
from polytape_pipeline._steps.preprocessor import Template
from tests.pipeline import support
from tests.pipeline.support import X, as_lists, output, port, run, run_json, shader, stage
from tests.support import close, normal

WHOLE = """
@group(0) @binding(0) var<storage, read> a: array<f32>;
@binding(2) @group(0) var<storage, read> total: array<f32>;
@group(0) @binding(1) var<storage, read_write> unused: array<f32>;
@compute @workgroup_size(16) fn main(@builtin(global_invocation_id) id: vec3u) {
    if id.x < arrayLength(&a) { total[id.x] += a[id.x] * gain; }
}"""


@pytest.fixture
def webgpu(engines):
    with engines("webgpu").activate() as engine:
        yield engine


def test_a_shader_runs_on_every_backend_and_logs_host_transfers_once(engine, engines, caplog):
    engines("webgpu")
    builder = StageBuilder("s").parameter("gain", 2.0).op("addScalar", 1)
    builder.shader("return gain * input_val;").shader("return input_val + f32(index);")
    with Pipeline("p", [builder.op("multiplyScalar", -1).build()]) as pipeline:
        for gain in (2, 3):
            pipeline.stages["s"].parameters["gain"] = gain
            result = pipeline.run_once(normal(3, 50))
            close(result["output"], -(gain * (normal(3, 50) + 1) + np.arange(150).reshape(3, 50)))
        is_native = engine.device.backend == "webgpu"
        assert len(pipeline.programs()) == (2 if is_native else 4)
    assert caplog.text.count("through the host") == (not is_native)


def test_a_result_outlives_the_webgpu_engine_that_computed_it(reference, engines):
    engines("webgpu")
    result = run(StageBuilder("s").shader("return -input_val;"))
    assert result["output"].device is reference and as_lists(result) == {"output": [-1, -2, -3, -4]}


def test_buffers_bind_by_position_and_outputs_persist_between_runs(webgpu):
    keys = {"input_keys": ["input", "input"], "shader_parameters": {"gain": 0.5}}
    document = support.network(support.pipeline(stage("s", shader(WHOLE, **keys))))
    pipeline = load_network(document).pipelines["p"]
    results = [pipeline.run_once(np.ones(100)) for _ in range(3)]
    assert [set(x["output"].tolist()) for x in results] == [{0.5}, {1}, {1.5}]
    fresh = StageBuilder("s").shader(
        WHOLE, inputs=["input"] * 2, constants={"gain": 1.0}, reuse=False
    )
    pipeline = Pipeline("p", [fresh.build()])
    assert [as_lists(pipeline.run_once(X)) for _ in range(2)] == [{"output": X.tolist()}] * 2
    assert len(pipeline.programs()[0].kernels) == 2  # No input is copied.


def test_bodies_of_each_form(webgpu):
    builder = StageBuilder("s").shader(
        "return input0 - input1;", inputs=["a", "b"], outputs="merged"
    )
    builder.shader(
        "return input_val * f32(outputIndex + 1u);", inputs="a", outputs=["once", "twice"]
    )
    pasted = "if index == 0u { return; }\ninput_0[index] *= 2.0; output_0[index] = input_0[index];"
    builder.shader(pasted, inputs="a", outputs="pasted", workgroup_size=2)
    helped = "fn half(x: f32) -> f32 { return x / 2; }\n// @compute\nreturn half(input_val);"
    builder.shader(helped, inputs="a", outputs="helped")
    builder.shader("return input_val;", inputs="a", outputs="short", shape=[2])
    builder.shader(
        "return input_val + 1;",
        inputs="a",
        outputs="long",
        shape=lambda shapes: [shapes["a"][0] + 1],
    )
    builder.shader("return i32(index) / 2;", inputs="a", outputs="whole", dtype=pt.int32)
    expected = {
        "merged": [0, 1, 2, 3],
        "once": [1, 2, 3, 4],
        "twice": [2, 4, 6, 8],
        "pasted": [0, 4, 6, 8],
        "helped": [0.5, 1, 1.5, 2],
        "short": [1, 2],
        "long": [2, 3, 4, 5, 1],
        "whole": [0, 0, 1, 1],
    }
    for name in expected:
        builder.output(name)
    assert as_lists(run(builder, {"a": X.astype(np.uint8), "b": np.ones(4)})) == expected
    assert run(StageBuilder("s").shader("return 1.0;"), np.ones((0, 3)))["output"].shape == (0, 3)


def test_a_shader_with_its_own_dtype_and_grid(webgpu):
    source = """
    @group(0) @binding(0) var<storage> words: array<u32>;
    @group(0) @binding(1) var<storage, read_write> counts: array<atomic<i32>>;
    @compute @workgroup_size(1) fn main(@builtin(global_invocation_id) id: vec3u) {
        atomicAdd(&counts[(words[id.y] >> (8 * id.x)) % 256 % bins], 1);
    }"""
    options = {"dtype": pt.int32, "grid": lambda shapes: shapes["input"][::-1], "reuse": False}
    builder = StageBuilder("s").parameter("bins", 3).output(shape=lambda shapes, bins: [bins])
    builder.shader(source.replace("% bins", "% ${bins}u"), outputs="output", **options)
    assert as_lists(run(builder, np.uint8([[0, 1, 1, 2], [2, 2, 5, 3]]))) == {"output": [2, 2, 4]}


def test_more_workgroups_than_one_axis_holds(webgpu):
    x = np.ones(70_000, np.float32)
    found = run(StageBuilder("s").shader("return f32(index);", workgroup_size=1), x)
    assert np.array_equal(found.numpy(), np.arange(len(x)))
    narrow = (
        StageBuilder("s")
        .parameter("gain", 1.0)
        .shader(WHOLE.replace("(16)", "(1)"), inputs=["input"] * 2)
    )
    with pytest.raises(pt.ShapeError, match="reads only x"):
        run(narrow, x)


def test_parameters_are_typed_constants(webgpu):
    body = """
    let whole = 7 / count; let real = 7 / ${ratio}; let step = 1 -${minus};
    let sum = f32(whole) + real + f32(step) + tint.y + text + other;
    return select(0.0, max(sum, 0.0), on);"""
    own = {"count": 9, "ratio": 2.0, "minus": -1, "text": "0.25", "other": "param:max", "on": True}
    parameters = {"count": 2, "max": 100.0, "tint": [0, 1000], "not-a-name": 1, "label": "x y"}
    found = run_json(stage("s", shader(body, shader_parameters=own), parameters=parameters))
    assert as_lists(found) == {"output": [3 + 3.5 + 2 + 1000 + 0.25 + 100] * 4}


@pytest.mark.parametrize("body", ["return ${gain};", "return gain;"])
def test_a_parameters_text_never_reaches_the_source(webgpu, body):
    with pytest.raises(ExpressionError, match=r"'gain'.*no literal"):
        run_json(stage("s", shader(body), parameters={"gain": "input_val + 1.0"}))


def test_only_referenced_parameters_recompile_a_shader(webgpu):
    builder = StageBuilder("s").parameter("gain", 1.0).parameter("a", 0.0)
    pipeline = Pipeline("p", [builder.shader("return gain;").op("addScalar", "param:a").build()])
    for gain, a, recordings in [(1, 0, 1), (1, 5, 1), (2, 5, 2), (1, 7, 2)]:
        pipeline.stages["s"].parameters.update(gain=gain, a=a)
        assert pipeline.run_once(X).numpy()[0] == gain + a
        assert pipeline.stats().recordings == recordings


@pytest.mark.parametrize(
    ("name", "body"),
    [
        ("w1", "#for i in range(2)|#if i == 1|return w${i};|#endif|#endfor"),
        ("is-two", "#if is-two == 2|return 2.0;|#else|return 1.0;|#endif"),
        ("a b", "return ${ a b };"),
    ],
)
def test_an_indirectly_referenced_parameter_recompiles_a_shader(webgpu, name, body):
    stage = StageBuilder("s").parameter(name, 0.0).shader(body.replace("|", "\n")).build()
    pipeline = Pipeline("p", [stage])
    for value in (1, 2):
        stage.parameters[name] = value
        assert pipeline.run_once(X).numpy()[0] == value


def test_numpy_values_work_as_constants(webgpu):
    body = "#if n|#if on|#if grid != 1|return tint.y + f32(n);|#endif|#endif|#endif"
    constants = {"n": np.int64(2), "on": np.True_, "tint": np.float32([1, 3]), "grid": np.eye(2)}
    found = run(StageBuilder("s").shader(body.replace("|", "\n"), constants=constants))
    assert as_lists(found) == {"output": [5] * 4}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#if ON|a|#elif ON|b|#else|c|#endif", "a"),
        ("#if OFF|a|#elif N == 2|b|#else|c|#endif", "b"),
        ("#if N > 2|a|#elif ABSENT|b|#else|c|#endif", "c"),
        ("#if N == N|a|#endif|#if N == 'N'|b|#else /* no */|c|#endif", "a c"),
        ("#if MODE == fast|#if N > 1.5|a|#endif|b|#endif", "a b"),
        ("#if OFF|${ABSENT}|#endif|#if ON == true // yes|a|#endif", "a"),
        (
            "#for i in range(N)|min(v[i], ${i}u, p.i, i2)|#endfor",
            "min(v[0], 0u, p.i, i2) min(v[1], 1u, p.i, i2)",
        ),
        ("#for i in range(3)|#for j in range(i)|#if j == 0|i,j|#endif|#endfor|#endfor", "1,0 2,0"),
        ("#for i in range(${N})|#for i in range(1)|i|#endfor|#endfor", "0 0"),
    ],
)
def test_directives(text, expected):
    values = {"ON": True, "OFF": 0, "N": 2, "MODE": "fast"}
    assert " ".join(Template(text.replace("|", "\r\n")).expanded(values).split()) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a|#if N", "line 2.*no #endif"),
        ("#endfor", "no matching #for"),
        ("#for i in range(N)|#endif", "no matching #if"),
        ("#if N|#else|#elif N|#endif", "no matching #if"),
        ("#if N|#else if N|#endif", "write #elif"),
        ("#for 1 in range(N)|#endfor", "a loop must have"),
        ("#if N && N|#endif", "a condition must be"),
        ("#if N == 2 && N == 2|#endif", "a condition must be"),
        ("#for i in N|#endfor", "a loop must have"),
        ("#for i in range(M)|#endfor", "M is not an integer"),
        ("#for i in range(1000000000)|#endfor", "longer than"),
        ("#if N|" * 40, "nest deeper"),
        ("${M}", "unknown parameter 'M'"),
    ],
    ids=lambda x: x[:20],
)
def test_invalid_directives_give_a_clear_error(text, message):
    with pytest.raises(ExpressionError, match=message):
        Template(text.replace("|", "\n")).expanded({"N": 2})


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ({"op": "fixed", "shape": [2, "param:n"]}, (2, 5)),
        ({"op": "same_as", "input": "b"}, (1, 4)),
        ({"op": "reshape_flat", "input": "a"}, (4,)),
        ({"op": "concat_along", "inputs": ["b", "b"], "axis": 1}, (1, 8)),
        ({"op": "broadcast_pair", "a": "a", "b": "b"}, (4, 4)),
        ({"op": "concat_along", "inputs": ["a", "b"]}, None),
    ],
)
def test_a_port_sizes_a_shaders_output(webgpu, shape, expected):
    ports = {"inputs": [port("a"), port("b")], "outputs": [output("output", **shape)]}
    sized = stage(
        "s", shader("return f32(index + 1);", input_keys=["a", "b"]), parameters={"n": 5}, **ports
    )
    inputs = {"a": X[:, None], "b": X[None]}
    if expected is None:
        with pytest.raises(PortError) as raised:
            run_json(sized, inputs=inputs)
        assert raised.value.code == "SHAPE_INCOMPATIBLE"
    else:
        found = run_json(sized, inputs=inputs).numpy()
        assert found.shape == expected and found.ravel().tolist() == [*X, *[0] * (found.size - 4)]


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (shader("#if A\n#endif\nreturn inptu_val;"), "at line 3: return inptu_val"),
        (shader(WHOLE, shader_parameters={"gain": 1.0}), "nothing is bound to 'total'"),
        (shader("return 1.0;", input_keys=["input", "short"]), "same number of elements"),
        (shader("return 1.0;", output_keys=[]), "an input and an output"),
        (shader("return gain;", shader_parameters={"gain": "param:gone"}), "'gone'"),
        (shader("fn f() {}"), "no body"),
    ],
)
def test_invalid_use_gives_a_clear_error(webgpu, operation, message):
    with pytest.raises(pt.PolytapeError, match=message):
        run_json(stage("s", operation, inputs=[port("input")]), inputs={"input": X, "short": X[:2]})
