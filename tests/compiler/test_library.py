"""A library's matmul as a candidate. The library here is NumPy, which obeys the strides given."""

import numpy as np
import pytest

import polytape as pt
from polytape.plugin import Gemm, library_matmul
from tests.support import close, normal


@pytest.fixture
def with_library(gpu):
    device = gpu.context.compiler.device
    prepare = device.prepare

    def multiply(gemm, windows):
        def factor(window, strides, outer):
            data = device.read(window, window.size).view(gemm.dtype)
            steps = [step * data.itemsize for step in (strides.batch, strides.outer, strides.inner)]
            assert 1 in (strides.outer, strides.inner)
            return np.ndarray((gemm.batch, outer, gemm.k), gemm.dtype, data, strides=steps)

        result = factor(windows[0], gemm.a, gemm.m) @ factor(windows[1], gemm.b, gemm.n).mT
        if gemm.bias:
            result += device.read(windows[2], 4 * gemm.n).view(gemm.dtype)
        device.write(windows[-1], result.reshape(-1).view(np.uint8))

    def replay(launch):
        if isinstance(launch.kernel, Gemm):
            return multiply(launch.kernel, launch.windows)
        return prepare([launch])()

    device.prepare = lambda launches: lambda: [replay(launch) for launch in launches]
    offer = lambda body: library_matmul("numpy", body, gpu.limits, bias=True)  # noqa: E731
    gpu.context.compiler.plugin_candidates = offer
    return gpu


@pytest.mark.parametrize(
    ("function", "shapes", "launches"),
    [
        (lambda a, b: a @ b, [(5, 7), (7, 3)], 1),
        (lambda a, b: a.T @ b.T, [(7, 5), (3, 7)], 1),
        (lambda a, b: a[:, :4] @ b, [(5, 7), (4, 1)], 1),
        (lambda a, b: a @ b, [(5, 1), (1, 3)], 1),
        (lambda a, b: a @ b, [(5, 7), (2, 7, 3)], 1),
        (lambda a, b, c: a @ b + c, [(2, 5, 7), (7, 3), (3,)], 1),
        (lambda a, b, c: abs(a @ b + c), [(5, 7), (7, 3), (3,)], 2),
        (lambda a, b, c: a @ b + c, [(3, 7), (7, 3), (3, 1)], 2),
        (lambda a, b: a[1:] @ b, [(5, 7), (7, 3)], 2),
        (lambda a, b: (a * 2) @ b + a[:, :1], [(5, 7), (7, 4)], 3),
    ],
)
def test_views_become_strides_and_other_work_becomes_maps(with_library, function, shapes, launches):
    inputs = [normal(*shape) for shape in shapes]
    program = with_library.compile(pt.jit(function).tape(*inputs), candidate="numpy")
    close(program(*inputs), function(*inputs))
    assert [kernel.parts for kernel in program.kernels] == [("matmul: numpy",)] * launches
