"""The 64-bit division that replaces the driver's on NVIDIA's GPUs, run on any WebGPU device."""

import numpy as np
import pytest

import polytape as pt
from polytape.plugin import plan
from polytape_webgpu._dialect import NvidiaDialect
from tests.support import open_engine, saved_spec


def with_long_division(device):
    class Dialect(device.dialect):
        HELPERS = NvidiaDialect.HELPERS

    device.dialect = Dialect
    return device


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_long_division_is_exact(dtype):
    rng = np.random.default_rng(0)
    ends = [2**bits + step for bits in (1, 31, 32, 33, 63) for step in (-1, 0, 1)] + [2**64 - 1]
    spread = rng.integers(2**63, 2**64, 32, np.uint64) >> np.arange(0, 64, 2, dtype=np.uint64)
    values = np.concatenate([np.array(ends, np.uint64), spread]).view(dtype)
    a, b = values[:, None], values
    with open_engine("webgpu", wrap=with_long_division), np.errstate(over="ignore"):
        quotient, remainder = pt.jit(lambda a, b: (a // b, a % b))(a, b)
        np.testing.assert_array_equal(quotient.numpy(), a // b)
        np.testing.assert_array_equal(remainder.numpy(), a % b)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_nvidia_s_kernels_use_it(dtype):
    tape = pt.jit(pt.remainder).tape(np.ones(4, dtype), np.ones(4, dtype))
    (launch,) = plan(tape, saved_spec("h100-webgpu"), strict=True).dispatches
    assert NvidiaDialect.HELPERS["divide_u64"] in launch.code.text
