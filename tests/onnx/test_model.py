import gc
import pickle

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

import polytape as pt
import polytape_onnx
from polytape_onnx._record import record
from tests.onnx.support import node_tests, parse
from tests.support import close, normal

# As exporters write it: the sizes of the reshape come from the input's shape.
HEADS = """
heads (float[batch, length, 8] x) => (float[batch, 2, length, 4] y) {
    zero = Constant<value_ints = [0]>()
    two = Constant<value_ints = [2]>()
    rest = Constant<value_ints = [2, -1]>()
    sizes = Shape(x)
    lead = Slice(sizes, zero, two)
    shape = Concat<axis = 0>(lead, rest)
    product = MatMul(x, weight)
    apart = Reshape(product, shape)
    y = Transpose<perm = [0, 2, 1, 3]>(apart)
}"""
RESHAPE = "g (float[6] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }"
WEIGHT = normal(8, 8)


def heads(**options):
    return polytape_onnx.load(parse(HEADS, weight=WEIGHT), **options)


def ops_of(tape):
    return [command.op.name for command in tape.graph.commands]


def test_a_model_is_recorded_for_each_shape(engine):
    model = heads()
    for shape in ((1, 3, 8), (2, 5, 8), (1, 3, 8)):
        x = normal(*shape)
        expected = (x @ WEIGHT).reshape(*shape[:2], 2, 4).transpose(0, 2, 1, 3)
        close(model({"x": pt.asarray(x)})["y"], expected)
        close(model(x=x)["y"], expected)


def test_a_model_is_unpickled_onto_the_current_engine_with_its_weights(engine):
    with pt.Engine("reference") as first:
        model = heads(device=first)
        expected, pickled = model(x=normal(2, 3, 8))["y"].numpy(), pickle.dumps(model)
    twin = pickle.loads(pickled)
    assert twin.engine is engine and twin.inputs == model.inputs
    close(twin(x=normal(2, 3, 8))["y"], expected)


@pytest.mark.parametrize(
    "name", ["if", "reduce_l2_keep_dims_example", "mvn", "gru_defaults", "abs"]
)
def test_every_kind_of_node_is_pickled(name, reference):
    case = node_tests()[f"test_{name}"]
    model = pickle.loads(pickle.dumps(polytape_onnx.load(case.model)))
    inputs, expected = case.data_sets[0]
    close(*model(dict(zip(model.inputs, inputs, strict=True))).values(), *expected, 1e-4)


def test_shape_arithmetic_is_folded_and_names_stay(reference):
    tape = heads().tape(x=normal(2, 3, 8))
    assert set(ops_of(tape)) - {"size_guard"} == {"reshape", "matmul", "permute_dims"}
    assert tape.arguments == ("x",) and [state.name for state in tape.state] == ["weight"]
    assert list(reference.run(tape.to_bytes(), normal(2, 3, 8))) == ["y"]


def test_weights_are_shared_and_one_recording_serves_all_sizes(reference, monkeypatch):
    weight = normal(512, 512)
    text = "g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, weight) }"
    model = polytape_onnx.load(parse(text, weight=weight))
    for rows in range(1, 9):
        model(x=normal(rows, 512))
    gc.collect()
    assert weight.nbytes <= reference.memory().live_bytes < 1.1 * weight.nbytes
    recordings = []

    def counted_record(*args):
        recordings.append(None)
        return record(*args)

    monkeypatch.setattr("polytape_onnx._model.record", counted_record)
    assert [model(x=normal(rows, 512))["y"].shape[0] for rows in (40, 0, 1)] == [40, 0, 1]
    assert not recordings
    del model
    gc.collect()
    assert reference.memory().live_bytes == 0


def test_an_input_that_sets_a_shape_selects_the_recording(engine):
    model, x = polytape_onnx.load(parse(RESHAPE)), normal(6)
    assert model.fixed_inputs == ("shape",)
    for shape in ([2, 3], np.array([3, 2]), pt.asarray(np.array([6, 1])), (2, 3)):
        close(model(x=x, shape=shape)["y"], x.reshape(np.asarray(shape)))
    assert model.tape(shape=[2, 3]).arguments == ("x",)


def test_inputs_can_have_any_memory_layout(engine):
    text = """g (float[2, 3] x, float gain, int64[2] shape) => (float[a, b] y) {
        scaled = Mul(x, gain)
        y = Reshape(scaled, shape)
    }"""
    model, x = polytape_onnx.load(parse(text)), normal(2, 3)
    for form in (
        lambda a: np.array(a, order="F"),
        lambda a: np.stack([a, a], -1)[..., 0],
        lambda a: np.flip(np.flip(a).copy()),
        lambda a: a.astype(a.dtype.newbyteorder(">")),
        lambda a: np.broadcast_to(a, a.shape),  # Read-only.
        lambda a: a.tolist(),
    ):
        given = {"x": x, "gain": np.array(2, np.float32), "shape": np.array([3, 2])}
        close(model({name: form(a) for name, a in given.items()})["y"], 2 * x.reshape(3, 2))


