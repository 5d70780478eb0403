"""An integer sum or product either gives the exact result or raises."""

import itertools
import math

import numpy as np
import pytest

import polytape as pt
from polytape.nn import functional as F
from tests.support import open_engine

INT32_MAX = 2**31 - 1
ONES = np.ones(2, np.int32)


def outcome(function, *arrays):
    try:
        return function(*map(pt.asarray, arrays)).tolist()
    except pt.DTypeError:
        return "overflow"


def expected_outcome(numbers, dtype):
    bounds = np.iinfo(dtype)
    return (
        numbers
        if all(bounds.min <= x <= bounds.max for x in np.ravel(np.array(numbers, object)))
        else "overflow"
    )


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64, np.uint64])
def test_a_total_raises_exactly_when_it_does_not_fit(reference, dtype):
    rng, bounds = np.random.default_rng(0), np.iinfo(dtype)
    root = 2 ** (bounds.bits // 2)
    edges = [
        bounds.min,
        bounds.max,
        bounds.max - 1,
        bounds.max // 2 + 1,
        root,
        root // 2,
        root - 1,
        0,
        1,
        2,
    ]
    edges += [-bounds.max, -root, -1] if bounds.min else []
    for _ in range(200):
        x = rng.choice(np.array(edges, dtype), rng.integers(1, 6))
        terms = x.tolist()
        assert outcome(pt.sum, x) == expected_outcome(sum(terms), dtype)
        assert outcome(pt.prod, x) == expected_outcome(math.prod(terms), dtype)
        assert outcome(pt.cumulative_sum, x) == expected_outcome(
            [*itertools.accumulate(terms)], dtype
        )
        running = [*itertools.accumulate(terms, int.__mul__)]
        assert outcome(pt.cumulative_prod, x) == expected_outcome(running, dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, pt.jit], ids=["eager", "jit"])
def test_cancellation_in_a_long_sum_is_not_mistaken_for_overflow(engine, wrap):
    x, total = np.repeat(np.int32([INT32_MAX, -INT32_MAX]), 70_000), wrap(pt.sum)
    x[-1] = 0
    assert outcome(total, x) == INT32_MAX
    x[-1] = 1
    assert outcome(total, x) == "overflow"
    x[-2:] = 0, -INT32_MAX + 2  # The true sum is INT32_MAX + 2.
    assert outcome(total, x) == "overflow"


def test_narrow_integers_overflow_32_bits_too(reference):
    assert outcome(pt.sum, np.full(65_537, 65_535, np.uint16)) == 2**32 - 1
    assert outcome(pt.sum, np.full(65_538, 65_535, np.uint16)) == "overflow"
    assert outcome(pt.prod, np.int8([100] * 5)) == "overflow"
    assert outcome(pt.prod, np.int8([100] * 40 + [0])) == 0


SUMMING_OPS = {
    "rows": lambda x: pt.stack([x * 0, x]).sum(1, keepdims=True)[1, 0],
    "cumulative_sum": lambda x: pt.cumulative_sum(x)[1],
    "matmul": lambda x: x @ ONES,
    "vecdot": lambda x: pt.vecdot(x, ONES),
    "tensordot": lambda x: pt.tensordot(x, ONES, axes=1),
    "trace": lambda x: pt.einsum("ii", pt.stack([x, x])),
    "linear": lambda x: F.linear(x[:1], ONES[None, :1], x[1:])[0],
    "conv1d": lambda x: F.conv1d(x[None], ONES[None, None])[0, 0],
    "fold": lambda x: F.fold(pt.stack([x, x]), (1, 3), (1, 2))[0, 0, 1],
    "scatter_add": lambda x: pt.scatter_add(pt.zeros(1, dtype=pt.int32), [0, 0], x)[0],
}


@pytest.mark.parametrize("function", SUMMING_OPS.values(), ids=SUMMING_OPS)
def test_every_op_that_sums_is_checked(engine, function):
    call = pt.jit(function)
    assert outcome(call, np.int32([INT32_MAX - 1, 1])) == INT32_MAX
    assert outcome(call, np.int32([INT32_MAX, 1])) == "overflow"


def test_a_product_is_checked_on_the_device(engine):
    call = pt.jit(pt.prod)
    assert outcome(call, np.int32([65536, -32768] + [1] * 8)) == -(2**31)
    assert outcome(call, np.int32([65536, 32768] + [1] * 8)) == "overflow"
    assert outcome(call, np.int32([INT32_MAX] * 10)) == "overflow"
    assert outcome(call, np.int32([INT32_MAX] * 9 + [0])) == 0


def test_overflow_in_the_terms_of_a_matmul_is_detected(reference):
    assert outcome(pt.matmul, np.int8([100, 100]), np.int8([1, 1])) == "overflow"
    assert outcome(pt.matmul, np.int8([100, 100]), np.int8([2, -1])) == 100
    assert outcome(pt.matmul, np.int32([2**30 + 4, -(2**30)]), np.int32([2**30] * 2)) == "overflow"
    assert outcome(lambda x: pt.einsum("i,i,i", x, x, x), np.int32([65536])) == "overflow"


def test_the_error_names_the_op_and_the_remedy(reference):
    with pytest.raises(
        pt.DTypeError, match=r"sum: .* int32: pass a wider dtype=.*test_overflow.py"
    ):
        pt.arange(100_000).sum().item()
    large = pt.asarray(np.int64([2**62] * 2))
    with pytest.raises(pt.DTypeError, match="int64: pass a float dtype="):
        large.sum().item()
    with pytest.raises(pt.DTypeError, match="int64: convert the operands to a float dtype"):
        (large @ large).item()


def test_a_given_dtype_and_elementwise_arithmetic_wrap(engine):
    x = pt.asarray([INT32_MAX, 1])
    assert x.sum(dtype=pt.int32).item() == (x[0] + 1).item() == -(2**31)
    assert x.sum(dtype=pt.int64).item() == 2**31


def test_the_checks_need_no_64_bit_dtype(backend):
    narrow = frozenset({"bool", "int32", "uint32", "float32"})
    with open_engine(backend, limits={"dtypes": narrow}):
        for function in (pt.sum, pt.prod, pt.cumulative_sum, lambda x: x @ x):
            assert outcome(pt.jit(function), np.int32([INT32_MAX, 2])) == "overflow"
