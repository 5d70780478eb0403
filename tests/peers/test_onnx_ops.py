"""Compares single nodes with onnxruntime, for the cases that ONNX's node tests do not cover.

Each maker builds a random node, in one of the opsets that changed the meaning of some op.
"""

import numpy as np
import onnxruntime
import pytest

import polytape as pt
import polytape_onnx
from tests.onnx.support import one_node

OPSETS = (11, 12, 13, 14, 17, 18, 19, 21, 23)
MAKERS = {}
FAR = 2**63 - 1


def maker(function):
    MAKERS[function.__name__] = function
    return function


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.opset = self.pick(*OPSETS)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def shape(self, least=1, most=4, empty=True):
        sizes = self.numbers(1, 4, self.number(least, most))
        return tuple(0 if empty and self.rng.random() < 0.06 else size for size in sizes)

    def array(self, shape, dtype="float32"):
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        if "int" in dtype:
            return np.asarray(self.rng.integers(0 if "u" in dtype else -9, 10, shape), dtype)
        return np.asarray(self.rng.standard_normal(shape), dtype)

    def axis(self, rank):
        return self.number(-rank, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.number(1, rank)]
        return [int(axis) - rank * self.pick(0, 1) for axis in chosen]

    def narrower(self, shape):
        return tuple(self.pick(n, n, 1) for n in shape[self.number(0, len(shape)) :])

    def either(self, since, name, value):
        """The inputs and attributes for what became an input in an opset."""
        if value is None:
            return [], {}
        return ([ints(value)], {}) if self.opset >= since else ([], {name: value})

    def windows(self, rank, dilated=True):
        sizes = self.numbers(1, 3, rank)
        found = {"kernel_shape": sizes, "strides": self.numbers(1, 3, rank)}
        if self.pick(0, 0, 1):
            return found | {"auto_pad": self.pick("VALID", "SAME_UPPER", "SAME_LOWER")}
        found["pads"] = [self.number(0, size - 1) for size in sizes * 2]
        return found | ({"dilations": self.numbers(1, 2, rank)} if dilated else {})


def ints(values):
    return np.array(values, np.int64)


@maker
def arithmetic(d):
    op = d.pick("Add", "Sub", "Mul", "Div", "Div", "Mod", "Mod", "Max", "Min", "Less", "Equal")
    shape, dtype = d.shape(0), d.pick("float32", "int32", "int64", "int8", "uint8")
    a, b = d.array(shape, dtype), d.array(d.narrower(shape), dtype)
    options = {"fmod": 1 if dtype == "float32" else d.pick(0, 1)} if op == "Mod" else {}
    return op, [a, np.where(b == 0, 3, b).astype(dtype)], options


@maker
def power(d):
    x = abs(d.array(d.shape(0), d.pick("float32", "int32", "int64"))) + 1
    y = abs(d.array(d.narrower(x.shape), d.pick("float32", "int32", "int64")))
    return "Pow", [x, d.pick(y, y.round())], {}


@maker
def activations(d):
    op, options = d.pick(
        *((name, {}) for name in ("Relu", "Softplus", "Softsign", "HardSwish", "Mish", "Round")),
        *((name, {}) for name in ("Sigmoid", "Selu", "Gelu", "Erf", "Sign", "Reciprocal")),
        *((name, {"alpha": 0.5}) for name in ("Elu", "Celu", "LeakyRelu", "ThresholdedRelu")),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Shrink", {"bias": 0.2, "lambd": 1.0}),
        ("Cast", {"to": d.pick(3, 6, 7, 9, 10)}),
    )
    return op, [(d.array(d.shape(0)) * 6).round() / 2], options


@maker
def softmax(d):
    x = d.array(d.shape())
    options = d.pick({}, {"axis": d.axis(x.ndim)})
    return d.pick("Softmax", "LogSoftmax", "Hardmax"), [x.round()], options


@maker
def clip(d):
    dtype = d.pick("float32", "int32", "int64")
    bounds = [d.pick(None, d.array((), dtype)) for _ in range(2)]
    return "Clip", [d.array(d.shape(0), dtype), *bounds], {}


