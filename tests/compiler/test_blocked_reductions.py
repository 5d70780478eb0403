"""The register-blocked reduction, which runs depthwise convolutions, pooling and batch norm."""

import numpy as np
import pytest

import polytape as pt
from polytape._base.registry import registry
from polytape._ops.nn.channels_last import channels_first, channels_last
from polytape._ops.nn.windows import WindowSpec
from polytape.nn import functional as F
from tests.compiler.support import planned
from tests.support import close, normal, open_engine


def depthwise(x, weight, **options):
    y = F.conv2d(channels_first(x), weight, groups=x.shape[-1], **options)
    return channels_last(F.relu(y + 1), dense=False)


def weight_gradient(x, grad):
    window = WindowSpec.of("conv2d", 2, 3, 1, 1, 1)
    operands = map(channels_first, (x, grad))
    return registry["convolution_weight_gradient"].apply(*operands, groups=8, **window.attrs)


def pooled(x):
    results = F.max_pool2d(channels_first(x), 3, 2, 1, return_indices=True)
    return tuple(channels_last(y, dense=False) for y in results)


# The sizes leave the last tile, the last run and the last workgroup incomplete.
CASES = {
    "depthwise": (lambda x, w: depthwise(x, w, padding=2), (3, 9, 19, 8), (8, 1, 5, 5)),
    "strided": (lambda x, w: depthwise(x, w, stride=2, padding=1), (3, 9, 37, 9), (18, 1, 3, 3)),
    "weight-gradient": (weight_gradient, (5, 30, 13, 8), (5, 30, 13, 8)),
    "two-passes": (pooled, (3, 9, 21, 8)),
    "sums": (lambda x: (x.sum(0), (x * x).sum(0)), (5003, 20)),
}


@pytest.mark.parametrize("name", CASES)
def test_blocked_kernels_give_the_reference_result(reference, backend, name):
    function, *shapes = CASES[name]
    inputs = [np.round(2 * normal(*shape, seed=i)) for i, shape in enumerate(shapes)]
    inputs[0][-1, -1, ...].flat[:1] = np.inf
    tape = pt.jit(function).tape(*inputs)
    with open_engine(backend, limits={"cpu": False, "cores": 1, "threads": 64}) as engine:
        name = next(x for x in engine.compile(tape).candidates if x.startswith("blocked"))
        results = engine.compile(tape, candidate=name)(*inputs), reference.run(tape, *inputs)
        for pair in zip(*(x if isinstance(x, tuple) else [x] for x in results), strict=True):
            close(*pair, 0)


def test_a_depthwise_convolution_is_one_kernel_that_shares_loads_between_positions():
    x, weight = (np.broadcast_to(np.float16(0), s) for s in ((64, 56, 56, 96), (96, 1, 7, 7)))
    _, launch = planned(lambda x, w: depthwise(x, w, padding=3), x, weight).dispatches
    assert launch.summary.parts == ("sum: blocked-8x4",) and "relu" in launch.summary.ops
    # A row of taps loads 14 pixels and 7 weights, and the thread stores 8 pixels.
    assert launch.code.text.count("*)slot") == 14 + 7 + 8
