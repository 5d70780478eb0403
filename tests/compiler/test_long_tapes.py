"""Long tapes of each shape give right answers, from kernels that do not grow with them."""

import numpy as np
import pytest

import polytape as pt
from polytape import nn
from tests.compiler.support import planned
from tests.support import close, normal, open_engine, slow_if

ORDER = np.random.default_rng(0).permutation(60).astype(np.int32).reshape(6, 10)
STEPS = {
    "maps": lambda x: pt.tanh(x + 0.5),
    "views": lambda x: x.T.reshape(6, 10),
    "reshapes": lambda x: x.reshape(4, 15).reshape(6, 10),
    "views and maps": lambda x: -x.T.reshape(6, 10),
    "stencil": lambda x: (pt.roll(x, 1, axis=0) + x.T.reshape(6, 10)) / 2,
    "butterfly": lambda x: pt.concat([x[:3] + x[3:], x[:3] - x[3:]]).T.reshape(6, 10) / 2**0.5,
    "gathers": lambda x: pt.take(x.reshape(60), ORDER.ravel()).reshape(6, 10),
    "norms": lambda x: x / pt.max(abs(x)),
}


def repeated(step, count):
    def function(x):
        for _ in range(count):
            x = step(x)
        return x

    return function


@pytest.mark.parametrize("name", [slow_if(name != "views and maps", name) for name in STEPS])
def test_a_step_that_is_repeated_beyond_the_recursion_limit(gpu, name):
    function, x = repeated(STEPS[name], 550), normal(6, 10)
    with pt.Engine("reference"):
        expected = function(pt.asarray(x)).numpy()
    close(pt.jit(function)(x), expected, 1e-4)


@pytest.mark.slow
def test_each_step_of_a_long_loop_can_be_stacked(gpu):
    def function(x):
        return pt.stack([x := x * 0.99 + 0.5 for _ in range(300)])

    x = normal(8)
    close(pt.jit(function)(x), [x := x * 0.99 + 0.5 for _ in range(300)])


@pytest.mark.parametrize("step", [STEPS["stencil"], STEPS["butterfly"], lambda x: x[::2] + x[1::2]])
def test_a_kernel_does_not_double_with_each_step_that_reads_two_elements(step):
    x = np.broadcast_to(np.float32(1), (6, 10) if step in STEPS.values() else 1 << 20)
    assert max(len(d.code.text) for d in planned(repeated(step, 20), x).dispatches) < 300_000


def test_a_recurrence_does_not_recompute_all_its_steps(reference):
    def longest_kernel(steps):
        plan = planned(lambda x: lstm(x)[1], normal(steps, 2, 4))
        return max(dispatch.code.text.count("\n") for dispatch in plan.dispatches)

    lstm = nn.LSTM(4, 4).requires_grad_(False)
    assert longest_kernel(36) == longest_kernel(18)


def test_backward_passes_through_a_call_with_thousands_of_results(reference):
    w = pt.asarray(1.0, requires_grad=True)
    results = pt.jit(lambda x: [x := x + w for _ in range(3000)])(0.0)
    results[-1].backward()
    assert (results[-1].item(), w.grad.item()) == (3000, 3000)


@pytest.mark.slow
def test_a_tape_of_100_000_commands_is_saved_loaded_and_run(reference):
    tape = pt.jit(repeated(lambda x: x + 1, 100_000)).tape(np.int32(0))
    with open_engine("opencl") as engine:
        assert engine.run(tape.to_bytes(), np.int32(7)).item() == 100_007


@pytest.mark.slow
def test_an_lstm_of_1000_steps_has_the_references_gradients(reference):
    pt.manual_seed(0)
    lstm, x = nn.LSTM(3, 4), normal(1000, 2, 3)
    tape = pt.jit(lambda x: pt.grad(lstm(x)[0].mean(), list(lstm.parameters()))).tape(x)
    expected = reference.run(tape, x)
    with open_engine("opencl") as engine:
        for found, right in zip(engine.run(tape, x), expected, strict=True):
            close(found, right)