@maker
def reductions(d):
    name = d.pick("Sum", "Mean", "Prod", "Max", "Min", "SumSquare", "L1", "L2", "LogSumExp")
    dtype = "float32" if name in ("Prod", "LogSumExp") else d.pick("float32", "int32", "int64")
    x, since = d.array(d.shape(empty=False), dtype), 13 if name == "Sum" else 18
    inputs, options = d.either(since, "axes", d.pick(None, d.axes(x.ndim), d.axes(x.ndim)))
    if d.opset >= since:
        options["noop_with_empty_axes"] = d.pick(0, 1)
    return f"Reduce{name}", [x, *inputs], {"keepdims": d.pick(0, 1), **options}


@maker
def ranking(d):
    x = d.array(d.shape(empty=False), d.pick("float32", "int32")).round()
    axis = d.axis(x.ndim)
    if d.pick(0, 1):
        options = {"axis": axis, "largest": d.pick(0, 1), "outputs": 2}
        return "TopK", [x, ints([d.number(0, x.shape[axis])])], options
    last = {"select_last_index": d.pick(0, 1)} if d.opset > 11 else {}
    return d.pick("ArgMax", "ArgMin"), [x], {"axis": axis, "keepdims": d.pick(0, 1), **last}


@maker
def running_sum(d):
    x = d.array(d.shape(), d.pick("float32", "int64"))
    options = {"exclusive": d.pick(0, 1), "reverse": d.pick(0, 1)}
    return "CumSum", [x, ints(d.axis(x.ndim))], options


@maker
def slices(d):
    x = d.array(d.shape())
    axes = d.axes(x.ndim)
    steps = [d.pick(1, 1, 2, -1, -2, 7) for _ in axes]
    starts = [d.pick(d.number(-6, 6), d.number(-2, 2), FAR, -FAR) for _ in axes]
    ends = [d.pick(d.number(-6, 6), FAR if step > 0 else -FAR - 1) for step in steps]
    return "Slice", [x, *map(ints, (starts, ends, axes, steps))], {}


@maker
def pads(d):
    mode = d.pick("constant", "reflect", "edge", *["wrap"] * (d.opset >= 19))
    x = d.array(d.shape() if mode == "constant" else d.numbers(4, 6, 2), d.pick("float32", "int32"))
    axes = d.axes(x.ndim) if d.opset >= 18 and d.pick(0, 1) else None
    widths = ints(d.numbers(-1, 2, 2 * len(axes or x.shape)))
    value = d.pick(None, d.array((), x.dtype.name))
    return "Pad", [x, widths, value, *([ints(axes)] if axes else [])], {"mode": mode}


@maker
def reshapes(d):
    x = d.array(d.shape(), d.pick("float32", "bool", "int64"))
    ones = [axis - x.ndim * d.pick(0, 1) for axis, size in enumerate(x.shape) if size == 1]
    squeezed, options = d.either(13, "axes", d.pick(None, ones[:1] or None))
    new, more = d.either(13, "axes", d.axes(x.ndim + 1)[:2])
    return d.pick(
        ("Squeeze", [x, *squeezed], options),
        ("Unsqueeze", [x, *new], more),
        ("Flatten", [x], {"axis": d.number(-x.ndim, x.ndim)}),
        ("Reshape", [x, ints([0, -1])], {}),
        ("Transpose", [x], d.pick({}, {"perm": d.rng.permutation(x.ndim).tolist()})),
        ("Expand", [x, ints([2, *(3 if n == 1 else d.pick(1, n) for n in x.shape)])], {}),
        ("Tile", [x, ints(d.numbers(0, 3, x.ndim))], {}),
        ("Concat", [x, x], {"axis": d.axis(x.ndim)}),
        ("Shape", [x], {"start": d.number(-6, 6), "end": d.number(-6, 6)} if d.opset > 14 else {}),
        ("Trilu", [x, ints(d.number(-5, 5))], {"upper": d.pick(0, 1)}),
    )


