"""The graph rewrites, on plans that are made without a driver."""

import numpy as np

from polytape.nn import functional as F
from tests.compiler.programs import PROGRAMS, merged_heads
from tests.compiler.support import groups, planned


def test_dead_repeated_and_constant_work_is_removed():
    assert groups(planned(*PROGRAMS["redundant"])) == ["exp_add"]


def copies(function, length, **changes):
    q = np.broadcast_to(np.float16(0), (2, 12, length, 64))
    weight = np.broadcast_to(np.float16(0), (768, 768))
    return sum("laid_out" in x for x in groups(planned(function, q, weight, **changes)))


def test_a_large_gemm_operand_without_strides_is_made_contiguous_once():
    assert (copies(merged_heads, 1024), copies(merged_heads, 16)) == (1, 0)
    assert not copies(merged_heads, 1024, matrix_units=())


def test_attention_stores_its_heads_as_the_next_gemm_reads_them():
    def layer(q, weight):
        return merged_heads(F.scaled_dot_product_attention(q, q, q), weight)

    assert not copies(layer, 1024)
