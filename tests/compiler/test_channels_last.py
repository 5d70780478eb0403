"""Channels-last convolutions: the rewritten graphs on the reference, and their plans."""

import math

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._base.registry import registry
from polytape._compiler.graph.channels_last import choose_channels_last
from polytape._compiler.graph.decompose import decompose
from polytape._compiler.graph.layout_propagation import propagate_layouts
from polytape._compiler.graph.simplify import simplify
from polytape._compiler.graph.split_norms import split_group_norms
from polytape._compiler.target import Target
from polytape._ops.nn import channels_last
from polytape._ops.nn.windows import WindowSpec
from polytape._tape.interpreter import interpret
from polytape._tape.verify import verify_graph
from polytape.nn import functional as F
from tests.compiler.support import checked, groups, planned
from tests.support import close, normal, saved_spec


def shaped(*shape, dtype=np.float16):
    return np.broadcast_to(dtype(0), shape)


def launches(plan):
    return [dispatch.summary for dispatch in plan.dispatches[plan.hoisted :]]


def transposes(plan, size):
    """Count the launches of each run that only reorder a tensor of at least this size."""
    return sum(
        "laid_out" in launch.ops and max(math.prod(x.spec.shape) for x in launch.stores) >= size
        for launch in launches(plan)
    )


def random_window(rng):
    """Return a geometry and an input size that it fits, with any padding, stride and dilation."""
    while True:
        rank = rng.integers(1, 4)
        bounds = ((1, 5), (1, 5), (1, rng.choice([2, 4])), (0, 5), (-2, 4), (1, 9))
        *fields, plane = (tuple(rng.integers(*ends, rank).tolist()) for ends in bounds)
        window = WindowSpec(*fields)
        if (np.add(plane, window.before) + window.after >= window.extents).all():
            return window, plane


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_decompositions_are_exact_for_any_geometry(reference, dtype):
    rng = np.random.default_rng(0)
    for _ in range(50):
        (window, plane), count = random_window(rng), int(rng.integers(1, 3))
        inputs, outputs = (count * rng.choice([1, 1, 2, 3, 8, 9], 2)).tolist()
        image, weight, features = (
            pt.asarray(rng.integers(-2, 3, shape).astype(dtype))
            for shape in (
                (2, inputs, *plane),
                (outputs, inputs // count, *window.sizes),
                (2, outputs, *window.counts(plane)),
            )
        )
        attrs = {"groups": count, **window.attrs}
        for name, function, operands, extra in (
            ("convolution", channels_last.forward, (image, weight), {}),
            (
                "transposed_convolution",
                channels_last.transposed,
                (features, weight),
                {"shape": plane},
            ),
            ("convolution_weight_gradient", channels_last.weight_gradient, (image, features), {}),
        ):
            expected = registry[name].apply(*operands, **attrs, **extra)
            close(function(*operands, **attrs, **extra), expected, 0)


def test_padding_the_stem_spreads_no_infinity(reference):
    image = np.ones((1, 3, 9, 9), np.float16)
    image[0, 1, 4, 4] = np.inf
    operands = pt.asarray(image), pt.ones((8, 3, 3, 3), dtype=pt.float16)
    window = WindowSpec.of("conv2d", 2, 3, 2, 1, 1)
    found = channels_last.forward(*operands, groups=1, **window.attrs)
    close(found, F.conv2d(*operands, stride=2, padding=1), 0)


BETWEEN = {
    "elementwise": lambda x: pt.tanh(x) * x[:, :1] + x.mean((2, 3), keepdims=True),
    "batch-norm": lambda x: F.batch_norm(x, None, None, training=True),
    "group-norm": lambda x: F.group_norm(x, 2),
    "layer-norm": lambda x: pt.moveaxis(F.layer_norm(pt.moveaxis(x, 1, -1), 8), -1, 1),
    "softmax": lambda x: F.softmax(x, 1),
    "max-pool": lambda x: F.max_pool2d(x, 3, 2, 1),
    "dilated-max-pool": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    "average-pool": lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
    "adaptive-pool": lambda x: F.adaptive_avg_pool2d(x, (4, 3)),
    "pad": lambda x: F.pad(F.pad(x, (1, 2, 0, -1)), (1, 1, 2, 0), "reflect"),
    "concat": lambda x: pt.concat([x[:, 3:], -x[:, :3]], axis=1),
    "long-concat": lambda x: pt.concat([x * i for i in range(6)], axis=2),
    "long-split": lambda x: sum(pt.unstack(pt.tile(x, (1, 3)), axis=3))[..., None] * x,
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "bilinear": lambda x: F.interpolate(x, (7, 9), mode="bilinear"),
    "roll": lambda x: pt.roll(pt.flip(x, axis=1), 1, axis=3),
}
# These have no channels-last form, or leave it on the way.
ELSEWHERE = {
    "shuffle": lambda x: pt.moveaxis(x.reshape(2, 2, 4, 6, 4), 1, 2).reshape(x.shape) + 1,
    "straddling-reshape": lambda x: pt.exp(x.reshape(2, 3, 64).mT).sum(2).reshape(2, 8, 2, 4),
    "transposed": lambda x: pt.exp(x.mT) + x.reshape(2, 8, 4, 6),
    "one-row": lambda x: F.pad(pt.exp(x[:, :, :1]), (0, 0, 1, 1)),
    "scan": lambda x: pt.cumulative_sum(x, axis=1) + x,
    "matmul": lambda x: x @ x.mT,
}


def around(name):
    def function(x, weight):
        hidden = (BETWEEN | ELSEWHERE)[name](F.conv2d(x, weight, padding=1))
        return pt.square(F.conv2d(hidden, weight, padding=1)).mean()

    return function


@pytest.mark.parametrize("name", [*BETWEEN, *ELSEWHERE])
def test_propagation_keeps_results_and_gradients(reference, name):
    inputs = normal(2, 8, 6, 4), normal(8, 8, 3, 3) / 8
    original = pt.jit(pt.grad(around(name), (0, 1))).tape(*inputs).graph
    graph, target = original, Target(saved_spec("h100-cuda"), None, lambda body: [])
    for rewrite in (choose_channels_last, decompose, simplify, propagate_layouts):
        graph = rewrite(graph, target)
        verify_graph(graph)
    for pair in zip(interpret(graph, inputs), interpret(original, inputs), strict=True):
        close(*pair, 1e-4)


def normalized_between_convolutions(x, weight):
    return F.conv2d(F.group_norm(F.conv2d(x, weight), len(weight) // 4), weight)


@pytest.mark.parametrize("plane", [(32, 32), (25, 38), (23, 29)])
def test_a_split_group_norm_is_as_accurate_as_two_passes(reference, plane):
    inputs = normal(2, 8, *plane) + 1000, np.eye(8, dtype=np.float32)[..., None, None]
    original = pt.jit(normalized_between_convolutions).tape(*inputs).graph
    target = Target(saved_spec("h100-cuda"), None, lambda body: [])
    graph = split_group_norms(choose_channels_last(original, target), target)
    verify_graph(graph)
    assert "layer_norm" not in {command.op.name for command in graph.commands}
    close(*interpret(graph, inputs), *interpret(original, inputs), 2e-4)


def test_a_large_group_norm_is_spread_over_the_device():
    inputs = shaped(2, 128, 64, 64), shaped(128, 128, 1, 1)
    plan = planned(normalized_between_convolutions, *inputs)
    large = [x for x in plan.dispatches if x.summary.bytes >= inputs[0].size * 2]
    large = [x for x in large if "matmul" not in x.summary.ops]
    assert min(math.prod(x.grid) for x in large) >= 128
    assert groups(plan).count("sum") == 2


def test_a_split_group_norm_on_a_device(gpu):
    checked(normalized_between_convolutions, normal(2, 8, 24, 25), normal(8, 8, 1, 1) / 4)


@pytest.mark.parametrize("name", BETWEEN)
def test_only_the_input_is_transposed(name):
    plan = planned(around(name), shaped(4, 8, 24, 12, dtype=np.float32), normal(8, 8, 3, 3))
    assert transposes(plan, 1000) == 1


def test_a_concatenation_is_stored_for_the_matrix_units():
    def function(x, weight):
        y = F.conv2d(x, weight[:, :64])
        return F.conv2d(pt.concat([y, F.relu(y)], axis=1), weight).sum()

    plan = planned(function, shaped(8, 64, 32, 32), shaped(64, 128, 1, 1))
    assert ["where" in launch.ops for launch in launches(plan) if launch.flops] == [False] * 2


def block():
    """Return an RGB stem, a strided convolution and a pointwise one, each with a batch norm."""
    layers = []
    for inputs, outputs, size, stride in ((3, 32, 7, 2), (32, 32, 3, 2), (32, 64, 1, 1)):
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
        layers += [convolution, nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers)


def test_inference_is_one_gemm_for_each_convolution(reference):
    model = block().to(pt.float16).eval().requires_grad_(False)
    plan = planned(lambda x: model(x).sum((2, 3)), shaped(8, 3, 64, 64), libraries=())
    names = [part.partition(":")[0] for launch in launches(plan) for part in launch.parts]
    assert names == ["where_laid_out", "matmul", "matmul", "matmul", "sum"]
    assert not any("sqrt" in launch.ops for launch in launches(plan))


def test_a_pointwise_convolution_is_a_strided_matmul():
    def function(x, weight):
        return F.conv2d(F.conv2d(x, weight), weight).sum((2, 3))

    plan = planned(function, shaped(16, 512, 16, 16), shaped(512, 512, 1, 1))
    assert groups(plan) == ["laid_out", "matmul", "matmul", "sum"]


@pytest.mark.slow
def test_autocast_training_keeps_gemms_and_activations_in_half_precision(reference):
    model = block()

    def step(x):
        with pt.autocast(pt.bfloat16):
            loss = model(x).mean((2, 3)).sum()
        return pt.grad(loss, list(model.parameters()))

    x = shaped(128, 3, 128, 128, dtype=np.float32)
    plan = planned(step, x, libraries=())
    assert {launch.dtype for launch in launches(plan) if launch.flops} == {"bfloat16"}
    stored = [store.spec for launch in launches(plan) for store in launch.stores]
    assert {spec.dtype for spec in stored if spec.size >= x.size // 2} == {pt.bfloat16}
    assert not any("gather" in launch.ops for launch in launches(plan))
    # Each batch norm has one pass of sums in each direction, of two kernels.
    assert sum(part.endswith("x4-split") for x in launches(plan) for part in x.parts) == 3 * 2 * 2


def test_a_network_trains_on_a_device(gpu):
    def loss(x, stem, depthwise):
        x = F.batch_norm(F.conv2d(x, stem, stride=2, padding=1), None, None, training=True)
        return F.conv2d(F.max_pool2d(x, 3, 2, 1), depthwise, stride=2, padding=1, groups=8).var()

    inputs = normal(2, 3, 13, 12), normal(8, 3, 3, 3), normal(8, 1, 3, 3)
    checked(lambda *xs: tuple(pt.grad(loss, (0, 1, 2))(*xs)), *inputs, tolerance=1e-4)
