import enum
import gc
import itertools
import random

import numpy as np
import onnx
import pytest

import polytape as pt
import polytape_onnx
from polytape import nn
from polytape_media import Frame, resize
from polytape_pipeline import (
    Input,
    Pipeline,
    PortError,
    StageBuilder,
    register_tensor_op,
)
from tests.pipeline.support import X, add_streams, as_lists, record_events, run
from tests.support import close, normal, open_engine


class Counting:
    """A device wrapper that records its transfers and launches."""

    def __init__(self, device, calls):
        self._device, self._calls = device, calls

    def __getattr__(self, name):
        if name in ("write", "upload", "read", "read_into", "copy"):
            self._calls.append({"write": "upload", "read_into": "read"}.get(name, name))
        return getattr(self._device, name)

    def prepare(self, launches):
        replay = self._device.prepare(launches)
        return lambda: (self._calls.extend(["kernel"] * len(launches)), replay())


@pytest.fixture
def calls(backend):
    found = []
    with open_engine(backend, wrap=lambda device: Counting(device, found)):
        yield found


@pytest.mark.parametrize("stages", [1, 10])
def test_ten_chained_tensor_steps_are_one_kernel_with_one_upload(calls, stages):
    builders = [StageBuilder(f"s{k}").parameter("gain", 1.5) for k in range(stages)]
    for k in range(5):
        builders[2 * k % stages].op("multiplyScalar", "param:gain")
        builders[(2 * k + 1) % stages].apply(lambda x: pt.tanh(x) + 1)
    pipeline, expected = Pipeline("ten", [x.build() for x in builders]), normal(100)
    for _ in range(5):
        expected = np.tanh(expected * 1.5) + 1
    pipeline.run_once(normal(100))
    calls.clear()
    result = pipeline.run_once(normal(100))
    assert calls == ["upload", "kernel"]
    assert [len(program.kernels) for program in pipeline.programs()] == [1]
    close(result["output"], expected)


def test_data_moves_between_host_and_device_only_when_needed(calls):
    on_host = [StageBuilder(id).cpu(np.flip).cpu(lambda x: x + 1).build() for id in "ab"]
    result = Pipeline("host", on_host).run_once(np.uint8([1, 2, 254]))
    assert result.numpy().tolist() == [3, 4, 0] and result.numpy().dtype == np.uint8 and not calls
    assert result["output"].dtype == pt.uint8 and calls == ["upload"]

    mixed = StageBuilder("mixed").apply(lambda x: -x).cpu(np.flip).cpu(np.flip, outputs="back")
    pipeline = Pipeline("mixed", [mixed.apply(pt.multiply, inputs=["input", "back"]).build()])
    calls.clear()
    result = pipeline.run_once(X)
    assert calls == ["upload", "kernel", "read", "upload", "kernel"]
    close(result["output"], -X * X)


def test_a_key_that_is_written_in_place_never_goes_stale(engine):
    def in_place(x):
        x += 1
        return x

    builder = StageBuilder("s").cpu(lambda x: x * 2, outputs="x").cpu(np.copy, outputs="old")
    for step, function in [("apply", in_place), ("cpu", lambda x: x * 10), ("apply", in_place)]:
        getattr(builder, step)(function, inputs="x", outputs="x")
    builder.apply(lambda x: in_place(x).sum(), inputs="input", outputs=())
    builder.cpu(lambda *all: all, inputs=["x", "old", "input"], outputs=["x", "old", "same"])
    given = pt.asarray(X)
    expected = {"x": [31, 51, 71, 91], "old": [2, 4, 6, 8], "same": [1, 2, 3, 4]}
    assert as_lists(run(builder, given)) == expected and given.tolist() == X.tolist()


def test_results_do_not_change_when_a_buffer_is_reused(reference):
    kept, given = np.zeros(4, np.float32), X.copy()
    add = StageBuilder("add").cpu(lambda x: np.add(kept, x, out=kept)).build()
    pipeline = Pipeline("p", [StageBuilder("same").build(), add])
    first, passed = pipeline.run_once(given), pipeline.latest("same")
    given[:] = 7
    assert not pipeline.run_once(given)["output"].assign(0).any()
    assert as_lists(first) == as_lists(passed) == {"output": X.tolist()}
    assert pipeline.latest("add")["output"].tolist() == (X + 7).tolist()
    with pytest.raises(ValueError, match="read-only") as raised:
        run(StageBuilder("s").cpu(lambda x: x.fill(0)))
    assert "write to a copy" in raised.value.__notes__[0]


