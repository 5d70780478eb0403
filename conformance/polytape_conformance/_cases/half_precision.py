"""Cases for the fp16 and bf16 kernels on matrix units that no single op's samples reach."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.helpers import check_result, normal
from polytape_conformance._compare import compare, widened
from polytape_conformance._harness import SMALL_GPU, Cases, DeviceUnderTest

CASES = Cases("edge")


def _check(
    dut: DeviceUnderTest, function: Callable[..., pt.Tensor], *inputs: np.ndarray, terms: int
) -> None:
    """Check every candidate on a device with matrix units, and only the default on any other."""
    has_units = bool(dut.engine(**SMALL_GPU).limits.matrix_units)
    check_result(dut, function, *inputs, terms=terms, every_candidate=has_units, **SMALL_GPU)


@CASES.needing("float16")
def matrix_unit_skinny_gemm(dut: DeviceUnderTest) -> None:
    inputs = (x.astype(pt.float16) for x in (normal(5, 264), normal(21, 264), normal(21)))
    _check(dut, F.linear, *inputs, terms=264)


@CASES.needing("bfloat16")
def matrix_unit_gemm_of_padded_and_transposed_operands(dut: DeviceUnderTest) -> None:
    def product(a: pt.Tensor, b: pt.Tensor) -> pt.Tensor:
        return F.relu(a.T @ F.pad(b, (8, 0, 1, 1)))

    inputs = (x.astype(pt.bfloat16) for x in (normal(74, 72), normal(72, 32)))
    _check(dut, product, *inputs, terms=74)


@CASES.needing("bfloat16")
def matrix_unit_attention_skips_masked_blocks(dut: DeviceUnderTest) -> None:
    """The first sequence has no keys, and the second has a gap. The result is read heads-last."""

    def attend(*operands: pt.Tensor) -> pt.Tensor:
        q, key, v, mask = operands
        return pt.moveaxis(F.scaled_dot_product_attention(q, key, v, mask), 1, 2)

    q, key, v = (normal(2, 2, *x).astype(pt.bfloat16) for x in ((9, 8), (400, 8), (400, 16)))
    mask = np.zeros((2, 1, 1, 400), bool)
    mask[1, ..., 70:100] = mask[1, ..., 390:] = True
    _check(dut, attend, q, key, v, mask, terms=48)


@CASES.needing("float16")
def matrix_unit_attention_with_wide_grouped_heads(dut: DeviceUnderTest) -> None:
    def attend(q: pt.Tensor, cache: pt.Tensor, mask: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(q, cache[0], cache[1], mask, enable_gqa=True)

    q, cache = (x.astype(pt.float16) for x in (normal(4, 5, 256), normal(2, 2, 20, 256)))
    _check(dut, attend, q, cache, np.arange(20) < 17, terms=276)


@CASES.needing("float16")
def matrix_unit_attention_with_a_dynamic_length(dut: DeviceUnderTest) -> None:
    """Lengths end before, at and after the end of a block, for each size of block."""

    def attend(x: pt.Tensor, keep: pt.Tensor) -> pt.Tensor:
        q, key, v = pt.unstack(pt.permute_dims(x, (2, 0, 3, 1, 4)))
        mask = keep[:, None, None]
        bias = pt.where(mask, 0, -3e4).astype(x.dtype)
        written_out = F.softmax(q @ key.mT * 0.25 + bias, -1) @ v
        return pt.stack([written_out, F.scaled_dot_product_attention(q, key, v, mask)])

    def inputs(length: int) -> tuple[np.ndarray, np.ndarray]:
        keep = np.tile(np.arange(length) % 5 != 3, (2, 1))
        keep[1, length // 2 + 1 :] = False
        return normal(2, length, 3, 2, 16).astype(pt.float16), keep

    axes = "batch", "length"
    with dut.engine(**SMALL_GPU).activate() as engine:
        tape = pt.jit(attend, dynamic={"x": axes, "keep": axes}).tape(*inputs(70))
        program = engine.compile(tape)
        names = [name for name in program.candidates if name.startswith("flash-tensor")]
        programs = {name: engine.compile(tape, candidate=name) for name in names}
    for length in (5, 63, 64, 65, 96, 128, 129, 200, 257):
        x, keep = inputs(length)
        with dut.engine("reference").activate():
            expected = attend(pt.asarray(widened(x)), pt.asarray(keep)).numpy()
        for name, compiled in {"default": program, **programs}.items():
            compare(f"{length} keys by {name}", compiled(x, keep).numpy(), expected, 16 + length)
