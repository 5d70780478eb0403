"""Long kernels compile, and deeply nested ones are refused with a clear error."""

from contextlib import ExitStack

import numpy as np
import pytest

import polytape as pt
from polytape import kernel as k
from polytape import op
from polytape._kernel import ir
from polytape._kernel.builder import Builder


def test_a_chain_of_scalars_can_be_of_any_length(gpu):
    @op.elementwise(reference=lambda x: x + 1500, kinds="i")
    def counted(x):
        for _ in range(1500):
            x = x + 1
        return x

    assert counted(np.int32([1, -7])).tolist() == [1501, 1493]


def test_an_index_that_nests_too_deeply_is_refused():
    with (
        pytest.raises(pt.CompileError, match="nests too deeply"),
        Builder(ir.KernelBody(99, 1)).active(),
    ):
        i = k.thread()
        for _ in range(2000):
            i = (i * 7 + 3) % 99
        k.scalar(i)


def test_blocks_that_nest_too_deeply_are_refused():
    with Builder(ir.KernelBody(1, 1)).active(), ExitStack() as blocks:
        for _ in range(60):
            blocks.enter_context(k.loop(2))
        with pytest.raises(pt.CompileError, match="at most 60 deep"):
            blocks.enter_context(k.loop(2))