def test_each_built_in_op(engine):
    x, y = np.abs(normal(2, 6)) + 0.5, normal(2, 6, seed=1)
    centred, pairs = x - x.mean(-1, keepdims=True), x.reshape(6, 2) @ [1, 1j]
    parts = lambda z: np.stack([z.real, z.imag], -1)  # noqa: E731
    cases = [
        *[
            (f"{n}Scalar", [3], {}, getattr(np, n)(x, 3))
            for n in ("add", "subtract", "multiply", "divide")
        ],
        *[
            (n, ["tensor:y"], {}, getattr(np, n)(x, y))
            for n in ("add", "subtract", "multiply", "divide")
        ],
        *[(n, ["tensor:y"], {}, getattr(np, f"{n}imum")(x, y)) for n in ("max", "min")],
        *[
            (n, [], {}, getattr(np, n)(x))
            for n in ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh")
        ],
        ("normalize", [], {}, centred / centred.std(-1, keepdims=True)),
        ("sum", [], {}, x.sum(-1)),
        ("mean", [], {"axis": 0}, x.mean(0)),
        ("divideScalar", ["size:y"], {}, x / 12),
        ("fft", [], {"isRealInput": True}, parts(np.fft.fftn(x))),
        ("fft", [], {"inputs": "flat"}, parts(np.fft.fft(pairs)).ravel()),
        ("fft", [], {"inputs": "odd"}, parts(np.fft.fft(x[0, :3])).ravel()),
        ("fft", [], {"inputs": "pairs"}, parts(np.fft.fft(pairs))),
        ("addScalar", [100], {"inputs": "bytes"}, np.float32([300])),
    ]
    builder = StageBuilder("ops")
    for k, (name, arguments, named, _) in enumerate(cases):
        builder.op(name, *arguments, **{"inputs": "x", **named}, outputs=f"r{k}").output(f"r{k}")
    inputs = {
        "flat": x.ravel(),
        "odd": x[0, :3],
        "pairs": x.reshape(6, 2),
        "bytes": np.uint8([200]),
    }
    for found, case in zip(run(builder, {"x": x, "y": y, **inputs}).values(), cases, strict=True):
        assert found.dtype == pt.float32 and found.shape == case[3].shape, case[0]
        close(found, case[3], 2e-5)


@pytest.mark.parametrize(
    ("dtype", "other", "added", "multiplied"),
    [
        ("uint8", "uint8", "float32", "float32"),
        ("int8", "uint8", "float32", "float32"),
        ("int16", "int16", "float32", "int64"),
        ("uint16", "uint8", "float32", "float32"),
        ("int32", "int32", "int64", "int64"),
        ("uint32", "uint32", "int64", "uint64"),
    ],
)
def test_ops_on_integers_do_not_wrap(engine, dtype, other, added, multiplied):
    first, second = np.iinfo(dtype), np.iinfo(other)
    x = np.array([first.max, first.min, first.max, first.min], dtype)
    y = np.array([second.max, second.max, second.min, second.min], other)
    builder = StageBuilder("s")
    for name in ("add", "subtract", "multiply"):
        builder.op(name, "tensor:y", inputs="x", outputs=name).output(name)
    builder.op("abs", inputs="x", outputs="abs").output("abs")
    result = run(builder, {"x": x, "y": y})
    exact = x.astype(object), y.astype(object)
    for name, expected in {"add": added, "subtract": added, "multiply": multiplied}.items():
        wanted = getattr(np, name)(*exact).astype(expected)
        np.testing.assert_array_equal(result.numpy(name), wanted, name, strict=True)
    assert result.numpy("abs").tolist() == abs(exact[0]).tolist()


