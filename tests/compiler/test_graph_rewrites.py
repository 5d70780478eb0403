"""The graph rewrites, on plans that are made without a driver."""

import numpy as np

from tests.compiler.programs import PROGRAMS, merged_heads
from tests.compiler.support import groups, planned


def test_dead_repeated_and_constant_work_is_removed():
    assert groups(planned(*PROGRAMS["redundant"])) == ["exp_add"]


def test_a_large_gemm_operand_without_strides_is_made_contiguous_once():
    def copies(length, **changes):
        q = np.broadcast_to(np.float16(0), (2, 12, length, 64))
        weight = np.broadcast_to(np.float16(0), (768, 768))
        return sum("laid_out" in x for x in groups(planned(merged_heads, q, weight, **changes)))

    assert (copies(1024), copies(16), copies(1024, matrix_units=())) == (1, 0, 0)
