"""The matrix-unit GEMM follows its descriptor. The unit is emulated in workgroup memory."""

import dataclasses

import numpy as np
import pytest

import polytape as pt
import polytape_nvidia
from polytape._kernel import control, narrow
from polytape._kernel.builder import current
from polytape._kernel.memory import local
from polytape._kernel.scalar import Scalar
from polytape.nn import functional as F
from polytape.plugin import FragmentLayout, MatrixUnit
from tests.support import normal, open_engine

M16N8K16 = polytape_nvidia.matrix_units("sm_80")[0]
# An invented unit of 16 threads, in which every size differs from NVIDIA's.
M16N8K4 = MatrixUnit(
    "invented",
    (16, 8, 4),
    "float16",
    "float32",
    threads=16,
    layouts=(
        FragmentLayout(((0, 2), (1, 0), (2, 0), (4, 0)), ((0, 1), (8, 0))),
        FragmentLayout(((2, 0), (0, 1), (0, 2), (0, 4)), ((1, 0),)),
        FragmentLayout(((0, 4), (1, 0), (2, 0), (4, 0)), ((0, 1), (0, 2), (8, 0))),
    ),
)


def emulator(unit):
    """Return a `matrix_multiply` that rebuilds A and B from the layouts and multiplies them."""
    m, n, depth = unit.shape

    def position(layout, element):
        row, column = layout.position(0, element)
        for bit, (down, across) in enumerate(layout.threads):
            is_set = control.thread() // (1 << bit) % 2
            row, column = is_set * down + row, is_set * across + column
        return row, column

    def matrix_multiply(op, a, b, totals):
        assert op == unit.op
        size, teams = (m + n) * depth, current().body.threads // unit.threads
        shared = current().remember("operands", lambda: local(pt.float32, size * teams))
        a_start = control.thread() // unit.threads * size
        b_start = a_start + m * depth
        control.barrier()
        operands = (a, unit.layouts[0], a_start, depth), (b, unit.layouts[1], b_start, n)
        for registers, layout, start, stride in operands:
            for element in range(2 * len(registers)):
                bits = registers[element // 2] >> 16 * (element % 2) & 0xFFFF
                value = Scalar(narrow.unpack(bits.term, np.dtype(unit.dtype)))
                row, column = position(layout, element)
                shared.store(start + row * stride + column, value)
        control.barrier()
        sums = [control.Variable(total) for total in totals]
        with control.loop(depth) as inner:
            for element, total in enumerate(sums):
                row, column = position(unit.layouts[2], element)
                left = shared.load(a_start + row * depth + inner)
                total.set(total.get() + left * shared.load(b_start + inner * n + column))
        return [total.get() for total in sums]

    return matrix_multiply


def test_the_nvidia_layouts_are_those_of_the_ptx_manual():
    a, b, c = M16N8K16.layouts
    for thread in range(32):
        g, t = divmod(thread, 4)
        for i in range(8):
            row = g if i in (0, 1, 4, 5) else g + 8
            assert a.position(thread, i) == (row, 2 * t + i % 2 + (8 if i >= 4 else 0))
        for i in range(4):
            assert b.position(thread, i) == (2 * t + i % 2 + (8 if i >= 2 else 0), g)
            assert c.position(thread, i) == (g + 8 if i >= 2 else g, 2 * t + i % 2)


@pytest.mark.parametrize(
    ("unit", "prefix"),
    [(M16N8K16, "tensor-16x16"), (M16N8K16, "tensor-32x32"), (M16N8K4, "tensor-16x16")],
    ids=["nvidia-16x16", "nvidia-32x32", "invented"],
)
def test_a_convolution_with_an_epilogue_runs_on_the_unit(monkeypatch, unit, prefix):
    monkeypatch.setattr(control, "matrix_multiply", emulator(unit))
    inputs = [normal(*s).astype(np.float16) for s in [(2, 40, 5, 7), (20, 40, 3, 3), [20]]]

    def layer(x, weight, bias):
        return F.relu(F.conv2d(x, weight, bias, padding=1))

    with pt.Engine("reference"):
        expected = layer(*map(pt.asarray, inputs)).numpy().astype(np.float64)
    limits = {"cpu": False, "cores": 4, "matrix_units": [unit]}
    with open_engine("opencl", limits=limits) as engine:
        tape = pt.jit(layer).tape(*inputs)
        (name,) = [name for name in engine.compile(tape).candidates if name.startswith(prefix)]
        program = engine.compile(tape, candidate=name)
        assert any(name in part for kernel in program.kernels for part in kernel.parts)
        found = program(*inputs).numpy().astype(np.float64)
    np.testing.assert_allclose(found, expected, rtol=0, atol=2**-9 * np.abs(expected).max())


@pytest.mark.parametrize(
    "changes",
    [
        {"layouts": None},
        {"layouts": M16N8K16.layouts[::-1]},
        {"accumulator": "float16"},
        {"dtype": "bfloat16"},
    ],
    ids=["opaque", "other-layout", "narrow-accumulator", "other-dtype"],
)
def test_a_unit_that_the_template_cannot_use_is_declined(changes):
    limits = {"cpu": False, "matrix_units": [dataclasses.replace(M16N8K16, **changes)]}
    x = np.ones((64, 64), np.float16)
    with open_engine("opencl", limits=limits) as engine:
        program = engine.compile(pt.jit(pt.matmul).tape(x, x))
        assert not any(name.startswith("tensor") for name in program.candidates)
        assert (program(x, x).numpy() == 64).all()
