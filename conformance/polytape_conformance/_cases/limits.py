"""Cases that reach a device's limits on grids, loops, bindings and index width."""

from __future__ import annotations

import functools

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.helpers import check_result, normal
from polytape_conformance._compare import compare, expect
from polytape_conformance._harness import SMALL_GPU, Cases, DeviceUnderTest

CASES = Cases("edge")


@CASES
def grid_limit(dut: DeviceUnderTest) -> None:
    check_result(dut, F.softmax, np.zeros((65536, 2), np.float32))
    check_result(dut, pt.matmul, normal(65536, 1, 1), normal(65536, 1, 1)[::-1])
    check_result(dut, lambda x: F.softmax(x + 1), normal(300, 70), terms=70, grid=13, **SMALL_GPU)


@CASES
def loop_limit(dut: DeviceUnderTest) -> None:
    ones = np.ones(200_000, np.float32)
    for limits in ({}, SMALL_GPU):
        check_result(dut, pt.sum, ones, **limits)
        check_result(dut, pt.matmul, ones, ones, **limits)
        check_result(dut, F.softmax, normal(200_000), terms=64, **limits)
        check_result(dut, lambda x: x.sum(0), np.ones((70_001, 3), np.float32), **limits)


@CASES
def loop_limit_of_scans_sorts_and_attention(dut: DeviceUnderTest) -> None:
    ones, x = np.ones(200_000, np.float32), normal(70_001)
    check_result(dut, pt.cumulative_sum, ones, expected=np.arange(1, 200_001))
    check_result(dut, pt.sort, x, expected=np.sort(x))
    check_result(
        dut,
        lambda i: pt.scatter_add(pt.zeros(2), i, 1),
        np.ones(70_001, np.int32),
        expected=[0, 70_001],
    )
    keys = normal(70_001, 4)
    check_result(dut, F.scaled_dot_product_attention, normal(2, 4), keys, keys + 1, terms=70_001)


@CASES
def binding_size(dut: DeviceUnderTest) -> None:
    small = {"binding_bytes": 1 << 16, **SMALL_GPU}
    check_result(dut, lambda x: x + 1, normal(2**15 + 1), **small)
    check_result(dut, lambda x: F.layer_norm(x, 100), normal(400, 100), terms=100, **small)
    check_result(dut, F.linear, normal(5, 40), normal(900, 40), terms=40, **small)
    tokens = np.array([0, 899, 450, 3, 700], np.int32)
    check_result(dut, F.embedding, tokens, normal(900, 40), **small)
    gradient = pt.grad(lambda table, tokens: (F.embedding(tokens, table) ** 2).sum())
    check_result(dut, gradient, normal(900, 40), tokens, **small)


@CASES
def larger_than_a_real_binding(dut: DeviceUnderTest) -> None:
    with dut.engine().activate():
        twos = (pt.ones(2**25 + 1) + 1).numpy()
    expect(twos.min() == twos.max() == 2, f"ones + 1 is between {twos.min()} and {twos.max()}")


@CASES
def binding_count(dut: DeviceUnderTest) -> None:
    def total(*terms: pt.Tensor) -> pt.Tensor:
        return functools.reduce(pt.add, terms)

    check_result(dut, total, *normal(20, 33), terms=20, bindings=8)
    check_result(dut, lambda *parts: pt.concat(parts), *normal(9, 33), bindings=8)


@CASES
def small_state_shares_bindings(dut: DeviceUnderTest) -> None:
    with dut.engine(bindings=8).activate():
        state = [pt.asarray(np.full(3 + i, i, np.float32)) for i in range(20)]

        @pt.jit
        def step() -> None:
            for tensor in state:
                tensor.assign(tensor * 2 + 1)

        step()
        before = state[5].detach()
        step()
        compare("a copy from between the steps", before.numpy(), np.full(8, 11))
        for i, tensor in enumerate(state):
            compare(f"tensor {i}", tensor.numpy(), np.full(3 + i, 4 * i + 3))
        expect(len(step.program().kernels) <= 1, "the updates are not one kernel")