def test_indices_stay_run_time_inputs(reference):
    text = "g (int64[2] at) => (float[2, 8] y) { y = Gather(table, at) }"
    model = polytape_onnx.load(parse(text, table=WEIGHT))
    program = reference.compile(model.tape())
    assert not model.fixed_inputs
    close(program([1, -1])["y"], WEIGHT[[1, -1]])
    with pytest.raises(pt.IndexingError, match="Gather 'y'"):
        program([0, 8])["y"].numpy()


def test_a_shape_can_come_from_weights_and_large_constants(reference):
    text = """g (float[n] x) => (float[a, b] y) {
        count = Constant<value_ints = [3000]>()
        ones = ConstantOfShape<value = float[1] {1}>(count)
        total = ReduceSum(ones)
        real = Div(total, divisors)
        shape = Cast<to = 7>(real)
        y = Reshape(x, shape)
    }"""
    model = polytape_onnx.load(parse(text, divisors=np.array([1500, 1000], np.float32)))
    assert model(x=normal(6))["y"].shape == (2, 3)
    assert ops_of(model.tape(x=normal(6))) == ["reshape"]


def test_a_large_constant_is_recorded_instead_of_folded(reference):
    text = """g () => (float[1000, 1000] y) {
        shape = Constant<value_ints = [1000, 1000]>()
        y = ConstantOfShape<value = float[1] {2}>(shape)
    }"""
    assert len(polytape_onnx.load(parse(text)).tape().to_bytes()) < 1000


def test_if_takes_the_branch_that_is_known(engine):
    text = """g (bool flip, float[n] x) => (float[n] y) {
        y = If(flip) <
            then_branch = a () => (float[n] z) { z = Neg(x) },
            else_branch = b () => (float[n] z) <float[2] gain = {2, 3}> { z = Mul(x, gain) }
        >
    }"""
    model = polytape_onnx.load(parse(text))
    assert model.fixed_inputs == ("flip",)
    assert model(flip=True, x=[1, 2])["y"].tolist() == [-1, -2]
    assert model(flip=False, x=[1, 2])["y"].tolist() == [2, 6]


def test_functions_take_attributes_defaults_and_omitted_inputs(reference):
    text = """g (float[6] x, int64[2] shape) => (float[a, b] y, float[a, b] z) {
        y = local.Outer<slope = 0.5>(x, shape)
        z = local.Outer(x, shape)
    }
    <domain: "local", opset_import: ["": 18, "local": 1]>
    Outer <slope: float = 0.25> (a, sizes) => (b) {
        leaky = local.Inner<alpha: float = @slope>(a)
        b = Reshape(leaky, sizes)
    }
    <domain: "local", opset_import: ["": 18]>
    Inner <alpha, unset> (a, low) => (b) {
        held = Clip(a, low)
        once = LeakyRelu<alpha: float = @alpha>(held)
        b = LeakyRelu<alpha: float = @unset>(once)
    }"""
    model = polytape_onnx.load(parse(text))
    found = model(x=[-400.0] * 6, shape=[3, 2])
    assert model.fixed_inputs == ("shape",)
    close(found["y"], np.full((3, 2), -2))
    close(found["z"], np.full((3, 2), -1))


def test_an_initializer_that_is_an_input_is_its_default(reference):
    text = "g (float[2] x, float[2] bias) => (float[2] y) { y = Add(x, bias) }"
    model = polytape_onnx.load(parse(text, bias=np.ones(2, np.float32)))
    assert list(model.inputs) == ["x"] and model(x=[1, 2])["y"].tolist() == [2, 3]
    assert model(bias=[5, 5], x=[1, 2])["y"].tolist() == [6, 7]


def test_outputs_can_be_inputs_weights_and_shapes(engine):
    text = "g (float[2] self) => (float[2] self, float[2] w, int64[1] n) { n = Shape(self) }"
    model = polytape_onnx.load(parse(text, w=np.ones(2, np.float32)))
    model(self=[0, 0])["w"].assign(7)
    found = {name: x.tolist() for name, x in model(self=[3, 4]).items()}
    assert found == {"self": [3, 4], "w": [1, 1], "n": [2]}


def test_sequences_pass_between_nodes(reference):
    text = """g (float[5, 2] x) => (float[a, b] y) {
        two = Constant<value_int = 2>()
        first = Constant<value_int = 0>()
        parts = SplitToSequence(x, two)
        head = SequenceAt(parts, first)
        rest = SequenceErase(parts, first)
        turned = SequenceInsert(rest, head)
        y = ConcatFromSequence<axis = 0>(turned)
    }"""
    close(polytape_onnx.load(parse(text))(x=normal(5, 2))["y"], np.roll(normal(5, 2), -2, 0))


