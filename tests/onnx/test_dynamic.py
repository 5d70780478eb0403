import numpy as np
import pytest

import polytape as pt
import polytape_onnx
from tests.onnx.support import parse
from tests.support import close, normal

IMAGE_OPS = [
    'Conv<strides = [2, 2], auto_pad = "SAME_UPPER">(x, w)',
    "ConvTranspose<strides = [2, 2], pads = [1, 1, 0, 0]>(x, w)",
    "MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(x)",
    "AveragePool<kernel_shape = [3, 2], strides = [2, 2], pads = [1, 1, 1, 0]>(x)",
    'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "floor">(x, , twice)',
    'Resize<mode = "linear">(x, , uneven)',
    'Resize<mode = "cubic">(x, , , sizes)',
    "Resize(x, , , sizes)",
]
CONSTANTS = {
    "w": normal(2, 2, 3, 3),
    "twice": np.float32([1, 1, 2, 2]),
    "uneven": np.float32([1, 1, 1.5, 0.75]),
    "sizes": np.array([1, 2, 7, 10]),
}


def loaded_tape(text, *examples, **constants):
    model = polytape_onnx.load(parse(text, 19, **constants))
    tape = model.tape(dict(zip(model.inputs, examples, strict=True)))
    return pt.current_engine().compile(tape.to_bytes())


@pytest.mark.parametrize("node", IMAGE_OPS)
def test_a_tape_of_an_image_op_serves_all_heights_and_widths(reference, node):
    text = "g (float[1, 2, {}, {}] x) => (y) {{ y = " + node + " }}"
    program = loaded_tape(text.format("height", "width"), normal(1, 2, 9, 12), **CONSTANTS)
    for sides in ((9, 12), (8, 5), (7, 10), (4, 4), (21, 16)):
        x, static = (
            normal(1, 2, *sides),
            polytape_onnx.load(parse(text.format(*sides), 19, **CONSTANTS)),
        )
        close(program(x)["y"], static(x=x)["y"])


def test_one_compilation_serves_a_named_size(gpu):
    text = """g (float[batch, length, 4] x) => (y) {
        shape = Shape(x)
        one = Constant<value_int = 1>()
        length = Gather(shape, one)
        positions = Range(one, length, one)
        real = Cast<to = 1>(positions)
        total = ReduceSum<keepdims = 0>(real)
        y = Mul(x, total)
    }"""
    model, before = polytape_onnx.load(parse(text)), gpu.compilations
    for batch, length in ((2, 5), (3, 3), (1, 40), (4, 2)):
        x = normal(batch, length, 4)
        close(model(x=x)["y"], x * sum(range(length)))
    assert gpu.compilations - before == 1


def test_sizes_of_one_name_that_disagree_are_reported_by_it(reference):
    text = "g (float[n] a, float[n] b) => (y) { y = Add(a, b) }"
    model, program = polytape_onnx.load(parse(text)), loaded_tape(text, normal(2), normal(2))
    for call in (program, lambda a, b: model(a=a, b=b)):
        with pytest.raises(pt.ShapeError, match="the dimension 'n' is 2 in"):
            call(normal(2), normal(3))


def test_an_if_on_data_takes_either_branch_on_one_tape(engine):
    text = """g (float[n] x) => (y) {
        total = ReduceSum<keepdims = 0>(x)
        c = Cast<to = 9>(total)
        y = If(c) <
            then_branch = a () => (z) { z = Div(x, total) },
            else_branch = b () => (z) { z = Neg(x) }
        >
    }"""
    program = loaded_tape(text, normal(3))
    assert program(np.float32([1, 3]))["y"].tolist() == [0.25, 0.75]
    assert program(np.float32([1, -2, 1]))["y"].tolist() == [-1, 2, -1]


def test_a_loop_stops_by_its_condition_or_its_count(engine):
    text = """g (float[1] x, int64 most) => (y, all) {
        yes = Constant<value = bool {1}>()
        y, all = Loop(most, yes, x) <body = b (i, go, v) => (more, w, seen) {
            w = Add(v, v)
            hundred = Constant<value_float = 100.0>()
            largest = ReduceMax<keepdims = 0>(w)
            more = Less(largest, hundred)
            seen = Identity(v)
        }>
    }"""
    program = loaded_tape(text, np.float32([1]), np.int64(3))
    for x, most, seen in ((1, 3, [1, 2, 4]), (20, 50, [20, 40, 80]), (60, 9, [60])):
        y, stacked = program(np.float32([x]), np.int64(most)).values()
        assert (y.tolist(), stacked[:, 0].tolist()) == ([2 * seen[-1]], seen)


def test_a_loop_whose_shapes_grow_is_unrolled(reference):
    text = """g (float[1] x, int64 count) => (y) {
        y = Loop(count, , x) <body = b (int64 i, bool go, float[n] v) => (bool more, float[m] w) {
            more = Identity(go)
            w = Concat<axis = 0>(v, x)
        }>
    }"""
    model = polytape_onnx.load(parse(text))
    assert [model(x=[7], count=n)["y"].tolist() for n in (2, 0, 1)] == [[7] * 3, [7], [7] * 2]


def test_a_scan_and_a_recurrent_layer_take_any_length(engine):
    text = """g (float[steps, 1, 2] x) => (sums, y) {
        last, sums = Scan<num_scan_inputs = 1, body = b (a, row) => (c, d) {
            c = Add(a, row)
            d = Identity(c)
        }>(zero, x)
        y = RNN<hidden_size = 2>(x, w, w)
    }"""
    w = normal(1, 2, 2)
    program = loaded_tape(text, normal(3, 1, 2), zero=np.zeros((1, 2), np.float32), w=w)
    for steps in (3, 1, 12):
        x, h = normal(steps, 1, 2), np.zeros((1, 2))
        sums, y = program(x).values()
        close(sums, x.cumsum(0))
        close(y[:, 0], [h := np.tanh((row + h) @ w[0].T) for row in x], 1e-4)


def test_nonzero_gives_a_size_that_later_nodes_use(engine):
    text = "g (float[n] x) => (y, size) { y = NonZero(x)\nsize = Size(y) }"
    program = loaded_tape(text, normal(3))
    for x in ([0, 1, 0, 2], [0, 0], [5]):
        y, size = program(np.float32(x)).values()
        assert (y.tolist(), size.item()) == ([np.flatnonzero(x).tolist()], np.count_nonzero(x))
