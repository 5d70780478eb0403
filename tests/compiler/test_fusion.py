import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from tests.support import LARGE_GPU, batch, close, normal, open_engine, trainer


def checked(function, *inputs, tolerance=1e-5):
    """The function's program on the current engine, once its results are known to be right."""
    compiled = pt.jit(function)
    found = compiled(*inputs)
    with pt.Engine("reference"):
        expected = function(*map(pt.asarray, inputs))
        for x, y in zip(
            *(r if isinstance(r, tuple) else [r] for r in (found, expected)), strict=True
        ):
            close(x, y, tolerance)
    return compiled.program(*inputs)


def fused_norm(x, bias, residual):
    return F.layer_norm(F.gelu(x + bias, approximate="tanh") + residual, x.shape[-1], bias, bias)


def rms_norm_and_its_scale(x, weight):
    scale = 1 / pt.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    return x * scale * weight, scale


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (fused_norm, [(8, 4096), (4096,), (8, 4096)]),
        (rms_norm_and_its_scale, [(3, 5, 70), (70,)]),
        (lambda x: F.softmax(x.T * 2, 0), [(9, 33)]),
        (lambda x: x - x.mean(1, keepdims=True) * (x * x).mean(1, keepdims=True), [(9, 33)]),
        (lambda a, b: (pt.exp(a) + b, pt.exp(a) * b), [(50,), (50,)]),
        (lambda a, b, c: pt.tanh(F.relu(a * 2) @ b + c).reshape(-1), [(20, 30), (30, 40), (40,)]),
        (lambda a, b: (a @ b).T + 1, [(20, 30), (30, 40)]),
        (lambda a, b: (a + 1, pt.exp(b.T)), [(50,), (7, 9)]),
    ],
)
def test_it_is_one_kernel(gpu, function, shapes):
    program = checked(function, *(normal(*shape, seed=i) for i, shape in enumerate(shapes)))
    assert len(program.kernels) == 1 and program.arena_bytes == 0


@pytest.mark.parametrize("limits", [{}, LARGE_GPU], ids=["own", "gpu"])
def test_the_benchmarks_launch_counts(backend, limits):
    with open_engine(backend, limits=limits) as engine:
        step = pt.jit(trainer(784, 256, 128, 10)[2])
        most = 10 if limits and engine.limits.branch_barriers else 20
        assert len(step.program(*batch(128, 784, 10)).kernels) <= most
        x = np.broadcast_to(np.float32(0), (16384, 4096))
        launches = pt.jit(fused_norm).program(x, x[0], x).kernels
        pieces = -(-x.nbytes // engine.limits.binding_bytes)
        assert len(launches) == pieces


def test_a_chain_of_matmuls_reuses_its_arena_and_its_kernel(unchained):
    def chain(x, w):
        for _ in range(50):
            x = x @ w
        return x

    rotation = np.linalg.qr(normal(64, 64))[0]
    program = checked(chain, normal(64, 64, seed=1), rotation, tolerance=1e-4)
    # Where launches overlap, the first is a kernel apart: it can load both factors early.
    distinct = 2 if unchained.limits.overlaps else 1
    assert len(program.kernels) == 50 and len({k.name for k in program.kernels}) == distinct
    assert program.arena_bytes <= 2 * rotation.nbytes


def test_dead_repeated_and_constant_work_is_removed(gpu):
    def function(x):
        x @ x
        return pt.exp(x) + pt.exp(x) + pt.log(pt.asarray([1.0, 2.0, 3.0])).sum()

    (kernel,) = checked(function, normal(8, 8)).kernels
    assert kernel.parts == ("exp_add: map",)


def test_state_is_updated_in_place(gpu):
    state = pt.asarray(normal(32, 32))
    step = pt.jit(lambda x: ((x @ state).sum(), state.assign(state * 0.5))[0])
    close(step(normal(32, 32, seed=1)), (normal(32, 32, seed=1) @ normal(32, 32)).sum(), 1e-4)
    close(state, normal(32, 32) * 0.5)
    assert not any("copy" in part for k in step.program(normal(32, 32)).kernels for part in k.parts)


def test_work_on_unwritten_state_runs_again_only_when_that_changes(gpu):
    a, b = pt.asarray(normal(24, 24)), pt.asarray(normal(24, 24, seed=1))
    function, double = pt.jit(lambda x: x @ (a @ b)), pt.jit(lambda: a.assign(a * 2))
    x = normal(3, 24)
    assert function.program(x)._runner.schedule.prologue == 1
    for change in (
        lambda: None,
        lambda: None,
        double,
        lambda: b.assign(1),
        function.program(x).profile,
    ):
        change()
        close(function(x), x @ a.numpy() @ b.numpy(), 1e-4)


def test_a_long_chain_needs_no_recursion(gpu):
    def chain(x):
        for _ in range(1500):
            x = x + 1
        return x

    assert len(checked(chain, np.zeros(4, np.float32)).kernels) < 10


def test_the_steps_of_a_recurrent_layer_share_their_kernels(unchained):
    layer, x, g = pt.nn.GRU(3, 4), normal(30, 2, 3), normal(30, 2, 4)

    def gradient(x):
        return pt.grad(layer(x)[0], layer.weight_ih_l0, gradient=g)

    step = pt.jit(gradient)
    kernels, found = step.program(x).kernels, step(x).numpy()
    assert len(kernels) > 90 and len({kernel.source for kernel in kernels}) < 30
    with pt.Engine("reference") as reference:
        layer.to(reference)
        close(found, gradient(x), 1e-4)
