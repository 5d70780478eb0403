"""Kernels at and under a device's limits."""

from __future__ import annotations

import functools

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.checks import agrees, normal
from polytape_conformance._compare import compare, expect
from polytape_conformance._harness import AS_GPU, Cases, Subject

CASES = Cases("edge")


@CASES
def grid_limit(subject: Subject) -> None:
    agrees(subject, F.softmax, np.zeros((65536, 2), np.float32))
    agrees(subject, pt.matmul, normal(65536, 1, 1), normal(65536, 1, 1)[::-1])
    agrees(subject, lambda x: F.softmax(x + 1), normal(300, 70), terms=70, grid=13, **AS_GPU)


@CASES
def loop_limit(subject: Subject) -> None:
    ones = np.ones(200_000, np.float32)
    for limits in ({}, AS_GPU):
        agrees(subject, pt.sum, ones, **limits)
        agrees(subject, pt.matmul, ones, ones, **limits)
        agrees(subject, F.softmax, normal(200_000), terms=64, **limits)
        agrees(subject, lambda x: x.sum(0), np.ones((70_001, 3), np.float32), **limits)


@CASES
def loop_limit_of_scans_sorts_and_attention(subject: Subject) -> None:
    ones, x = np.ones(200_000, np.float32), normal(70_001)
    agrees(subject, pt.cumulative_sum, ones, gives=np.arange(1, 200_001))
    agrees(subject, pt.sort, x, gives=np.sort(x))
    agrees(
        subject,
        lambda i: pt.scatter_add(pt.zeros(2), i, 1),
        np.ones(70_001, np.int32),
        gives=[0, 70_001],
    )
    keys = normal(70_001, 4)
    agrees(subject, F.scaled_dot_product_attention, normal(2, 4), keys, keys + 1, terms=70_001)


@CASES
def binding_size(subject: Subject) -> None:
    small = {"binding_bytes": 1 << 16, **AS_GPU}
    agrees(subject, lambda x: x + 1, normal(2**15 + 1), **small)
    agrees(subject, lambda x: F.layer_norm(x, 100), normal(400, 100), terms=100, **small)
    agrees(subject, F.linear, normal(5, 40), normal(900, 40), terms=40, **small)
    tokens = np.array([0, 899, 450, 3, 700], np.int32)
    agrees(subject, F.embedding, tokens, normal(900, 40), **small)
    slope = pt.grad(lambda table, tokens: (F.embedding(tokens, table) ** 2).sum())
    agrees(subject, slope, normal(900, 40), tokens, **small)


@CASES
def larger_than_a_real_binding(subject: Subject) -> None:
    with subject.engine().activate():
        twos = (pt.ones(2**25 + 1) + 1).numpy()
    expect(twos.min() == twos.max() == 2, f"ones + 1 is between {twos.min()} and {twos.max()}")


@CASES
def binding_count(subject: Subject) -> None:
    def total(*terms: pt.Tensor) -> pt.Tensor:
        return functools.reduce(pt.add, terms)

    agrees(subject, total, *normal(20, 33), terms=20, bindings=8)
    agrees(subject, lambda *parts: pt.concat(parts), *normal(9, 33), bindings=8)


@CASES
def small_state_shares_bindings(subject: Subject) -> None:
    with subject.engine(bindings=8).activate():
        state = [pt.asarray(np.full(3 + i, i, np.float32)) for i in range(20)]
        step = pt.jit(lambda: [tensor.assign(tensor * 2 + 1) for tensor in state] and None)
        step()
        before = state[5].detach()
        step()
        compare("a copy from between the steps", before.numpy(), np.full(8, 11))
        for i, tensor in enumerate(state):
            compare(f"tensor {i}", tensor.numpy(), np.full(3 + i, 4 * i + 3))
        expect(len(step.program().kernels) <= 1, "the updates are not one kernel")


@CASES
def short_launches_wait_for_each_other(subject: Subject) -> None:
    """Each sum reads what every workgroup wrote before it, and one stale element changes all."""

    def step(x: pt.Tensor) -> None:
        y = x
        for axis in (0, 1) * 6:
            sums = (y.astype(pt.int32).sum(axis, keepdims=True) % 101).astype(x.dtype)
            y = (y * 3 + sums) % 101
        x.assign(y)

    def stepped(engine: pt.Engine, start: np.ndarray) -> np.ndarray:
        with engine.activate():
            state = pt.asarray(start)
            replay = pt.jit(lambda: step(state))
            for _ in range(200):
                replay()
            return state.numpy()

    for dtype in (np.int32, np.float16):
        start = np.random.default_rng(0).integers(101, size=(96, 130)).astype(dtype)
        found = stepped(subject.engine(), start)
        expected = stepped(subject.engine("reference"), start)
        compare(f"the {start.dtype} state", found.astype(np.int32), expected.astype(np.int32))


@CASES
def matmul_layouts(subject: Subject) -> None:
    """Several tiles with ragged edges, from either layout, with work on the way in and out."""

    def function(a: pt.Tensor, b: pt.Tensor, bias: pt.Tensor) -> pt.Tensor:
        return F.relu((a * 2).T @ b.T + bias)

    inputs = normal(84, 132), normal(140, 84), normal(140)
    agrees(subject, function, *inputs, terms=84, every_candidate=True, **AS_GPU)


@CASES
def index_width(subject: Subject) -> None:
    """Work on over 2**31 elements is right or is refused, and never wraps."""
    size, engine = 2**31 + 5, subject.engine()
    with engine.activate():
        count = pt.jit(lambda x: pt.broadcast_to(x, size).sum()).tape(np.uint32(1))
        fill = pt.jit(lambda x: pt.broadcast_to(x, size) > 0).tape(np.float32(1))
    try:
        compare("a sum of ones", engine.run(count, 1).numpy(), size)
    except pt.CompileError as error:
        expect("32 bits" in str(error) or "needs" in str(error), f"unclear: {error}")
    try:  # A device that takes whole tapes has no kernels, and no such limit.
        expect(not engine.compile(fill).kernels, "a kernel with 32-bit indices was built")
    except pt.CompileError as error:
        expect("32 bits" in str(error) or "needs" in str(error), f"unclear: {error}")


@CASES
def attention_stores_no_scores(subject: Subject) -> None:
    def attend(x: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, is_causal=True)

    with subject.engine(**AS_GPU).activate():
        needed = pt.jit(attend).program(normal(2048, 16)).arena_bytes
    expect(needed < 2048 * 2048 // 4, f"2048 queries and keys take {needed} bytes of temporaries")
