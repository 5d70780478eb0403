"""The templates are right for every size of subgroup, and for few threads and registers."""

from dataclasses import replace

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from polytape.plugin import DeviceSpec
from tests.compiler.support import checked, planned
from tests.compiler.test_templates import check_candidates
from tests.support import UNCHAINED, normal, open_engine

MOBILE = {"costs": DeviceSpec.typical("mobile").costs, "local_bytes": 16384}
SHUFFLE = """var<workgroup> exchanged: array<u32, 256>;
fn exchange(word: u32, thread: u32, mask: u32) -> u32 {
  exchanged[thread] = word;
  workgroupBarrier();
  let found = exchanged[thread ^ mask];
  workgroupBarrier();
  return found;
}
"""


def with_emulated_shuffles(device):
    """Make the whole workgroup one subgroup, whose shuffles go through workgroup memory."""

    class Emulating(device.dialect):
        OPS = device.dialect.OPS | {
            "shuffle_xor": "bitcast<{T}>(exchange(bitcast<u32>({0}), thread, u32({1})))"
        }

        def frame(self, name, body):
            return super().frame(name, body) + SHUFFLE

    device.dialect = Emulating
    return device


def shuffling(x, weight, q, cache, mask):
    """Run each template that shuffles: rows, columns, GEMV with a prologue, and decoding."""
    attention = F.scaled_dot_product_attention(q, cache, cache, mask)
    return F.softmax(weight, 1), x.T.max(0), F.linear(F.layer_norm(x, 520), weight), attention


@pytest.mark.parametrize(
    ("subgroup", "threads"),
    [(16, 256), (32, 256), (64, 256), (128, 256), (128, 32), (64, 6)],
)
def test_large_subgroups_are_right_even_in_smaller_workgroups(subgroup, threads):
    # The emulation has barriers, so the mask leaves every subgroup some keys in every step.
    inputs = normal(3, 520), normal(17, 520) / 8, normal(1, 1, 16), normal(1, 1024, 16)
    limits = UNCHAINED | {"subgroup": subgroup, "threads": threads, "local_bytes": 16384}
    with open_engine("webgpu", limits=limits, wrap=with_emulated_shuffles):
        program = checked(shuffling, *inputs, np.arange(1024) % 3 > 0, tolerance=1e-4)
        assert "decoding" in str([kernel.parts for kernel in program.kernels])


@pytest.mark.parametrize("subgroup", [1, 4, 8])
def test_real_subgroups_may_be_larger_than_the_spec_says(subgroup, engines):
    subgroup = min(subgroup, engines("webgpu").limits.subgroup)
    inputs = normal(3, 520), normal(17, 520) / 8, normal(2, 1, 32), normal(2, 700, 32)
    with open_engine("webgpu", limits=UNCHAINED | {"subgroup": subgroup, "threads": 64}):
        checked(shuffling, *inputs, np.arange(700) < 333, tolerance=1e-4)


@pytest.mark.parametrize(
    ("subgroup", "depth", "width", "keys"),
    [(1, 128, 128, 150), (4, 256, 256, 70), (4, 72, 132, 9), (1, 100, 20, 333)],
)
def test_a_head_that_is_too_large_for_a_subgroup_is_summed_in_workgroup_memory(
    backend, engines, subgroup, depth, width, keys
):
    q, k, v = normal(2, 2, depth), normal(1, keys, depth), normal(1, keys, width)
    mask = np.arange(keys) < np.array([[0], [keys * 2 // 3]])
    k[:, ~mask[1]] = v[:, ~mask[1]] = np.nan

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    subgroup = min(subgroup, engines(backend).limits.subgroup)
    limits = UNCHAINED | {"subgroup": subgroup, "threads": 64, "cores": 1}
    with open_engine(backend, limits=limits) as engine:
        check_candidates(engine, "decoding", attend, q, k, v, mask)


@pytest.mark.parametrize("subgroup", [1, 4, 8, 16, 32, 64, 128])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_every_subgroup_size_keeps_the_decoding_kernel(subgroup, depth):
    q, cache = np.zeros((8, 1, depth), np.float32), np.zeros((8, 1024, depth), np.float32)
    for threads in (64, 256):
        changes = {"spec": "webgpu-default", "subgroup": subgroup, "threads": threads}
        first, *_ = planned(F.scaled_dot_product_attention, q, cache, cache, **changes).dispatches
        assert "decoding" in first.summary.parts[0]


def test_split_kv_follows_the_cost_of_a_launch():
    q, cache = np.zeros((1, 1, 64), np.float32), np.zeros((1, 1024, 64), np.float32)

    def workgroups(launch_seconds):
        costs = replace(DeviceSpec.typical("integrated").costs, launch_seconds=launch_seconds)
        changes = {"spec": "webgpu-default", "costs": costs}
        plan = planned(F.scaled_dot_product_attention, q, cache, cache, **changes)
        return plan.dispatches[0].grid[0]

    assert workgroups(1e-3) == 1 < workgroups(1e-5)


@pytest.mark.parametrize("tiling", ["64x32x16", "32x32x32", "32x32x16", "16x16x32", "16x16x16"])
def test_the_small_gemm_tilings_are_right(tiling):
    with open_engine("webgpu", limits=UNCHAINED | MOBILE | {"threads": 128}) as engine:
        check_candidates(engine, f"tiled-{tiling}", pt.matmul, normal(70, 75), normal(75, 36))


def test_flash_attention_takes_fewer_queries_where_workgroup_memory_is_small():
    with open_engine("webgpu", limits=UNCHAINED | {"local_bytes": 16384}) as engine:
        inputs = normal(1, 70, 8), normal(1, 90, 8), normal(1, 90, 12)
        (program,) = check_candidates(engine, "flash-16x4", F.scaled_dot_product_attention, *inputs)
        assert program.kernels[0].parts[0].endswith("flash-16x4")