def test_a_shape_can_come_from_a_sequence_without_fixing_its_data(reference):
    text = """g (float[n, 300] x) => (float[a, b] y) {
        rows = SplitToSequence(x)
        count = SequenceLength(rows)
        rest = Constant<value_int = -1>()
        sizes = SequenceConstruct(rest, count)
        shape = ConcatFromSequence<axis = 0, new_axis = 1>(sizes)
        y = Reshape(x, shape)
    }"""
    model = polytape_onnx.load(parse(text))
    assert not model.fixed_inputs and model(x=normal(2, 300))["y"].shape == (300, 2)


def test_a_model_can_be_part_of_a_jit_function_and_ignores_autocast(engine):
    model, x = heads(), normal(1, 3, 8)
    expected = model(x=x)["y"].numpy()
    close(pt.jit(lambda x: model(x=x * 2)["y"] / 2)(x), expected)
    with pt.autocast():
        close(model(x=x)["y"], expected)


def test_under_jit_a_fixed_input_is_host_data(reference):
    model = polytape_onnx.load(parse(RESHAPE))
    run = pt.jit(lambda x, shape: model(x=x, shape=shape))
    assert [y.shape for y in run(normal(6), (2, 3)).values()] == [(2, 3)]
    with pytest.raises(pt.RecordingError, match="needs the value of the input 'shape'"):
        run(normal(6), np.array([2, 3]))


def test_a_model_keeps_its_device(reference):
    model = heads(device="reference")
    assert model.engine is not reference and model(x=normal(1, 1, 8))["y"].device is model.engine
    assert heads().engine is reference and "x: float32[batch, length, 8]" in repr(model)


def test_a_small_cnn_and_transformer_block_match_onnxs_own_evaluator(engine):
    text = """g (float[n, 3, 9, 9] x, bool[n, 1, 4, 4] mask) => (float[n, 5] y) {
        a = Conv<strides = [2, 2], pads = [1, 0, 0, 1]>(x, kernel, bias)
        b = BatchNormalization(a, gain, bias, bias, gain)
        c = Relu(b)
        d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(c)
        shape = Constant<value_ints = [0, 8, -1]>()
        e = Reshape(d, shape)
        f = Transpose<perm = [0, 2, 1]>(e)
        g = LayerNormalization(f, gain, bias)
        h = Attention<q_num_heads = 2, kv_num_heads = 2>(g, g, g, mask)
        i = Gelu(h)
        first = Constant<value_int = 0>()
        j = Gather<axis = 1>(i, first)
        y = Gemm<transB = 1>(j, head)
    }"""
    weights = {"kernel": normal(8, 3, 3, 3), "bias": normal(8), "head": normal(5, 8)}
    proto = parse(text, 23, gain=abs(normal(8, seed=1)) + 1, **weights)
    feeds = {"x": normal(2, 3, 9, 9), "mask": normal(2, 1, 4, 4) > -1}
    model = polytape_onnx.load(proto)
    close(model(feeds)["y"], ReferenceEvaluator(proto).run(None, feeds)[0], 1e-4)
    assert {"convolution", "max_pool", "layer_norm", "attention", "gelu"} <= {
        *ops_of(model.tape(feeds))
    }


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, pt.ArgumentError, r"input 'x' is missing.*x: float32\[batch, length, 8\]"),
        ({"x": normal(1, 2, 8), "z": 1}, pt.ArgumentError, "no input 'z'"),
        ({"x": normal(1, 2, 7)}, pt.ShapeError, r"'x' must be .* but got float32\[1, 2, 7\]"),
        ({"x": normal(2, 8)}, pt.ShapeError, r"got float32\[2, 8\]"),
        ({"x": np.zeros((1, 2, 8))}, pt.DTypeError, "got float64"),
        ({"x": [[1.0], [1.0, 2.0]]}, pt.DTypeError, "the input 'x'"),
        (normal(1, 2, 8), pt.ArgumentError, "by name"),
    ],
)
def test_an_invalid_input_raises_a_clear_error(reference, inputs, error, message):
    with pytest.raises(error, match=message):
        heads()(inputs)


def test_a_tape_needs_dynamic_shapes_and_fixed_inputs(reference):
    with pytest.raises(pt.TapeError, match=r"the shape of 'x' \(float32\[batch, length, 8\]\)"):
        heads().tape()
    with pytest.raises(pt.TapeError, match="the value of 'shape'"):
        polytape_onnx.load(parse(RESHAPE)).tape()


