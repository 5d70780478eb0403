"""The interpreter, which the reference backend and the host fallback use."""

import tracemalloc

import numpy as np

import polytape as pt


def test_an_elementwise_op_on_a_large_broadcast_takes_no_memory(reference):
    def total(x, y):
        wide = pt.broadcast_to(x, (2**23, 3)).astype(pt.float64)
        return (wide * y + 1).sum(0)

    tracemalloc.start()
    try:
        found = pt.jit(total)(np.float32([1, 2, 3]), np.float64([2, 2, 0])).tolist()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == [3 * 2**23, 5 * 2**23, 2**23] and peak < 2**24
