"""Small programs whose plans the tests of the passes check, and which `test_results.py` runs."""

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from tests.support import normal


def case(function, *shapes):
    return function, *(normal(*shape, seed=i) for i, shape in enumerate(shapes))


def fused_norm(x, bias, residual):
    return F.layer_norm(F.gelu(x + bias, approximate="tanh") + residual, x.shape[-1], bias, bias)


def rms_norm_and_its_scale(x, weight):
    scale = 1 / pt.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x * scale * weight, scale


def redundant(x):
    x @ x
    return pt.exp(x) + pt.exp(x) + pt.log(pt.asarray([1.0, 2.0, 3.0])).sum()


def activation_gradient(x, first, second):
    def loss(weight):
        return pt.tanh(F.gelu(x @ weight / 3, approximate="tanh") @ second / 16).sum()

    return pt.grad(loss)(first)


def logits_gradient(x, weight):
    return pt.grad(lambda x: F.cross_entropy(x @ weight, np.arange(32)))(x)


def merged_heads(heads, weight):
    merged = pt.moveaxis(heads, 1, 2).reshape(-1, len(weight))
    return merged @ weight, merged.T @ merged, heads * 2


def many_additions(x):
    for _ in range(1500):
        x = x + 1
    return x


ONE_KERNEL = {
    "norm": case(fused_norm, (8, 4096), (4096,), (8, 4096)),
    "norm with two results": case(rms_norm_and_its_scale, (3, 5, 70), (70,)),
    "softmax of a transpose": case(lambda x: F.softmax(x.T * 2, 0), (9, 33)),
    "two reductions": case(
        lambda x: x - x.mean(1, keepdims=True) * (x * x).mean(1, keepdims=True), (9, 33)
    ),
    "shared expression": case(lambda a, b: (pt.exp(a) + b, pt.exp(a) * b), (50,), (50,)),
    "prologue and epilogue": case(
        lambda a, b, c: pt.tanh(F.relu(a * 2) @ b + c).reshape(-1), (20, 30), (30, 40), (40,)
    ),
    "transposed matmul": case(lambda a, b: (a @ b).T + 1, (20, 30), (30, 40)),
    "independent": case(lambda a, b: (a + 1, pt.exp(b.T)), (50,), (7, 9)),
    "sibling sums": case(lambda x, y: (x.sum(0), (x * y).sum(0)), (40, 8), (40, 8)),
    "redundant": case(redundant, (8, 8)),
}
PROGRAMS = ONE_KERNEL | {
    "activation gradient": case(activation_gradient, (64, 8), (8, 256), (256, 8)),
    "logits gradient": case(logits_gradient, (32, 4), (4, 200)),
    "many additions": (many_additions, np.zeros(4, np.float32)),
}