@pytest.mark.parametrize("name", ["add", "subtract", "multiply"])
@pytest.mark.parametrize("dtypes", ["int64 int64", "uint64 uint64", "int64 uint64", "uint64 int8"])
def test_ops_on_64_bit_integers_are_exact_or_raise(engine, name, dtypes):
    dtypes = dtypes.split()
    is_unsigned = dtypes == ["uint64", "uint64"] and name != "subtract"
    result = np.iinfo("uint64" if is_unsigned else "int64")
    edges = [{x.min, x.max, 1, 3, min(x.max, 2**53 + 1)} for x in map(np.iinfo, dtypes)]
    with Pipeline("p", [StageBuilder("s").op(name, "tensor:y").build()]) as pipeline:
        for a, b in itertools.product(*edges):
            inputs = {"input": np.array([a, a], dtypes[0]), "y": np.array(b, dtypes[1])}
            exact = getattr(np, name)(a, b, dtype=object)
            factors = (a, b) if name == "multiply" else ()
            if all(result.min <= x <= result.max for x in (exact, *factors)):
                assert pipeline.run_once(inputs).numpy().tolist() == [exact, exact]
            else:
                with pytest.raises(pt.DTypeError, match="does not fit"):
                    pipeline.run_once(inputs).numpy()


def test_a_merged_sum_of_wide_integers_is_exact(reference):
    inputs = {"a": np.int64([2**53 + 1]), "b": np.int32([2]), "c": np.int32([2**30 + 1])}
    assert run(StageBuilder("s").merge("sum"), inputs).numpy().tolist() == [2**53 + 2**30 + 4]


def test_compiling_a_pipeline_for_each_clip_is_reported_by_its_name(caplog):
    with open_engine("reference"):
        for _ in range(13):
            run(StageBuilder("double").apply(lambda x: 2 * x))
            gc.collect()
    assert "Pipeline('test') holds for 'double' has been compiled 10 times" in caplog.text


def test_sums_of_integers_and_of_masks_do_not_wrap(engine):
    assert run(StageBuilder("s").op("sum"), np.int32([2**31 - 1] * 2)).numpy() == 2**32 - 2
    masks = run(StageBuilder("s").op("add", "tensor:input"), np.array([True, False]))
    assert as_lists(masks) == {"output": [2, 0]}


def test_parameters_change_live_without_a_new_recording(engine):
    builder = StageBuilder("s").parameter("gain", 2.0, min=0, max=10).parameter("steps", 1)
    builder.parameter("on", True).parameter("bias", (0, 0, 0, 1))
    builder.op("multiplyScalar", "param:gain").expression("x + steps")
    builder.apply(lambda x, on, bias: pt.where(on, x + bias, -x))
    pipeline = Pipeline("p", [stage := builder.build()])
    events = record_events(pipeline, "parameter_change")
    assert pipeline.run_once(X)["output"].tolist() == [3, 5, 7, 10]
    stage.parameters.update(gain=3, steps=-1, bias=np.float32([1, 0, 0, 0]))
    assert pipeline.run_once(X)["output"].tolist() == [3, 5, 8, 11]
    stage.parameters["on"] = False
    assert pipeline.run_once(X)["output"].tolist() == [-2, -5, -8, -11]
    stage.parameters.reset()
    assert pipeline.run_once(X)["output"].tolist() == [3, 5, 7, 10]
    assert pipeline.stats().recordings == 1 and len(events) == 8
    assert (events[0].stage, events[0].details) == ("s", {"name": "gain", "old": 2.0, "new": 3.0})


class Mode(enum.Enum):
    HEAD = 0
    TAIL = 1


