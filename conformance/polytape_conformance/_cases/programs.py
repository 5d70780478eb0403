"""Differential tests of the compiler: seeded random programs against the reference.

Each case runs two programs. The floating-point one uses only continuous ops, so that a rounding
error cannot change the result by much. Its tolerance treats every tensor of both calls as one term
of a sum. The other mixes integers of every width and sign, and must be exact.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._compare import compare
from polytape_conformance._harness import SMALL_GPU, TINY_GPU, Case, DeviceUnderTest, kernel_dtypes

_SHAPES = [(6, 8), (8, 8), (8,), (2, 3, 8), (6, 1), (5, 7), ()]
_STATE = [(6, 8), (8, 8), (8, 8), (8,), (2, 3, 8)]
ENGINES: list[dict[str, Any]] = [
    {},
    {"guarded": True, **SMALL_GPU},
    {"cpu": False, "cores": 132},
    TINY_GPU,
]
_UNARY_OPS: Sequence[Any] = (pt.abs, pt.negative, pt.sign, pt.bitwise_invert, pt.sort)
_BINARY_OPS: Sequence[Any] = (
    *(pt.add, pt.subtract, pt.multiply, pt.floor_divide, pt.remainder),
    *(pt.maximum, pt.minimum, pt.bitwise_and, pt.bitwise_or, pt.bitwise_xor),
)
_LARGE = 200  # A tensor with this many elements is not made any larger.


def program_cases(count: int) -> Iterator[Case]:
    return (Case(f"program/{seed:05}", functools.partial(_check, seed)) for seed in range(count))


class _Program:
    """Runs 5 to 40 random steps. Each takes operands from `pool` and appends its result."""

    def __init__(self, seed: int, inputs: Sequence[pt.Tensor], state: list[pt.Tensor]) -> None:
        self.rng, self.state, self.indices = random.Random(seed), state, inputs[-1]
        self.pool = [*inputs[:-1], *state]
        steps: dict[Callable[[pt.Tensor], pt.Tensor], int] = {
            self.view: 6,
            self.combine: 10,
            self.reduce: 5,
            self.matmul: 4,
            self.elementwise: 3,
            self.along_an_axis: 4,
            self.update: 4,
            self.gradient: 2,
            self.norm_and_gemv: 1,
        }
        for step in self.rng.choices(list(steps), list(steps.values()), k=self.rng.randint(5, 40)):
            # Prefer recent results, which gives long chains to fuse.
            operands = self.pool[-4:] if self.rng.random() < 0.7 else self.pool
            self.pool.append(step(self.rng.choice(operands)))
        self.results = [self.pool[-1], *self.rng.sample(self.pool, 2)]

    def one_of(self, *options: Callable[[], pt.Tensor]) -> pt.Tensor:
        return self.rng.choice(options)()

    def view(self, x: pt.Tensor) -> pt.Tensor:
        axes = self.rng.sample(range(x.ndim), x.ndim)
        parts = (slice(None), slice(None, None, -1), slice(0, None, 2))
        return self.one_of(
            lambda: pt.permute_dims(x, axes),
            lambda: x.reshape(x.shape[::-1]),
            lambda: x.reshape(-1),
            lambda: pt.broadcast_to(x, (2, *x.shape)) if x.size < _LARGE else x,
            lambda: x[tuple(self.rng.choice(parts) for _ in axes)],
            lambda: pt.roll(x, 3, axis=axes[:1]),
        )

    def combine(self, x: pt.Tensor) -> pt.Tensor:
        def fits(y: pt.Tensor) -> bool:
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            small = (
                x.size * y.size <= 2500 * min(x.size, y.size) and max(x.size, y.size) < 4 * _LARGE
            )
            return x.shape == y.shape or (small and all(a == b or 1 in (a, b) for a, b in pairs))

        y = self.rng.choice([y for y in self.pool if fits(y)])
        return self.one_of(
            lambda: x + y, lambda: x - y, lambda: x * pt.tanh(y), lambda: pt.maximum(x, y)
        )

    def reduce(self, x: pt.Tensor) -> pt.Tensor:
        axes = self.rng.sample(range(x.ndim), self.rng.randint(min(x.ndim, 1), x.ndim))
        return self.rng.choice([pt.mean, pt.max, pt.min])(x, axes, keepdims=self.rng.random() < 0.7)

    def matmul(self, x: pt.Tensor) -> pt.Tensor:
        if x.ndim < 2 or x.size >= _LARGE:
            return -x
        others = [y for y in self.pool if y.ndim == 2 and y.shape[0] == x.shape[-1]]
        return pt.tanh(x @ self.rng.choice([*others, x.mT]) / x.shape[-1])

    def elementwise(self, x: pt.Tensor) -> pt.Tensor:
        return self.one_of(
            lambda: pt.tanh(x), lambda: abs(x), lambda: x * 0.5 + 1, lambda: F.silu(x)
        )

    def along_an_axis(self, x: pt.Tensor) -> pt.Tensor:
        if not 0 < x.ndim < 6 or x.size >= _LARGE:
            return F.relu(x)
        axis = self.rng.randrange(x.ndim)
        size = x.shape[axis]
        rows, same_shape = self.indices % size, [y for y in self.pool if y.shape == x.shape]
        return self.one_of(
            lambda: pt.concat(
                self.rng.choices(same_shape, k=self.rng.choice([2, 2, 5])), axis=axis
            ),
            lambda: pt.take(x, rows, axis=axis),
            lambda: pt.scatter_add(
                x, rows, pt.take(self.rng.choice(same_shape), rows[::-1], axis=axis), axis=axis
            ),
            lambda: pt.cumulative_sum(x, axis=axis) / size,
            lambda: pt.sort(x, axis=axis),
            lambda: pt.pad(
                x, [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)], constant_values=1
            ),
            lambda: F.softmax(x, axis),
        )

    def gradient(self, x: pt.Tensor) -> pt.Tensor:
        """Add a backward pass, which reuses many values of its forward pass."""
        if not x.ndim:
            return -x
        axis, y = self.rng.randrange(x.ndim), pt.tanh(self.combine(x))

        def loss(x: pt.Tensor) -> pt.Tensor:
            hidden = F.layer_norm(F.gelu(x) + y, y.shape[-1:], eps=1)
            return (F.softmax(hidden, axis) * y).sum()

        return pt.grad(loss)(x)

    def norm_and_gemv(self, x: pt.Tensor) -> pt.Tensor:
        """Add a norm and a linear layer on one row that is long enough to use the GEMV kernel."""

        def filled(x: pt.Tensor, size: int) -> pt.Tensor:
            return pt.tile(x.reshape(-1), (size // x.size + 1,))[:size]

        row = F.rms_norm(filled(x, 64), 64, eps=1)
        weight = pt.tanh(filled(self.rng.choice(self.pool), 16 * 64)).reshape(16, 64)
        added = row[:16] if self.rng.random() < 0.5 else 0
        return (F.linear(row, weight) / 64 + added).reshape(2, 8)

    def update(self, x: pt.Tensor) -> pt.Tensor:
        target = self.rng.choice(self.state)
        old, new = (
            target.detach(),
            self.rng.choice([y for y in self.pool if y.shape == target.shape][-3:]),
        )
        if self.rng.random() < 0.7:
            target.assign(new)
        else:
            rows = self.indices % len(target)
            key = self.rng.choice([slice(1, None), rows, rows[:3]])
            target[key] = new[::-1][key]
        return old


def _integer_program(seed: int, dtypes: Sequence[Any], *inputs: pt.Tensor) -> list[pt.Tensor]:
    """Run 10 to 30 random steps on integer vectors, with many casts and wrapping arithmetic."""
    rng, pool = random.Random(seed), list(inputs)

    def step(x: pt.Tensor, y: pt.Tensor) -> pt.Tensor:
        if {x.dtype.kind, y.dtype.kind} == {"i", "u"} and pt.uint64 in (x.dtype, y.dtype):
            y = y.astype(x.dtype)
        number = rng.choice(_boundary_values(x.dtype))
        other: Any = rng.choice([y, number])
        compared = rng.choice([pt.less, pt.less_equal, pt.greater, pt.greater_equal, pt.equal])
        options: list[Callable[[], pt.Tensor]] = [
            lambda: rng.choice(_BINARY_OPS)(x, other),
            lambda: pt.where(compared(x, other), x, y),
            lambda: compared(x, other).astype(x.dtype) + x,
            lambda: rng.choice(_UNARY_OPS)(x),
            lambda: rng.choice([pt.bitwise_left_shift, pt.bitwise_right_shift])(x, y % 70),
            lambda: x - rng.choice([pt.max, pt.min])(y),
            lambda: y.sum(dtype=x.dtype) ^ pt.cumulative_sum(y, dtype=x.dtype),
            lambda: pt.take(x, y, mode="fill") + pt.take(x, y % len(x)),
        ]
        return rng.choices(options, [6, 4, 3, 2, 2, 1, 1, 1])[0]()

    for _ in range(rng.randint(10, 30)):
        x, y = rng.choice(pool[-4:]), rng.choice(pool)
        pool.append(step(x.astype(rng.choice(dtypes)) if rng.random() < 0.6 else x, y))
    return pool[len(inputs) + 3 :: 3] + pool[-1:]


def _boundary_values(dtype: Any) -> list[int]:
    """Return small numbers, and those around the limits of each width, that fit in `dtype`."""
    ends = [sign * 2**bits for sign in (1, -1) for bits in (0, 2, 7, 8, 15, 16, 31, 32, 63, 64)]
    bounds = np.iinfo(dtype)
    return [x for end in ends for x in (end - 1, end, end + 1) if bounds.min <= x <= bounds.max]


def _check_integers(seed: int, dut: DeviceUnderTest) -> None:
    engine, rng = dut.engine(**ENGINES[seed % len(ENGINES)]), np.random.default_rng(seed)
    dtypes = [np.dtype(name) for name in sorted(kernel_dtypes(engine)) if "int" in name]
    inputs = [
        rng.choice(np.array(_boundary_values(dtype), dtype), 12 + seed % 3) for dtype in dtypes
    ]
    function = functools.partial(_integer_program, seed, dtypes)
    with dut.engine("reference").activate():
        expected = [x.numpy() for x in function(*map(pt.asarray, inputs))]
    with engine.activate():
        found = [x.numpy() for x in pt.jit(function)(*inputs)]
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"integer result {i}", *pair, exact=True)


def _run(
    seed: int, dtype: Any, wrap: Callable[..., Any]
) -> tuple[list[np.ndarray], list[pt.Tensor]]:
    """Call the program twice. Return its results and final state, and every intermediate."""
    rng, intermediates = np.random.default_rng(seed), list[pt.Tensor]()

    def normal(shapes: Sequence[tuple[int, ...]]) -> list[pt.Tensor]:
        return [pt.asarray(rng.standard_normal(shape, np.float32), dtype=dtype) for shape in shapes]

    def function(*inputs: pt.Tensor) -> list[pt.Tensor]:
        program = _Program(seed, inputs, state)
        intermediates.extend(x.detach() for x in program.pool)
        return [x.detach() for x in program.results]

    state, call = normal(_STATE), wrap(function)
    calls = [
        call(*normal(_SHAPES), pt.asarray(rng.integers(100, size=5, dtype=np.int32)))
        for _ in range(2)
    ]
    return [x.numpy() for x in (*calls[0], *calls[1], *state)], intermediates


def _check(seed: int, dut: DeviceUnderTest) -> None:
    with dut.engine("reference").activate():
        expected, intermediates = _run(seed, pt.float64, lambda function: function)
        scale = max(np.abs(x.numpy()).max() for x in intermediates)
    with dut.engine(**ENGINES[seed % len(ENGINES)]).activate():
        found, _ = _run(seed, pt.float32, pt.jit)
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"result {i}", *pair, terms=len(intermediates), scale=scale)
    _check_integers(seed, dut)
