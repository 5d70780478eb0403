"""The rewrites around GEMMs: joins, slice pushdown, and activations that round once."""

import math
from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from polytape._compiler.graph.activations import widen_activations
from polytape._compiler.target import Target
from polytape.nn import functional as F
from tests.compiler.support import checked, groups, planned
from tests.support import close, normal, saved_spec


def gemm_results(plan):
    launches = (d.summary for d in plan.dispatches if "matmul" in d.summary.ops)
    return [store.spec.shape for launch in launches for store in launch.stores]


def projections(widths, depth=768, dtype=pt.float16):
    def zeros(*shape):
        return pt.asarray(np.zeros(shape, dtype))

    return [(zeros(n, depth), None if i == 1 else zeros(n)) for i, n in enumerate(widths)]


def attend(x, layers):
    heads = (F.linear(x, *layer).reshape(len(x), -1, 64) for layer in layers)
    q, k, v = (pt.moveaxis(y, 0, 1) for y in heads)
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def is_joined(function, rows, depth=768):
    return "join" in groups(planned(function, np.zeros((rows, depth), np.float16)))


@pytest.mark.parametrize(("rows", "joined"), [(1, False), (64, False), (77, False), (539, True)])
def test_projections_are_joined_if_the_copy_is_not_large_beside_the_activations(
    reference, rows, joined
):
    layers = projections([768] * 3)
    assert is_joined(lambda x: attend(x, layers), rows) == joined


def test_weights_that_change_are_not_joined(reference):
    layers = projections([768] * 3)

    def training(x):
        y = attend(x, layers)
        for weight, _ in layers:
            weight.assign(weight * 0.5)
        return y

    assert not is_joined(training, 512)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_joined_quantized_projections_give_the_results_of_separate_ones(gpu, format):
    layers = [nn.quantize(nn.Linear(128, n), format) for n in (128, 64, 64)]
    function, x = pt.jit(lambda x: attend(x, [(y.weight, y.bias) for y in layers])), normal(70, 128)
    assert any("join" in kernel.ops for kernel in function.program(x).kernels)
    close(function(x), attend(pt.asarray(x), [(y.weight, y.bias) for y in layers]), 1e-4)


def test_large_gemms_keep_their_epilogues_rather_than_join(reference):
    gate, up = projections([4096] * 2)
    assert not is_joined(lambda x: F.silu(F.linear(x, *gate)) * F.linear(x, *up), 2048)


@pytest.mark.parametrize("transposed", [False, True])
def test_joined_projections_follow_their_weights(gpu, transposed):
    shapes = [(n, 16) if transposed else (16, n) for n in (128, 64, 64)]
    weights = [pt.asarray(normal(*shape, seed=i) / 4) for i, shape in enumerate(shapes)]
    biases, x = [pt.asarray(normal(128)), None, pt.asarray(normal(64))], normal(70, 16)

    def layer(x, weights=weights, biases=biases):
        return attend(x, zip((w if transposed else w.T for w in weights), biases, strict=True))

    function = pt.jit(lambda x: layer(x))
    assert any("join" in kernel.ops for kernel in function.program(x).kernels)
    for _ in range(2):
        found = function(x)
        with pt.Engine("reference"):
            copies = ([t if t is None else t.numpy() for t in ts] for ts in (weights, biases))
            close(found, layer(x, *copies), 1e-4)
        weights[1].assign(weights[1] * 2)


def logits(x, w, gain):
    x = x + F.gelu(F.layer_norm(x, 16, gain) @ w[:, :16])
    return F.softmax(F.rms_norm(x, 16, gain) @ w)


PICKS = {
    "last": (lambda y, i: y[:, -1], 3),
    "strided": (lambda y, i: y[:, 8::-4], 9),
    "sequence": (lambda y, i: y[1], 10),
    "run-time": (lambda y, i: y[:, i], 6),
}
ROWS = normal(3, 10, 16), normal(16, 40) / 4, normal(16), np.array([7, -1], np.int32)


@pytest.mark.parametrize("name", PICKS)
def test_only_the_rows_that_are_used_are_computed(reference, name):
    pick, rows = PICKS[name]
    plan = planned(lambda x, w, gain, i: pick(logits(x, w, gain), i), *ROWS)
    assert {math.prod(shape) for shape in gemm_results(plan)} >= {rows * 40}
    assert all(math.prod(shape) <= rows * 40 for shape in gemm_results(plan))


@pytest.mark.slow
def test_picked_rows_are_the_reference_s(gpu):
    def function(x, w, gain, i):
        picked = (pick(logits(x + n, w, gain), i) for n, (pick, _) in enumerate(PICKS.values()))
        mixed = F.softmax(x @ w, 1)[:, -1], (x @ w[:, ::-1])[..., 3]
        return *picked, *mixed

    checked(function, *ROWS, tolerance=1e-4)


def test_a_written_out_gelu_rounds_once(gpu):
    def gelu(x):
        return x * (pt.erf(x / 1.4140625) + 1) * 0.5

    x = np.linspace(-4, -2, 64).astype(np.float16)  # Here `erf + 1` cancels.
    found = pt.jit(gelu)(x).numpy()
    with pt.Engine("reference"):
        np.testing.assert_allclose(found, gelu(pt.asarray(x, dtype=pt.float32)).numpy(), 5e-3)


def rounding_error(x):
    exact = pt.tanh(x.astype(pt.float32))
    return ((exact.astype(pt.float16).astype(pt.float32) - exact) * 1000).astype(pt.float16)


@pytest.mark.parametrize("function", [rounding_error, lambda x: (pt.tanh(x) * 7 + 1536) - 1536])
def test_an_activation_that_rounds_on_purpose_still_does(reference, function):
    x = normal(64).astype(np.float16)
    tape = pt.jit(function).tape(x)
    graph = widen_activations(tape.graph, Target(saved_spec("h100-cuda"), None, None))
    close(reference.compile(replace(tape, graph=graph))(x), function(pt.asarray(x)), 1e-3)