def test_constant_parameters_select_a_recording(reference):
    builder = StageBuilder("s").parameter("count", 1, constant=True).parameter("mode", Mode.HEAD)
    builder.apply(lambda x, count, mode: x[:count] if mode is Mode.HEAD else x[-count:])
    pipeline = Pipeline("p", [stage := builder.build()])
    for values, expected in [((1, "HEAD"), [1]), ((2, Mode.TAIL), [3, 4]), ((1, "HEAD"), [1])]:
        stage.parameters.update(count=values[0], mode=values[1])
        assert pipeline.run_once(X)["output"].tolist() == expected
    assert pipeline.stats().recordings == 2
    with pytest.raises(pt.PolytapeError) as raised:
        run(StageBuilder("s").parameter("count", 1).apply(lambda x, count: x * len(range(count))))
    assert "constant=True" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gain", 11, "from 0 to 10"),
        ("gain", float("nan"), "from 0 to 10"),
        ("gain", True, "a number"),
        ("count", 1.5, "an integer"),
        ("on", 1, "True or False"),
        ("word", "c", "one of a, b"),
        ("mode", "SIDE", "one of"),
        ("tint", (1, 1), "must have 3 numbers"),
        ("taps", [1, "2"], "a sequence of numbers"),
        ("gian", 1, "did you mean 'gain'"),
    ],
)
def test_an_invalid_value_changes_no_parameter(name, value, message):
    builder = StageBuilder("s").parameter("gain", 1.0, min=0, max=10).parameter("count", 1)
    builder.parameter("on", True).parameter("word", "a", choices="ab").parameter("mode", Mode.HEAD)
    parameters = builder.parameter("tint", (1, 1, 1)).parameter("taps", [0.5]).build().parameters
    before, seen = dict(parameters), []
    stop = parameters.watch(lambda *change: seen.append(change))
    with pytest.raises(pt.PolytapeError, match=message):
        parameters.update({"count": 2, "taps": [1, 2], name: value})
    assert dict(parameters) == before and not seen
    parameters["taps"] = [1, 2]
    stop()
    parameters.reset("taps")
    assert seen == [("taps", (0.5,), (1, 2))]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("port", "good", "bad"),
    [
        (Input(shape=(None, 2)), (3, 2), (2, 3)),
        (Input(min_dimensions=1, max_dimensions=2), (3,), (1, 1, 1)),
        (Input(check=lambda x: x.shape[0] % 2 == 0), (4,), (3,)),
        (Input.audio(channels=2), (2, 8), (8,)),
        (Input.video(channels=3), (1, 4, 4, 3), (4, 4, 4)),
    ],
)
def test_inputs_are_checked(reference, port, good, bad, fused):
    stages = [StageBuilder("before").op("abs").build()] * fused
    pipeline = Pipeline("p", [*stages, StageBuilder("s").input(port).op("abs").build()])
    events = record_events(pipeline, "error")
    close(pipeline.run_once(normal(*good))["output"], abs(normal(*good)))
    with pytest.raises(ValueError, match="the input 'input' takes"):
        pipeline.run_once(normal(*bad))
    assert [(x.kind, x.stage) for x in events] == [("stage_error", "s")]


def test_ports_by_name(reference):
    masked = StageBuilder("s").input(dtype=pt.float32).input("mask", required=False)
    masked.apply(lambda x, mask: x if mask is None else x * mask)
    assert as_lists(run(masked)) == {"output": [1, 2, 3, 4]}
    assert as_lists(run(masked, {"input": X, "mask": [1, 0, 1, 0]})) == {"output": [1, 0, 3, 0]}
    for inputs, message in [({"mask": X}, "'input' is missing"), (np.ones(2), "takes float32")]:
        with pytest.raises(PortError, match=message):
            run(masked, inputs)
    with pytest.raises(PortError, match="'b' is missing"):
        run(StageBuilder("s").apply(pt.add, inputs=["a", "b"]), {"a": X, "c": X})
    with pytest.raises(PortError, match="of 3 elements"):
        run(StageBuilder("s").op("abs").output(shape=(3,)))
    first = StageBuilder("first").op("multiplyScalar", 2).output("doubled").build()
    result = Pipeline("p", [first, masked.build()]).run_once({"input": X, "mask": -X})
    assert as_lists(result) == {"output": [-2, -8, -18, -32]}


def test_each_stream_has_a_history_of_its_own(engine):
    with Pipeline("p", [StageBuilder("s").op("abs").output(history=3).build()]) as pipeline:
        a, b = add_streams(pipeline, "a", "b")
        pipeline.start()
        for k in range(1, 5):
            a.push([-k, 0.0])
        b.push([9.0, 9.0])
    assert pipeline.latest("s", "a")["output"].tolist() == [[2, 0], [3, 0], [4, 0]]
    assert pipeline.latest("s", "b")["output"].tolist() == [[0, 0], [0, 0], [9, 9]]


def test_no_stream_loses_its_history_to_the_cache(reference):
    with Pipeline("p", [StageBuilder("s").output(history=2).build()], tensor_cache=1) as pipeline:
        streams = add_streams(pipeline, *"abc")
        pipeline.start()
        for value in (1, 2):
            for stream in streams:
                stream.push(value)
    assert [pipeline.latest("s", id)["output"].tolist() for id in "abc"] == [[1, 2]] * 3