@maker
def splits(d):
    sizes, axis = d.numbers(0, 3, d.number(1, 3)), d.pick(-1, 1)
    inputs, options = d.either(13, "split", d.pick(None, sizes))
    if d.opset >= 18 and not inputs:
        options["num_outputs"] = len(sizes)
    return (
        "Split",
        [d.array((2, sum(sizes))), *inputs],
        {"axis": axis, "outputs": len(sizes), **options},
    )


@maker
def gathers(d):
    x = d.array(d.shape(empty=False), d.pick("float32", "int64", "bool"))
    axis = d.axis(x.ndim)
    size = x.shape[axis]
    inner = [d.number(1, 5 if a == axis % x.ndim else n) for a, n in enumerate(x.shape)]
    batch = d.number(0, x.ndim - 1) if d.opset > 11 else 0
    named = x.shape[batch : d.number(batch + 1, x.ndim)]
    tuples = np.stack([d.rng.integers(-n, n, (*x.shape[:batch], 3)) for n in named], -1)
    return d.pick(
        ("Gather", [x, d.rng.integers(-size, size, d.shape(0, 2))], {"axis": axis}),
        ("GatherElements", [x, d.rng.integers(-size, size, inner)], {"axis": axis}),
        ("GatherND", [x, tuples], {"batch_dims": batch} if batch else {}),
    )


@maker
def scatters(d):
    x = d.array(d.shape(empty=False), dtype := d.pick("float32", "int32"))
    options = {"reduction": d.pick("none", "add", "max", "min")} if d.opset >= 18 else {}
    axis, repeats = d.axis(x.ndim), options.get("reduction", "none") != "none"
    if d.pick(0, 1):
        count = 5 if repeats else 1
        inner = [count if a == axis % x.ndim else d.number(1, n) for a, n in enumerate(x.shape)]
        indices = d.rng.integers(-x.shape[axis], x.shape[axis], inner)
        return "ScatterElements", [x, indices, d.array(inner, dtype)], {"axis": axis, **options}
    named, count = x.shape[: d.number(1, x.ndim)], 4 if repeats else 1
    tuples = np.stack([d.rng.integers(-n, n, count) for n in named], -1)
    return "ScatterND", [x, tuples, d.array((count, *x.shape[len(named) :]), dtype)], options


@maker
def creation(d):
    dtype, indices = d.pick("float32", "int64", "int32"), d.array(d.shape(0, 2), "int64")
    start, limit, delta = *d.numbers(-9, 9, 2), d.pick(1, 2, -1, -3)
    return d.pick(
        ("Range", [np.array(n, dtype) for n in (start, limit, delta)], {}),
        ("OneHot", [indices, ints(5), d.array(2)], {"axis": d.axis(indices.ndim + 1)}),
        ("EyeLike", [d.array(d.shape(2, 2), dtype)], {"k": d.number(-5, 5)}),
        ("ConstantOfShape", [ints(d.shape(0))], {}),
    )


@maker
def products(d):
    (m, k, n), flips = d.shape(3, 3), d.numbers(0, 1, 2)
    a, b = d.array((m, k)[:: 1 - 2 * flips[0]]), d.array((k, n)[:: 1 - 2 * flips[1]])
    options = {"transA": flips[0], "transB": flips[1], "alpha": 0.5, "beta": d.pick(0.0, 1.0, 2.0)}
    batch, dtype = d.shape(0, 2), d.pick("float32", "int32")
    left, right = d.pick((k,), (*batch, m, k)), d.pick((k,), (*d.narrower(batch), k, n))
    equation = d.pick("bij, bjk -> bki", "...ij,...jk", "aij,ajk->")
    return d.pick(
        ("Gemm", [a, b, d.pick(None, d.array(d.narrower((m, n))))], options),
        ("MatMul", [d.array(left, dtype), d.array(right, dtype)], {}),
        ("Einsum", [d.array((2, m, k)), d.array((2, k, n))], {"equation": equation}),
    )


@maker
def convolutions(d):
    rank, groups = d.number(1, 3), d.number(1, 2)
    options = d.windows(rank) | {"group": groups}
    x = d.array((d.pick(1, 2), 2 * groups, *d.numbers(5, 7, rank)))
    weight = d.array((3 * groups, 2, *options["kernel_shape"]))
    return "Conv", [x, weight, d.pick(None, d.array(3 * groups))], options