@CASES
def short_launches_wait_for_each_other(dut: DeviceUnderTest) -> None:
    """Each sum reads what all workgroups wrote before it, so one stale element spreads to all."""

    def step(x: pt.Tensor) -> None:
        y = x
        for axis in (0, 1) * 6:
            sums = (y.astype(pt.int32).sum(axis, keepdims=True) % 101).astype(x.dtype)
            y = (y * 3 + sums) % 101
        x.assign(y)

    def run_steps(engine: pt.Engine, start: np.ndarray) -> np.ndarray:
        with engine.activate():
            state = pt.asarray(start)
            replay = pt.jit(lambda: step(state))
            for _ in range(200):
                replay()
            return state.numpy()

    for dtype in (np.int32, np.float16):
        start = np.random.default_rng(0).integers(101, size=(96, 130)).astype(dtype)
        found = run_steps(dut.engine(), start)
        expected = run_steps(dut.engine("reference"), start)
        compare(f"the {start.dtype} state", found.astype(np.int32), expected.astype(np.int32))


@CASES
def matmul_layouts(dut: DeviceUnderTest) -> None:
    """Covers partial tiles, transposed operands, and a fused prologue and epilogue."""

    def function(a: pt.Tensor, b: pt.Tensor, bias: pt.Tensor) -> pt.Tensor:
        return F.relu((a * 2).T @ b.T + bias)

    inputs = normal(84, 132), normal(140, 84), normal(140)
    check_result(dut, function, *inputs, terms=84, every_candidate=True, **SMALL_GPU)


@CASES
def decoder_layer(dut: DeviceUnderTest) -> None:
    """Covers a GEMV of several vectors, with the merge of split-KV or a norm as its prologue."""

    def function(q: pt.Tensor, cache: pt.Tensor, mask: pt.Tensor, weight: pt.Tensor) -> pt.Tensor:
        heads = F.scaled_dot_product_attention(q, cache, cache, mask, enable_gqa=True)
        hidden = F.linear(heads.reshape(3, 64), weight)
        return F.linear(F.layer_norm(hidden, 64), weight[:37]) + hidden[:, :37]

    mask = np.arange(4500) < np.array([1, 2000, 4500]).reshape(3, 1, 1, 1)
    inputs = normal(3, 4, 1, 16), normal(3, 1, 4500, 16), mask, normal(64, 64)
    check_result(dut, function, *inputs, terms=4500, every_candidate=True, cpu=False)


@CASES
def index_width(dut: DeviceUnderTest) -> None:
    """More than 2**31 elements give the correct result or an error, and indices never wrap."""
    size, engine = 2**31 + 5, dut.engine()
    with engine.activate():
        count = pt.jit(lambda x: pt.broadcast_to(x, size).sum()).tape(np.uint32(1))
        fill = pt.jit(lambda x: pt.broadcast_to(x, size) > 0).tape(np.float32(1))
    try:
        compare("a sum of ones", engine.run(count, 1).numpy(), size)
    except pt.CompileError as error:
        expect("32 bits" in str(error) or "needs" in str(error), f"unexpected: {error}")
    try:  # A device that runs whole graphs has no kernels, and so no such limit.
        expect(not engine.compile(fill).kernels, "a kernel with 32-bit indices was built")
    except pt.CompileError as error:
        expect("32 bits" in str(error) or "needs" in str(error), f"unexpected: {error}")


@CASES
def attention_stores_no_scores(dut: DeviceUnderTest) -> None:
    def attend(x: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)

    with dut.engine(**SMALL_GPU).activate():
        needed = pt.jit(attend).program(normal(2048, 16)).arena_bytes
    expect(needed < 2048 * 2048 // 4, f"2048 queries and keys take {needed} bytes of temporaries")