def test_a_recording_error_names_the_node_and_leaves_the_model_usable(reference):
    model = polytape_onnx.load(parse(RESHAPE))
    with pytest.raises(pt.ShapeError, match="Reshape 'y'"):
        model(x=normal(6), shape=[4, 2])
    assert model(x=normal(6), shape=[3, 2])["y"].shape == (3, 2)


def test_one_error_lists_everything_unsupported_before_any_upload(reference):
    text = """g (float[4] x, bool c, string[1] s) => (float[n] y) {
        a = Det(x)
        b = com.example.Special(x)
        d = local.Wrapper(x)
        e = Cast<to = 17>(x)
        f = ScatterND<reduction = "mul">(x, x, x)
        h = GRU<clip = 1.0>(x, x, x)
        y = If(c) <
            then_branch = a () => (float[n] z) { z = Unique(x) },
            else_branch = b () => (float[n] z) { z = Mul(x, weight) }
        >
    }
    <domain: "local", opset_import: ["": 18]>
    Wrapper (a) => (b) { b = Compress(a, a) }"""
    with pytest.raises(pt.UnsupportedError) as raised:
        polytape_onnx.load(parse(text, weight=normal(4)))
    assert str(raised.value).partition("not supported: ")[2].split("; ") == [
        "Cast with the dtype float8e4m3fn",
        "Compress",
        "Det",
        "GRU with the attribute clip",
        "ScatterND with reduction='mul'",
        "Unique",
        "com.example.Special",
        "the dtype string",
    ]
    assert reference.memory().peak_bytes == 0


def test_an_opset_out_of_range_is_refused_unless_the_op_has_not_changed(reference):
    text = "g (float[2] x) => (float[2] y) {{ y = {}(x) }}"
    assert polytape_onnx.load(parse(text.format("Relu"), 7))(x=[-1, 1])["y"].tolist() == [0, 1]
    for op, opset, message in (
        ("Softmax", 9, "Softmax of opset 9"),
        ("Relu", 99, "opset 99"),
        ("Gelu", 13, "Gelu in opset 13"),
    ):
        with pytest.raises(pt.UnsupportedError, match=message):
            polytape_onnx.load(parse(text.format(op), opset))


def test_a_shape_can_depend_on_the_data_of_a_large_input(reference):
    text = """g (int64[n] x) => (float[m] y) {
        size = ReduceMax(x)
        y = ConstantOfShape(size)
    }"""
    model = polytape_onnx.load(parse(text))
    assert model(x=[1, 3])["y"].shape == (3,)
    for largest in (7, 0, 2):
        assert model(x=np.arange(1000) % (largest + 1))["y"].shape == (largest,)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(absent)", "no earlier node produces its input 'absent'"),
        ("z = Relu(x)", "no node produces the output 'y'"),
        ("y = Relu(x)\ny = Neg(x)", "redefines 'y'"),
        ("y = Relu(x, x)", "cannot have 2 inputs"),
        ("y = Relu<alpha = 1.0>(x)", "no attribute alpha"),
        ("y = Softmax<axis = 1.0>(x)", "no attribute axis of the given type"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        ("y = Cast<to = 7>(x)", "'y' is declared float32"),
        ("n = Shape(x)\ny = Add(x, n)", "Add 'y'.* float32 and int64"),
        ("y = DepthToSpace<blocksize = 2>(x)", r"DepthToSpace 'y'.*float32\[2\]"),
        ('y = local.F(x) }\n<domain: "local">\nF (a) => (b) { b = local.F(a)', "calls itself"),
    ],
)
def test_an_inconsistent_model_raises_a_clear_error(reference, body, message):
    proto = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}")
    with pytest.raises((polytape_onnx.ModelError, pt.DTypeError), match=message):
        polytape_onnx.load(proto)(x=[1, 2])


def test_bfloat16_weights_and_constant_nodes_are_state(reference):
    proto = parse("g (bfloat16[3] x) => (bfloat16[3] y) { y = Mul(x, gain) }")
    gain = numpy_helper.from_array(np.array([1, 2, 3], pt.bfloat16))
    proto.graph.node.insert(0, onnx.helper.make_node("Constant", [], ["gain"], value=gain))
    model = polytape_onnx.load(proto.SerializeToString())
    assert model(x=[2, 2, 2])["y"].tolist() == [2, 4, 6]
    assert [state.name for state in model.tape().state] == ["gain"]


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("float16", [70000]),
        ("float", [1e39]),
        ("int32", [np.array(2**40)]),
        ("uint8", [np.int8(-1)]),
    ],
)
def test_numbers_out_of_an_inputs_range_are_rejected(kind, given, reference):
    model = polytape_onnx.load(parse(f"g ({kind}[1] x) => (y) {{ y = Identity(x) }}"))
    with pytest.raises(pt.DTypeError, match="out of bounds"):
        model(x=given)