@maker
def transposed_convolutions(d):
    rank, groups = d.number(1, 3), d.number(1, 2)
    options = d.windows(rank) | {"group": groups}
    x = d.array((d.pick(1, 2), 2 * groups, *d.numbers(3, 5, rank)))
    if d.pick(0, 1):
        options["output_padding"] = [d.number(0, step - 1) for step in options["strides"]]
    if d.pick(0, 0, 1):
        sizes = zip(x.shape[2:], options["strides"], strict=True)
        options["output_shape"] = [(n - 1) * step + d.number(0, 2) for n, step in sizes]
    weight = d.array((2 * groups, 3, *options["kernel_shape"]))
    return "ConvTranspose", [x, weight, d.pick(None, d.array(3 * groups))], options


@maker
def pools(d):
    op, rank = d.pick("MaxPool", "AveragePool", "LpPool"), d.number(1, 3)
    dilated = d.opset >= {"MaxPool": 11, "AveragePool": 19, "LpPool": 18}[op]
    options = d.windows(rank, dilated)
    if op != "LpPool" or dilated:
        options["ceil_mode"] = d.pick(0, 1)
    options |= {
        "MaxPool": {"outputs": d.pick(1, 2), "storage_order": d.pick(0, 1)},
        "AveragePool": {"count_include_pad": 0 if "dilations" in options else d.pick(0, 1)},
        "LpPool": {"p": d.number(1, 3)},
    }[op]
    return op, [d.array((2, 2, *d.numbers(5, 8, rank))).round()], options


@maker
def norms(d):
    x = d.array((2, 4, *d.shape(1, 2, empty=False)))
    axis, channels = d.axis(x.ndim), [d.array(4), d.array(4)]
    affine = [d.array(x.shape[axis:]), d.pick(None, d.array(x.shape[axis:]))]
    per_group = channels if d.opset >= 21 else [d.array(2), d.array(2)]
    # Before opset 17, onnxruntime has its own op of this name.
    if d.opset >= 17 and d.pick(0, 0, 1):
        return "LayerNormalization", [x, *affine], {"axis": axis, "epsilon": 0.1, "outputs": 3}
    return d.pick(
        ("RMSNormalization", [x, affine[0]], {"axis": axis}),
        ("BatchNormalization", [x, *channels, d.array(4), abs(d.array(4))], {"epsilon": 0.01}),
        ("InstanceNormalization", [x, *channels], {"epsilon": 0.1}),
        ("GroupNormalization", [x, *per_group], {"num_groups": 2, "epsilon": 0.1}),
        ("LpNormalization", [x.round()], {"axis": axis, "p": d.pick(1, 2)}),
        ("LRN", [x], {"size": d.pick(1, 3, 5), "alpha": 0.5}),
        ("MeanVarianceNormalization", [x], {"axes": [0, 1]}),
        (d.pick("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"), [x], {}),
    )


