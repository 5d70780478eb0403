"""Values and shapes that have broken other runtimes, with the right results."""

from __future__ import annotations

import functools
from math import inf, nan

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.checks import agrees, floats, normal, raises
from polytape_conformance._compare import compare, expect
from polytape_conformance._harness import AS_GPU, Cases, Subject

CASES = Cases("edge")


@CASES
def overflow_inside_a_function(subject: Subject) -> None:
    agrees(subject, pt.tanh, floats(-100, 100), gives=[-1, 1])
    column = np.array([[-100], [100]], np.float32)
    agrees(subject, lambda a, b: pt.tanh(a @ b), column, np.ones((1, 3), np.float32))


@CASES
def constants_do_not_hide_nan(subject: Subject) -> None:
    x = np.array([np.nan, np.inf, 1, -2], np.float32)
    for function in (lambda x: x * 0, lambda x: x - x, lambda x: x / 0, lambda x: ~(x >= 0) * 1.0):
        agrees(subject, function, x)


@CASES
def exact_quotients(subject: Subject) -> None:
    """Multiplying by a reciprocal is one step off here, and a constant row gets a variance."""
    whole = np.arange(1.0, 201)
    with subject.engine().activate() as engine:
        for dtype in sorted({"float32", "float64"} & engine.limits.dtypes):
            x, products = (pt.asarray(a, dtype=dtype) for a in (whole, np.outer(whole, whole)))
            errors = pt.jit(lambda x, p: [p / x - x[:, None], *(p[n - 1] / n - x for n in (3, 49))])
            expect(not any(e.numpy().any() for e in errors(x, products)), f"inexact in {dtype}")


@CASES.needing("float16")
def overflow_inside_a_half(subject: Subject) -> None:
    agrees(subject, pt.tanh, np.array([12, -12], np.float16), gives=[1, -1])
    big = np.array([200, 300], np.float16)
    agrees(subject, lambda x: x * x / x, big, gives=[200, inf])
    agrees(subject, pt.mean, np.full(5000, 100, np.float16), gives=100)
    agrees(
        subject,
        pt.matmul,
        *np.ones((2, 5000), np.float16),
        gives=5000,
        every_candidate=True,
        **AS_GPU,
    )


