import numpy as np
import pytest

import polytape as pt
from polytape import op
from tests.raw.sources import AXPY, COUNT, GELU, gelu, shader
from tests.support import close, normal, open_engine

scaled = op.shader(
    "scaled_by_shader",
    AXPY,
    reference=lambda x, *, gain: gain * x,
    values=lambda x, *, gain: {"n": x.size},
    threads=64,
)


@scaled.gradient
def _(grad, x, *, gain):
    return scaled(grad, gain=gain)


def test_a_shader_records_and_replays_between_fused_kernels(device):
    kernel = shader(device, GELU)
    activation = kernel.as_op("my_gelu")
    kernel.free()
    step = pt.jit(lambda x: activation(activation(x.T * 2).T + 1).sum(axis=0))
    for seed in range(8):
        x = normal(10, 10, seed=seed)
        close(step(pt.asarray(x)), gelu(gelu(x.T * 2).T + 1).sum(0), 1e-4)
    close(activation(x), gelu(x))
    close(pt.jit(lambda: activation(x))(), gelu(x))  # The operand is a constant.
    program = step.program(x)
    assert not program.host_steps and "my_gelu" in str(program.profile())


def test_one_op_runs_on_every_backend_with_its_gradient(engine):
    x = pt.asarray(normal(7, 33), requires_grad=True)
    pt.jit(lambda x: scaled(scaled(x * x, gain=3.0) + 1, gain=0.5).sum())(x).backward()
    close(x.grad, 3 * normal(7, 33))


def test_a_tape_names_the_op_and_holds_no_source(engine, monkeypatch):
    data = pt.jit(lambda x: scaled(x, gain=2.0)).tape(normal(5)).to_bytes()
    assert b"global" not in data
    with pytest.raises(pt.TapeError, match="scaled_by_shader"):
        engine.compile(data)
    monkeypatch.setitem(op.registry._ops, scaled.name, scaled)
    close(engine.run(data, normal(5)), 2 * normal(5))


def test_results_start_as_zeros_and_operands_never_change(device):
    count = shader(device, COUNT, threads=1).as_op(
        "count", rule=lambda x: op.Spec((2,), pt.int32), outputs="counts", grid=lambda x: x.size
    )
    data, step = normal(50), pt.jit(lambda x: (count(x), count(x + 100), x + 0))
    x = pt.asarray(data)
    for _ in range(3):
        counts, shifted, after = step(x)
        assert counts.tolist() == [(data <= 0).sum(), (data > 0).sum()]
        assert shifted.tolist() == [0, 50] and after.tolist() == x.tolist() == data.tolist()


def test_results_can_start_as_operands(device):
    add = op.shader("accumulated", AXPY, threads=64, initial=True)
    total = pt.ones(70)
    step = pt.jit(lambda x: total.assign(add(x, total, gain=2.0, n=x.size)))
    for count in (1, 2, 3):
        close(step(normal(70)), 1 + 2 * count * normal(70))
    with pytest.raises(pt.DTypeError, match="what the results start as"):
        add(normal(70), pt.ones(3), gain=2.0, n=70)


def test_a_uniform_can_be_a_run_time_input(webgpu):
    step = pt.jit(lambda x, gain: op.shader("gained", AXPY)(x + 1, gain * 2, n=x.size) + 1)
    for gain in (1.0, 4.0):
        close(step(normal(70), gain), 2 * gain * (normal(70) + 1) + 1)


def test_another_backend_needs_a_source_or_a_reference(backend):
    others = {name: text for name, text in GELU.items() if name != backend}
    for name in (backend, "reference"):
        with open_engine(name, strict=False):
            close(op.shader("gelu_too", others, reference=gelu)(normal(100)), gelu(normal(100)))
            with pytest.raises(pt.UnsupportedError, match="runs only on"):
                op.shader("gelu_too", others)(normal(100))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, x: f(AXPY)(x, n=1), "'gain'"),
        (lambda f, x: f(AXPY)(x, n=1, gain=1, gian=2), "has no 'gian'"),
        (lambda f, x: pt.jit(lambda g: f(AXPY)(x, n=1, gain=g))(np.float32(1)), "baked in"),
        (lambda f, x: f(GELU)(x, x), "and got 2"),
        (lambda f, x: f(GELU)(x.astype(np.int32)), "declared with float32"),
        (lambda f, x: f(GELU, outputs="result")(x), "writable buffer"),
        (lambda f, x: f(GELU, grid=lambda x: 2**31)(x), "beyond the device's limit"),
        (lambda f, x: f({n: f"oops\n{s}" for n, s in GELU.items()})(x), "at line [12]"),
    ],
)
def test_invalid_calls_raise_clear_errors(device, call, message):
    with pytest.raises(pt.PolytapeError, match=message):
        call(lambda sources, **options: op.shader("mine", sources, **options), normal(100))