def test_the_caches_are_bounded(reference, caplog):
    stage = StageBuilder("s").output(history=2).build()
    pipeline = Pipeline("p", [stage], shader_cache=3, tensor_cache=2)
    sums = [pipeline.run_once(np.ones(n))["output"].sum().item() for n in (1, 2, 1, 3, 1, 2)]
    assert sums == [1, 2, 2, 3, 2, 2] and caplog.text.count("raise tensor_cache") == 1
    pipeline = Pipeline("p", [StageBuilder("s").op("abs").build()], shader_cache=2)
    for size in (1, 2, 1, 3, 1, 2):
        pipeline.run_once(np.ones(size))
    assert pipeline.stats().recordings == 4 and len(pipeline.programs()) == 2


def test_split_and_merge(reference):
    halves = lambda: StageBuilder("s").split(["a", "b"])  # noqa: E731
    assert as_lists(run(halves())) == {"a": [1, 2], "b": [3, 4]}
    for how, expected in [
        ("average", [2, 3]),
        ("sum", [4, 6]),
        ("maximum", [3, 4]),
        ("minimum", [1, 2]),
        ("first", [1, 2]),
        ("last", [3, 4]),
    ]:
        assert as_lists(run(halves().merge(how))) == {"output": expected}
    assert as_lists(run(halves().merge("weighted_average", {"b": 3}))) == {"output": [2.5, 3.5]}
    uneven = StageBuilder("s").split(["a", "b"], axis=-1, sizes=[1, 3])
    assert as_lists(run(uneven, X[None])) == {"a": [[1]], "b": [[2, 3, 4]]}
    with pytest.raises(PortError, match="same shape"):
        run(uneven.merge())


def test_functions_get_a_frame_and_other_steps_get_its_rgb(engine):
    data = np.random.default_rng(0).integers(256, size=(9, 8), dtype=np.uint8)
    frame = Frame.from_array(data, "nv12")
    builder = StageBuilder("s").cpu(lambda frame: frame.arrays()[0], outputs="luma")
    builder.apply(lambda frame: resize(frame, 4, 3), inputs="input", outputs="small")
    builder.op("divideScalar", 255, inputs="input", outputs="unit")
    builder.apply(lambda frame: frame.convert("gray8"), inputs="input", outputs="gray")
    result = run(builder.output("luma").output("small").output("unit").output("gray"), frame)
    close(result["luma"][..., 0], data[:6])
    close(result["small"], resize(frame, 4, 3), 1e-4)
    close(result["unit"], frame.to_rgb(pt.float32) / 255)
    assert result["gray"].format == result.numpy("gray").format == "gray8"


ONNX = """<ir_version: 10, opset_import: ["": 18]>
model (float[n] a, float[n] b) => (float[n] sum, float[n] product) {
    sum = Add(a, b)
    product = Mul(a, b)
}"""


def test_a_tape_a_model_and_a_module_are_steps_of_one_tape(engine, tmp_path):
    total = pt.zeros(4)
    pt.jit(lambda x: total.assign(total + x)).tape(X).save(tmp_path / "total.tape")
    onnx.save(onnx.parser.parse_model(ONNX), tmp_path / "model.onnx")
    builder = StageBuilder("s").parameter("unused", 1.0).model(tmp_path / "total.tape", outputs="b")
    builder.model(tmp_path / "model.onnx", inputs=["input", "b"], outputs="product")
    builder.model(polytape_onnx.load(tmp_path / "model.onnx"), inputs=["product", "input"])
    pipeline = Pipeline("p", [builder.op("subtractScalar", 5).apply(nn.ReLU()).build()])
    for count in (1, 2):
        close(pipeline.run_once(X)["output"], np.maximum(count * X * X + X - 5, 0))
    assert pipeline.stats().recordings == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": ["b", "input"]}, "'b' would be matched with the model's 'a'"),
        ({"inputs": ["a", "b"], "outputs": ["product", "c"]}, "'product' would be matched with"),
        ({"inputs": ["a", "b"], "outputs": "prodcut"}, "did you mean 'product'"),
    ],
)
def test_a_models_inputs_and_outputs_are_not_mixed_up(reference, tmp_path, keys, message):
    onnx.save(onnx.parser.parse_model(ONNX), tmp_path / "model.onnx")
    builder = StageBuilder("s").model(tmp_path / "model.onnx", **keys)
    with pytest.raises(PortError, match=message):
        run(builder, dict.fromkeys(keys["inputs"], X))