@CASES.needing("int8")
def narrow_integers_wrap_between_ops(subject: Subject) -> None:
    agrees(subject, lambda x: (x * x) // 2 + (x + x < 0), np.array([100, 3], np.int8), gives=[9, 4])


@CASES
def a_languages_own_operators(subject: Subject) -> None:
    agrees(subject, pt.pow, floats(-2, -2, 0, -2), floats(2, 3, 0, 0.5), gives=[4, -8, 1, nan])
    agrees(subject, pt.round, floats(0.5, 1.5, 2.5, -2.5), gives=[0, 2, 2, -2])
    a, b = np.array([[-7, 7, -(2**31), 5], [2, -2, -1, 0]], np.int32)
    agrees(subject, pt.floor_divide, a, b, gives=[-4, -4, -(2**31), 0])
    agrees(subject, pt.remainder, a, b, gives=[1, -1, 0, 0])


@CASES
def literals_among_the_operands(subject: Subject) -> None:
    """A compiler may reject what it can work out: an overflow, a division by 0, a long shift."""
    whole = np.array([-7, 7], np.int32)
    agrees(subject, lambda x: x // 0 + x % 0 + (x << 40) + (x >> 40) + x // -(2**31), whole)
    agrees(subject, lambda x: pt.hypot(x, 1e30) + pt.copysign(inf, x), floats(1, -2))
    agrees(subject, lambda x: pt.nextafter(x, nan) * pt.logaddexp(x, -inf) % 0, floats(1, -2))


@CASES
def nothing_to_normalize(subject: Subject) -> None:
    inputs, mask = normal(3, 2, 4), np.array([[False, False], [True, False]])

    def attend(x: pt.Tensor, mask: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(x[0], x[1], x[2], mask)

    agrees(subject, attend, inputs, mask, gives=[np.zeros(4), inputs[2, 0]])
    slope = pt.grad(lambda x, mask: attend(x, mask)[0].sum())
    agrees(subject, slope, inputs, mask, gives=np.zeros(inputs.shape))
    agrees(subject, F.softmax, floats(-inf, -inf), gives=[nan, nan])


@CASES
def masked_garbage_does_not_leak(subject: Subject) -> None:
    query, cache = normal(2, 1, 8), normal(2, 2, 200, 8)
    with subject.engine("reference").activate():
        clean = F.scaled_dot_product_attention(query.astype(float), *cache[:, :, :77]).numpy()
    cache[:, :, 77:] = nan

    def decode(query: pt.Tensor, cache: pt.Tensor, position: pt.Tensor) -> pt.Tensor:
        return F.scaled_dot_product_attention(query, cache[0], cache[1], pt.arange(200) <= position)

    inputs = query, cache, np.array(76, np.int32)
    agrees(subject, decode, *inputs, gives=clean, terms=85, every_candidate=True, **AS_GPU)


@CASES
def nan_in_a_reduction(subject: Subject) -> None:
    x = floats(1, nan, 2)
    for function, result in ((pt.max, nan), (pt.min, nan), (pt.argmax, 1), (pt.argmin, 1)):
        agrees(subject, function, x, gives=result)
    agrees(subject, pt.sort, x, gives=[1, 2, nan])


@CASES
def ties_go_to_the_first(subject: Subject) -> None:
    x = floats(0, 2, -0.0, 2, 0)
    agrees(subject, lambda x: pt.stack([x.argmax(), x.argmin()]), x, gives=[1, 0])
    agrees(subject, lambda x: pt.topk(x, 4).indices, x, gives=[1, 3, 0, 2])
    slope = pt.grad(lambda x: F.max_pool1d(x[None], 5).sum())
    agrees(subject, slope, x, gives=[0, 1, 0, 0, 0])


@CASES
def window_arithmetic(subject: Subject) -> None:
    x = floats([1, 2, 3, 4, 5])
    agrees(subject, lambda x: F.max_pool1d(x, 2, 2, 1, ceil_mode=True), x, gives=[[1, 3, 5]])
    agrees(subject, lambda x: F.avg_pool1d(x, 2, ceil_mode=True), x, gives=[[1.5, 3.5, 5]])


@CASES
def cancellation(subject: Subject) -> None:
    x, centred = floats(10000, 10001, 10002, 10003), np.array([-1.5, -0.5, 0.5, 1.5])
    agrees(subject, lambda x: F.layer_norm(x, 4), x, gives=centred / np.sqrt(1.25 + 1e-5))
    agrees(subject, pt.var, x, gives=1.25)


@CASES
def empty_tensors(subject: Subject) -> None:
    agrees(subject, lambda x: x + 1, normal(0, 3), gives=np.zeros((0, 3)))
    agrees(subject, pt.matmul, normal(2, 0), normal(0, 2), gives=np.zeros((2, 2)))


@CASES
def indices_out_of_range(subject: Subject) -> None:
    x, indices = floats(1, 2, 3), np.array([3, -1, -4, 2**31 - 1, -(2**31)], np.int32)

    def written(x: pt.Tensor, indices: pt.Tensor) -> pt.Tensor:
        y = x.detach()
        y[indices] = 9
        return y

    fill = functools.partial(pt.take, mode="fill")
    agrees(subject, fill, x, indices, gives=[nan, 3, nan, nan, nan], guarded=True)
    agrees(subject, fill, x.astype(np.int32), indices, gives=[0, 3, 0, 0, 0])
    agrees(
        subject,
        lambda x, i: pt.scatter_add(x, i, 1, mode="drop"),
        x,
        indices,
        gives=[1, 2, 4],
        guarded=True,
    )
    for function in (pt.take, written, lambda x, i: pt.scatter_add(x, i, 1)):
        raises(subject, pt.IndexingError, function, x, indices, guarded=True)
    agrees(subject, written, x, indices[1:2], gives=[1, 2, 9], guarded=True)


@CASES
def labels_out_of_range(subject: Subject) -> None:
    scores, labels = normal(300, 3), np.arange(300, dtype=np.int32) % 3
    labels[7] = -100
    agrees(subject, F.cross_entropy, scores, labels, terms=300)
    labels[-1] = 3
    raises(subject, pt.IndexingError, pt.grad(F.cross_entropy), scores, labels)


@CASES
def integer_totals_are_right_or_raise(subject: Subject) -> None:
    top = 2**31 - 1
    agrees(subject, pt.sum, np.array([top, top, -top, -1, 1], np.int32), gives=top)
    agrees(subject, lambda x: x.sum(dtype=pt.int32), np.array([top, 1], np.int32), gives=-top - 1)
    for function in (pt.sum, pt.prod, pt.cumulative_sum, lambda x: x @ x):
        raises(subject, pt.DTypeError, function, np.array([top, top, 2], np.int32))


@CASES
def assignment_does_not_narrow(subject: Subject) -> None:
    def assigned(x: pt.Tensor) -> pt.Tensor:
        return pt.zeros(2, dtype=pt.uint32).assign(x)

    agrees(subject, assigned, np.array([0, 7], np.int32), gives=[0, 7])
    raises(subject, pt.DTypeError, assigned, np.array([0, -7], np.int32))


@CASES.needing("int64")
def widening_keeps_the_sign(subject: Subject) -> None:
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

    agrees(subject, function, np.array([-4, 4, 0, 2**31 - 1, -(2**31)], np.int32))


@CASES
def shapes_that_depend_on_data(subject: Subject) -> None:
    x = np.random.default_rng(0).integers(-3, 9, (7, 11)).astype(np.int32)
    with subject.engine().activate():
        tensor = pt.asarray(x)
        found = [*pt.nonzero(tensor), *pt.unique_all(tensor), tensor[tensor > 2]]
        found.append(pt.repeat(tensor, abs(tensor[0]), axis=1))
    expected: list = [*np.nonzero(x), *np.unique_all(x), x[x > 2], np.repeat(x, abs(x[0]), 1)]
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"result {i}", pair[0].numpy(), pair[1])
