"""The tiled scan, sort and FFT. Small workgroups give short lines the paths of long ones."""

import functools

import numpy as np
import pytest

import polytape as pt
from polytape._ops.reduce.scans import segment_sums
from tests.compiler.support import checked, planned
from tests.support import UNCHAINED, normal, open_engine

SMALL = UNCHAINED | {"threads": 16, "local_bytes": 4096, "cores": 2}


@pytest.fixture(scope="module")
def small_engine():
    with open_engine("webgpu", limits=SMALL) as engine:
        yield engine


@pytest.fixture
def small(small_engine):
    with small_engine.activate():
        yield


def names(program):
    return {part.partition(": ")[2] for kernel in program.kernels for part in kernel.parts}


def with_ties(shape, dtype):
    """Return special values. As floats, they include NaNs of both signs with various payloads."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    x = rng.choice(pt.op.special_values(dtype), shape)
    if dtype.kind == "f":
        bits, sign = x.view(f"u{dtype.itemsize}"), 1 << (8 * dtype.itemsize - 1)
        noise = np.array([0, 1, 7, sign, sign + 3], bits.dtype)
        bits[np.isnan(x)] |= rng.choice(noise, np.isnan(x).sum())
        bits.flat[::17] = rng.choice(noise, bits.flat[::17].size)  # Zeros and subnormals.
    return x


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "descending"),
    [
        ((2500,), 0, "float32", False),
        ((2, 600), 1, "float32", True),
        ((600, 2), 0, "float64", True),
        ((700,), 0, "int64", False),
        ((5, 70, 7), 1, "int8", True),
        ((700, 3), 1, "uint32", False),
    ],
)
def test_a_sort_is_stable_and_keeps_every_bit(small, shape, axis, dtype, descending):
    x = with_ties(shape, dtype)
    with pt.Engine("reference"):
        order = pt.argsort(x, axis=axis, descending=descending).numpy()
    for function, expected in ((pt.argsort, order), (pt.sort, np.take_along_axis(x, order, axis))):
        program = pt.jit(functools.partial(function, axis=axis, descending=descending)).program(x)
        assert not any("from" in name for name in names(program))
        assert program(x).numpy().tobytes() == expected.tobytes()


def test_the_merge_passes_of_a_sort_share_their_kernels():
    dispatches = planned(pt.argsort, np.zeros(1 << 22, np.float32)).dispatches
    assert len(dispatches) > 10 and len({dispatch.code.name for dispatch in dispatches}) == 4


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((70_000,), 0, "float32"),
        ((9, 1001), 1, "int64"),
        ((1500, 3), 0, "complex64"),
        ((2, 50, 21), 1, "float64"),
        ((333, 7), 1, "int16"),
    ],
)
def test_a_scan_carries_its_totals_between_tiles(small, shape, axis, dtype):
    x = pt.op.random_array(np.random.default_rng(0), shape, np.dtype(dtype))
    if dtype == "int64":
        x *= 2**31 + 1
    program = pt.jit(lambda x: pt.cumulative_sum(x, axis=axis, dtype=x.dtype)).program(x)
    assert names(program) <= {"scan-tiles", "scan-lines"}
    expected = np.cumsum(x, axis, np.result_type(x, np.float64) if x.dtype.kind in "fc" else None)
    tolerance = 4 * np.finfo(dtype).eps * np.abs(x).sum() ** 0.5 if x.dtype.kind in "fc" else 0
    np.testing.assert_allclose(program(x).numpy(), expected, rtol=0, atol=4 * tolerance)


def test_segments_reach_across_tiles_and_stop_a_nan(small):
    x, starts = normal(2, 3000), np.zeros((2, 3000), bool)
    starts[0, [5, 6, 255, 256, 1400]] = starts[1, 2999] = True
    x[0, 300] = np.nan
    checked(lambda x, starts: segment_sums.apply(x, starts, axis=1), x, starts, tolerance=1e-4)


def test_a_long_sum_is_as_accurate_as_a_pairwise_one(gpu):
    x = np.full(1 << 20, 0.1, np.float32)
    np.testing.assert_allclose(pt.cumulative_sum(x).numpy(), np.cumsum(x, dtype=float), rtol=1e-6)


def test_a_product_combines_only_consecutive_elements(small):
    x = np.tile(np.float32([2.0**100, 2.0**-100]), 601)
    assert pt.cumulative_prod(x).tolist() == [2.0**100, 1] * 601


@pytest.mark.parametrize(
    ("shape", "axis", "dtype", "passes"),
    [
        ((3, 256), 1, "complex64", 1),
        ((45, 12), 1, "complex64", 1),
        ((2, 1001), 1, "complex64", 3),
        ((360, 5), 0, "complex64", 2),
        ((3, 105), 1, "complex128", 1),
    ],
)
def test_an_fft_takes_few_passes(small, shape, axis, dtype, passes):
    x = pt.op.random_array(np.random.default_rng(0), shape, np.dtype(dtype))
    program = pt.jit(lambda x: pt.fft.fft(x, axis=axis)).program(x)
    assert len(program.kernels) == passes and all("tiled" in name for name in names(program))
    expected = np.fft.fft(x.astype(complex), axis=axis)
    error = np.linalg.norm(program(x).numpy() - expected) / np.linalg.norm(expected)
    assert error < 2 * np.finfo(dtype).eps


@pytest.mark.parametrize(
    ("function", "shape", "dtype", "launches"),
    [
        (pt.fft.fft, (64, 4096), np.complex64, 1),
        (pt.fft.fft, (1 << 20,), np.complex64, 3),
        (pt.sort, (512, 4096), np.float32, 1),
        (pt.cumulative_sum, (512, 10_000), np.float32, 1),
        (pt.cumulative_sum, (1 << 22,), np.float32, 3),
    ],
)
def test_a_large_gpu_needs_few_launches(function, shape, dtype, launches):
    plan = planned(functools.partial(function, axis=-1), np.zeros(shape, dtype))
    assert len(plan.dispatches) <= launches