def test_a_registered_tensor_op_gets_references(reference):
    @register_tensor_op("test_ramp")
    def ramp(x, slope, *, like, axis):
        return pt.broadcast_to(pt.sum(x * slope, axis=axis), like)

    builder = StageBuilder("s").parameter("slope", 2).parameter("axis", 0)
    builder.op("test_ramp", "param:slope", like="shape:input", axis="param:axis")
    assert as_lists(run(builder)) == {"output": [20] * 4}
    with pytest.raises(pt.ArgumentError, match="built in"):
        register_tensor_op("abs")(ramp)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda b: b.op("addscalar", 1), "did you mean 'addScalar'"),
        (lambda b: b.op("addScalar"), "invalid arguments for addScalar"),
        (lambda b: b.op("addScalar", "param:gain"), "no parameter 'gain'"),
        (lambda b: b.op("add", 1), "tensor:KEY"),
        (lambda b: b.input("a").op("abs", inputs="b"), "reads 'b'"),
        (lambda b: b.op("abs").output("a").output("b"), "writes 'a'"),
        (lambda b: b.parameter("a", 1).parameter("a", 2), "'a' twice"),
        (lambda b: b.apply(lambda x: None), "returned None"),
        (lambda b: b.cpu(lambda x: (x, x)), "2 results"),
        (lambda b: b.cpu(lambda x: "text"), "an array, a tensor or a Frame"),
        (lambda b: b.cpu(abs, executor="pool"), "one of inline, thread, process"),
        (lambda b: b.merge("weighted_average"), "takes weights"),
        (lambda b: b.split(["a", "b"]).merge("weighted_average", {"c": 1}), "weight 'c'"),
        (lambda b: b.split(["a", "b"]).merge(outputs=()), "a merge has one output"),
        (lambda b: b.split(["a", "b"], sizes=[-1, 5]), "at least 0, not -1"),
        (lambda b: b.op("sum", axes=0), "'axes'"),
        (lambda b: b.op("fft", isRealInput="true"), "true or false"),
        (lambda b: b.parameter("tau", 0.5).expression("x * tau"), "'tau' is a reserved name"),
        (lambda b: b.model(abs), "pass a module or a function to apply"),
        (lambda b: b.split(["a", "b", "c"]), "axis size 4"),
    ],
)
def test_invalid_use_gives_a_clear_error(reference, make, message):
    with pytest.raises(pt.PolytapeError, match=message):
        run(make(StageBuilder("s")))


@pytest.mark.parametrize("keep", [None, ()])
def test_random_stages_match_numpy(reference, keep):
    """A tape must never drop a value that a later step reads."""
    rng = random.Random(0)
    for _ in range(150):
        pool, last, stages = {"input": X}, X, []
        for number in range(rng.randint(1, 4)):
            builder, held = StageBuilder(f"s{number}").input(), {"input": last}
            for name in [name for name in pool if name != "input" and rng.random() < 0.5]:
                builder.input(name)
                held[name] = pool[name]
            unread = set()
            for _ in range(rng.randint(1, 5)):
                a, b, key = rng.choice([*held]), rng.choice([*held]), rng.choice(["input", *"abc"])
                if key in unread - {a, b}:
                    a = key
                unread = unread - {a, b} | {key}
                step = rng.choice([builder.apply, builder.apply, builder.cpu])
                step(lambda x, y: x * 2 - y + 1, inputs=[a, b], outputs=key)
                held[key] = held[a] * 2 - held[b] + 1
            name, other = f"out{number}", rng.choice([*held])
            builder.op("addScalar", 0, inputs=other, outputs=name).output(name)
            rest = sorted(unread - {key})
            builder.apply(lambda x, *rest: x + 0, inputs=[key, *rest], outputs="output").output()
            pool[name], last = held[other], held[key]
            stages.append(builder.build())
        found = Pipeline("p", stages, keep=keep).run_once(X)
        assert as_lists(found) == {name: pool[name].tolist(), "output": last.tolist()}
