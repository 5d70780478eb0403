"""Values and shapes that have broken other runtimes, with the correct results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from math import inf, nan
from typing import Any

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.helpers import check_raises, check_result, floats, normal
from polytape_conformance._compare import compare, expect, widened
from polytape_conformance._harness import SMALL_GPU, Cases, DeviceUnderTest

CASES = Cases("edge")


@CASES
def overflow_inside_a_function(dut: DeviceUnderTest) -> None:
    check_result(dut, pt.tanh, floats(-100, 100), expected=[-1, 1])
    column = np.array([[-100], [100]], np.float32)
    check_result(dut, lambda a, b: pt.tanh(a @ b), column, np.ones((1, 3), np.float32))


@CASES
def operands_near_the_largest_float(dut: DeviceUnderTest) -> None:
    """Their reciprocals are subnormal, and their squares and sums overflow."""
    x, y = floats(1.5e38, 2e38, 3.4e38, 9e37, 1e30), floats(-2e38, 2e38, 1e38, -3.4e38, 2.5e38)
    for unary in (pt.sqrt, pt.log, pt.log1p, pt.asinh, pt.acosh, pt.atan, pt.erf, F.silu):
        check_result(dut, unary, x)
    for binary in (pt.divide, pt.floor_divide, pt.remainder, pt.atan2, pt.logaddexp):
        check_result(dut, binary, x, y)
    check_result(dut, pt.hypot, x / 2, y / 2)
    check_result(dut, lambda x: x / 3e38, x)
    check_result(dut, lambda x: x**0.75, x)
    for unary in (lambda z: z / pt.conj(z), pt.sign, pt.log, pt.sqrt):
        check_result(dut, unary, x / 2 + y / 2 * 1j)


@CASES
def constants_do_not_hide_nan(dut: DeviceUnderTest) -> None:
    x = np.array([np.nan, np.inf, 1, -2], np.float32)
    for function in (lambda x: x * 0, lambda x: x - x, lambda x: x / 0, lambda x: ~(x >= 0) * 1.0):
        check_result(dut, function, x)


@CASES
def arithmetic_keeps_its_order(dut: DeviceUnderTest) -> None:
    """Fast math reassociates and factors, which erases what is added to an attention mask."""
    x, mask = floats(1, 2), floats(1, 0)
    for masked in (
        lambda x, m: x + (1 - m) * -1e9,
        lambda x, m: x * m + -1e9 * (1 - m),
        lambda x, m: x + (m - 1) * 1e9,
        lambda x, m: x - (m * -1e9 + 1e9),
        lambda x, m: (x[:, None] @ pt.ones((1, 3)))[:, 0] + (1 - m) * -1e9,
    ):
        check_result(dut, masked, x, mask, expected=[1, -1e9])
    check_result(dut, lambda x, m: F.softmax(x + (1 - m) * -3.4e38), x, mask, expected=[1, 0])
    large = floats(1e9, 1e20)
    check_result(dut, lambda x, y: (x + y) - y, x, large, expected=[0, 0])
    check_result(dut, lambda x: (x * 0.3 + 2.0**23) - 2.0**23, x, expected=[0, 1])
    check_result(dut, lambda x: x * 1e-30 * 1e-30, floats(1e30), expected=[1e-30])
    check_result(dut, lambda x, m: x * m + x * 0.5 * m, floats(-3e38), floats(0), expected=[0])
    check_result(dut, lambda x, y: (x - y).sum(), *[np.full(64, 1e9, np.float32)] * 2, expected=0)
    check_result(dut, lambda x, m: (x + (1 - m) * -1e9).sum(), x, floats(1, 1), expected=3)
    check_result(dut, lambda x, y: x * y / y, large, large, expected=[1e9, inf])


@CASES
def computed_nans_and_infinities_are_seen(dut: DeviceUnderTest) -> None:
    """Fast math assumes that no operation gives one, and so removes the tests for them."""
    x = floats(1, 1e30)
    check_result(dut, lambda x: pt.isinf(x * x), x, expected=[False, True])
    check_result(dut, lambda x, y: pt.isnan(pt.exp(x) - pt.exp(y)), x, x, expected=[False, True])
    check_result(dut, lambda x: pt.maximum(pt.sqrt(2 - x), 0), x, expected=[1, nan])
    check_result(dut, lambda x: pt.isfinite(pt.exp(x).sum()), x, expected=False)


@CASES
def exact_quotients(dut: DeviceUnderTest) -> None:
    """Multiplying by a reciprocal is off by one ulp here, and gives a constant row a variance."""
    integers = np.arange(1.0, 201)
    with dut.engine().activate() as engine:
        for dtype in sorted({"float32", "float64"} & engine.limits.dtypes):
            x, products = (
                pt.asarray(a, dtype=dtype) for a in (integers, np.outer(integers, integers))
            )
            errors = pt.jit(lambda x, p: [p / x - x[:, None], *(p[n - 1] / n - x for n in (3, 49))])
            expect(not any(e.numpy().any() for e in errors(x, products)), f"inexact in {dtype}")


@CASES.needing("float16")
def overflow_inside_a_half(dut: DeviceUnderTest) -> None:
    check_result(dut, pt.tanh, np.array([12, -12], np.float16), expected=[1, -1])
    big = np.array([200, 300], np.float16)
    check_result(dut, lambda x: x * x / x, big, expected=[200, inf])
    check_result(dut, pt.mean, np.full(5000, 100, np.float16), expected=100)
    check_result(
        dut,
        pt.matmul,
        *np.ones((2, 5000), np.float16),
        expected=5000,
        every_candidate=True,
        **SMALL_GPU,
    )


@CASES.needing("int8")
def narrow_integers_wrap_between_ops(dut: DeviceUnderTest) -> None:
    check_result(
        dut, lambda x: (x * x) // 2 + (x + x < 0), np.array([100, 3], np.int8), expected=[9, 4]
    )


@CASES
def min_and_max_of_negated_integers(dut: DeviceUnderTest) -> None:
    """A compiler that fuses several of them into one instruction can drop a negation."""
    rows = -np.random.default_rng(0).integers(1, 40000, (64, 12), np.int32)
    for x in (rows[0], rows, -rows, rows.astype(np.uint32)):
        check_result(dut, lambda x: pt.min(-x, axis=-1), x, cpu=False)
        check_result(dut, lambda x: pt.max(-x, axis=-1), x, cpu=False)
    check_result(dut, lambda a, b, c: pt.maximum(pt.maximum(abs(a), -b), c * -1), *rows[:3])


@CASES.needing("int64", "uint64")
def wide_division_beside_other_work(dut: DeviceUnderTest) -> None:
    """A driver's routine for 64-bit division can break the kernel that it is linked into."""
    x = np.array([5, -65535, 2**40 + 1, -(2**63), 2**63 - 1], np.int64)
    check_result(dut, lambda x, y: (x % -4) | (y % -257), x, x[::-1])
    check_result(dut, lambda x, y: pt.sign((x // y).astype(pt.int16)), *[x.view(np.uint64)] * 2)


@CASES
def a_languages_own_operators(dut: DeviceUnderTest) -> None:
    check_result(dut, pt.pow, floats(-2, -2, 0, -2), floats(2, 3, 0, 0.5), expected=[4, -8, 1, nan])
    check_result(dut, pt.round, floats(0.5, 1.5, 2.5, -2.5), expected=[0, 2, 2, -2])
    a, b = np.array([[-7, 7, -(2**31), 5], [2, -2, -1, 0]], np.int32)
    check_result(dut, pt.floor_divide, a, b, expected=[-4, -4, -(2**31), 0])
    check_result(dut, pt.remainder, a, b, expected=[1, -1, 0, 0])


@CASES
def literals_among_the_operands(dut: DeviceUnderTest) -> None:
    """A shader compiler may reject constant overflows, divisions by zero and overlong shifts."""
    integers = np.array([-7, 7], np.int32)
    check_result(dut, lambda x: x // 0 + x % 0 + (x << 40) + (x >> 40) + x // -(2**31), integers)
    check_result(dut, lambda x: pt.hypot(x, 1e30) + pt.copysign(inf, x), floats(1, -2))
    check_result(dut, lambda x: pt.nextafter(x, nan) * pt.logaddexp(x, -inf) % 0, floats(1, -2))


@CASES
def nothing_to_normalize(dut: DeviceUnderTest) -> None:
    inputs, mask = normal(3, 2, 4), np.array([[False, False], [True, False]])

    def attend(x: pt.Tensor, mask: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(x[0], x[1], x[2], mask)

    check_result(dut, attend, inputs, mask, expected=[np.zeros(4), inputs[2, 0]])
    gradient = pt.grad(lambda x, mask: attend(x, mask)[0].sum())
    check_result(dut, gradient, inputs, mask, expected=np.zeros(inputs.shape))
    check_result(dut, F.softmax, floats(-inf, -inf), expected=[nan, nan])


@CASES
def masked_garbage_does_not_leak(dut: DeviceUnderTest) -> None:
    query, cache = normal(2, 1, 8), normal(2, 2, 200, 8)
    with dut.engine("reference").activate():
        clean = F.scaled_dot_product_attention(query.astype(float), *cache[:, :, :77]).numpy()
    cache[:, :, 77:] = nan

    def decode(query: pt.Tensor, cache: pt.Tensor, position: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(query, cache[0], cache[1], pt.arange(200) <= position)

    inputs = query, cache, np.array(76, np.int32)
    check_result(dut, decode, *inputs, expected=clean, terms=85, every_candidate=True, **SMALL_GPU)


@CASES
def nan_in_a_reduction(dut: DeviceUnderTest) -> None:
    x = floats(1, nan, 2)
    for function, result in ((pt.max, nan), (pt.min, nan), (pt.argmax, 1), (pt.argmin, 1)):
        check_result(dut, function, x, expected=result)
    check_result(dut, pt.sort, x, expected=[1, 2, nan])


@CASES
def ties_go_to_the_first(dut: DeviceUnderTest) -> None:
    x = floats(0, 2, -0.0, 2, 0)
    check_result(dut, lambda x: pt.stack([x.argmax(), x.argmin()]), x, expected=[1, 0])
    check_result(dut, lambda x: pt.topk(x, 4).indices, x, expected=[1, 3, 0, 2])
    gradient = pt.grad(lambda x: F.max_pool1d(x[None], 5).sum())
    check_result(dut, gradient, x, expected=[0, 1, 0, 0, 0])


@CASES
def window_arithmetic(dut: DeviceUnderTest) -> None:
    x = floats([1, 2, 3, 4, 5])
    check_result(dut, lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True), x, expected=[[1, 3, 5]])
    check_result(dut, lambda x: F.avg_pool1d(x, 2, ceil_mode=True), x, expected=[[1.5, 3.5, 5]])


@CASES
def cancellation(dut: DeviceUnderTest) -> None:
    x, centred = floats(10000, 10001, 10002, 10003), np.array([-1.5, -0.5, 0.5, 1.5])
    check_result(dut, lambda x: F.layer_norm(x, 4), x, expected=centred / np.sqrt(1.25 + 1e-5))
    check_result(dut, pt.var, x, expected=1.25)


@CASES
def squares_out_of_range(dut: DeviceUnderTest) -> None:
    """Without `eps` these do not depend on the scale, so each row has the result of the first."""
    row, grad = normal(1, 96), normal(96)
    sizes = floats([1], [2.0**70], [2.0**100], [2.0**-80])
    norms: list[Callable[[pt.Tensor], pt.Tensor]] = [
        lambda x: F.layer_norm(x, 96, eps=0),
        lambda x: F.rms_norm(x, 96, eps=0),
        lambda x: F.batch_norm(x.T, None, None, training=True, eps=0).T,
        lambda x: x / x.std(1, keepdims=True),
    ]
    for norm in norms:

        def both(x: pt.Tensor, sizes: pt.Tensor, norm: Any = norm) -> pt.Tensor:
            return pt.stack([norm(x), pt.grad(lambda x: (norm(x) * grad).sum())(x) * sizes])

        with dut.engine("reference").activate():
            expected = both(pt.asarray(widened(row)), pt.ones(())).numpy().repeat(4, 1)
        check_result(dut, both, row * sizes, sizes, expected=expected, terms=96)


@CASES
def sums_out_of_range(dut: DeviceUnderTest) -> None:
    """Each result is finite, though the sums behind it are not."""
    x = floats([3, 3, 2, 3, -3, 3, 3, 2]) * np.float32(1e38)
    functions: list[Callable[[pt.Tensor], pt.Tensor]] = [
        pt.mean,
        pt.std,
        lambda x: (x * 0.125).sum(),
        lambda x: F.layer_norm(x, 8),
        lambda x: pt.var(x * 2.0**-64),
        lambda x: F.avg_pool1d(x, 3),
        lambda x: F.adaptive_avg_pool1d(x, 2),
        lambda x: F.adaptive_avg_pool1d(x, 3),
        lambda x: F.l1_loss(x, 0.0),
        lambda x: F.batch_norm(x.T, None, None, training=True),
        pt.grad(pt.mean),
    ]
    for function in functions:
        check_result(dut, function, x, terms=8)
    norms: list[Callable[[pt.Tensor], pt.Tensor]] = [
        lambda x: F.layer_norm(x, 8),
        lambda x: F.rms_norm(x, 8),
        lambda x: F.batch_norm(x.T, None, None, training=True).T,
    ]
    for norm, size in itertools.product(norms, (2.0**8, 2.0**100)):

        def vjp(x: pt.Tensor, grad: pt.Tensor, norm: Any = norm) -> pt.Tensor:
            return pt.grad(lambda x: (norm(x) * grad).sum())(x)

        row = floats([1, 5, 2, 7, 3, 4, 0, 9]) * np.float32(size)
        with dut.engine("reference").activate():
            expected = vjp(pt.asarray(widened(row)), pt.asarray(widened(x))).numpy()
        check_result(dut, vjp, row, x, expected=expected, terms=8)
    check_result(dut, lambda x: x.mean() * 2.0**120, floats(*[2.0**-124] * 8), expected=1 / 16)


@CASES
def empty_tensors(dut: DeviceUnderTest) -> None:
    check_result(dut, lambda x: x + 1, normal(0, 3), expected=np.zeros((0, 3)))
    check_result(dut, pt.matmul, normal(2, 0), normal(0, 2), expected=np.zeros((2, 2)))


@CASES
def indices_out_of_range(dut: DeviceUnderTest) -> None:
    x, indices = floats(1, 2, 3), np.array([3, -1, -4, 2**31 - 1, -(2**31)], np.int32)

    def written(x: pt.Tensor, indices: pt.Tensor) -> pt.Tensor:
        y = x.detach()
        y[indices] = 9
        return y

    fill = functools.partial(pt.take, mode="fill")
    check_result(dut, fill, x, indices, expected=[nan, 3, nan, nan, nan], guarded=True)
    check_result(dut, fill, x.astype(np.int32), indices, expected=[0, 3, 0, 0, 0])
    check_result(
        dut,
        lambda x, i: pt.scatter_add(x, i, 1, mode="drop"),
        x,
        indices,
        expected=[1, 2, 4],
        guarded=True,
    )
    for function in (pt.take, written, lambda x, i: pt.scatter_add(x, i, 1)):
        check_raises(dut, pt.IndexingError, function, x, indices, guarded=True)
    check_result(dut, written, x, indices[1:2], expected=[1, 2, 9], guarded=True)


@CASES
def labels_out_of_range(dut: DeviceUnderTest) -> None:
    scores, labels = normal(300, 3), np.arange(300, dtype=np.int32) % 3
    labels[7] = -100
    check_result(dut, F.cross_entropy, scores, labels, terms=300)
    labels[-1] = 3
    check_raises(dut, pt.IndexingError, pt.grad(F.cross_entropy), scores, labels)


@CASES
def integer_totals_are_right_or_raise(dut: DeviceUnderTest) -> None:
    top = 2**31 - 1
    check_result(dut, pt.sum, np.array([top, top, -top, -1, 1], np.int32), expected=top)
    check_result(
        dut, lambda x: x.sum(dtype=pt.int32), np.array([top, 1], np.int32), expected=-top - 1
    )
    for function in (pt.sum, pt.prod, pt.cumulative_sum, lambda x: x @ x):
        check_raises(dut, pt.DTypeError, function, np.array([top, top, 2], np.int32))


@CASES
def assignment_does_not_narrow(dut: DeviceUnderTest) -> None:
    def assigned(x: pt.Tensor) -> pt.Tensor:
        return pt.zeros(2, dtype=pt.uint32).assign(x)

    check_result(dut, assigned, np.array([0, 7], np.int32), expected=[0, 7])
    check_raises(dut, pt.DTypeError, assigned, np.array([0, -7], np.int32))


@CASES.needing("int64")
def widening_keeps_the_sign(dut: DeviceUnderTest) -> None:
    def function(x: pt.Tensor) -> pt.Tensor:
        wide = x.astype(pt.int64)
        tests = (
            wide < 0,
            wide <= -4,
            wide > 1,
            wide < 2**31,
            x.astype(pt.uint64).astype(pt.int64) < 0,
        )
        return pt.stack([*tests, abs(wide), pt.maximum(wide, 0), wide // 3, wide % 3])

    check_result(dut, function, np.array([-4, 4, 0, 2**31 - 1, -(2**31)], np.int32))


@CASES
def shapes_that_depend_on_data(dut: DeviceUnderTest) -> None:
    x = np.random.default_rng(0).integers(-3, 9, (7, 11)).astype(np.int32)
    with dut.engine().activate():
        tensor = pt.asarray(x)
        found = [*pt.nonzero(tensor), *pt.unique_all(tensor), tensor[tensor > 2]]
        found.append(pt.repeat(tensor, abs(tensor[0]), axis=1))
    expected: list = [*np.nonzero(x), *np.unique_all(x), x[x > 2], np.repeat(x, abs(x[0]), 1)]
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"result {i}", pair[0].numpy(), pair[1])