@maker
def resizes(d):
    x, mode = d.array((1, 2, *d.numbers(2, 14, 2))), d.pick("nearest", "nearest", "linear", "cubic")
    coordinates = d.pick("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    options = {"mode": mode, "coordinate_transformation_mode": coordinates}
    if mode == "nearest":
        options["nearest_mode"] = d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif mode == "cubic":
        options |= {"exclude_outside": d.pick(0, 1), "cubic_coeff_a": d.pick(-0.5, -0.75)}
    nothing = np.zeros(0, np.float32) if d.opset < 13 else None
    if d.pick(0, 1):
        return "Resize", [x, nothing, nothing, ints([1, 2, *d.numbers(1, 25, 2)])], options
    # One size always changes: if none does, onnxruntime copies, whatever the scales say.
    scales = [1, 1, d.pick(0.5, 0.6, 0.7, 1.5, 2, 3), d.pick(0.5, 0.7, 1, 1.1, 1.5, 2)]
    return "Resize", [x, nothing, np.array(scales, np.float32)], options


@maker
def quantization(d):
    x, dtype = d.array((3, 4)) * 50, d.pick("uint8", "int8")
    shape = d.pick((), (4,)) if d.opset >= 13 else ()
    scale, zero = np.asarray(abs(d.array(shape)) + 0.1), d.array(shape, dtype)
    a, b = d.array((3, 4), "uint8"), d.array((4, 2), dtype)
    return d.pick(
        ("QuantizeLinear", [x, scale, d.pick(None, zero)], {}),
        ("DequantizeLinear", [d.array((3, 4), dtype), scale, d.pick(None, zero)], {}),
        ("DynamicQuantizeLinear", [d.pick(x, abs(x), x * 0)], {"outputs": 3}),
        ("MatMulInteger", [a, b, d.array((), "uint8"), d.array(d.pick((), 2), dtype)], {}),
    )


@maker
def recurrent(d):
    op, direction = d.pick("RNN", "GRU", "LSTM"), d.pick("forward", "reverse", "bidirectional")
    ways, rows = 1 + (direction == "bidirectional"), 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    inputs = [d.array((4, 2, 5)), d.array((ways, rows, 5)), d.array((ways, rows, 3))]
    inputs += [d.pick(None, d.array((ways, 2 * rows)))]
    inputs += [d.pick(None, np.array(d.numbers(0, 4, 2), np.int32))]
    inputs += [d.pick(None, d.array((ways, 2, 3))) for _ in range(1 + (op == "LSTM"))]
    inputs += [d.pick(None, d.array((ways, 9)))] * (op == "LSTM")
    options = {"linear_before_reset": d.pick(0, 1)} if op == "GRU" else {}
    return op, inputs, {"direction": direction, "hidden_size": 3, "outputs": 2, **options}


@maker
def attention(d):
    d.opset, shared, past = 23, d.pick(1, 2, 4), d.pick(0, 0, 2)
    q, k, v = d.array((2, 4, 3, 8)), d.array((2, shared, 5, 8)), d.array((2, shared, 5, 6))
    shape = (*d.pick((), (2, 1), (2, 4)), 3, 5 + past)
    seen = d.array(shape, "bool") | (np.arange(5 + past) == 0)
    inputs = [q, k, v, d.pick(None, seen, d.array(shape))]
    inputs += [d.array((2, shared, past, size)) for size in (8, 6) if past]
    options = {"is_causal": d.pick(0, 1), "softcap": d.pick(0.0, 2.0), "outputs": 3 if past else 1}
    return "Attention", inputs, options | d.pick({}, {"scale": 0.2})


def expected_of(model, feeds):
    """onnxruntime's outputs, or None if it rejects the node or lacks a kernel for it."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    except Exception as error:
        if not type(error).__module__.startswith("onnxruntime"):
            raise
        return None


def compared(name, seed, engine):
    """Whether onnxruntime ran this draw, in which case the outputs were the same."""
    draw = Draw(seed)
    op, inputs, options = MAKERS[name](draw)
    model, feeds = one_node(op, draw.opset, inputs, **options)
    if (expected := expected_of(model, feeds)) is None:
        return False
    told = f"seed {seed}: {op}-{draw.opset} {options} of {[np.shape(x) for x in inputs]}"
    try:
        found = polytape_onnx.load(model, device=engine)(feeds)
    except pt.UnsupportedError as error:
        lacking = engine.device.backend == "webgpu" and "float64" in str(error)
        assert lacking or "makes the pads negative" in str(error), f"{told}: {error}"
        return False
    for ours, theirs in zip(found.values(), expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), told
        tolerance = 1e-4 if theirs.dtype.kind == "f" else 0
        np.testing.assert_allclose(ours.numpy(), theirs, tolerance, tolerance, err_msg=told)
    return True


@pytest.mark.parametrize("name", MAKERS)
def test_a_node_gives_what_onnxruntime_does(name, engine):
    draws = 500 if engine.device.backend == "reference" else 20
    assert sum(compared(name, seed, engine) for seed in range(draws)) >= draws // 3
