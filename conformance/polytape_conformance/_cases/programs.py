"""Seeded random programs, compiled against interpreted.

Every step is continuous in its operands, so that a rounding cannot change the answer by much.
Integers of mixed widths are computed apart from the floats, and must be exact.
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
from polytape_conformance._harness import AS_GPU, TIGHT, Case, Subject

_SHAPES = [(6, 8), (8, 8), (8,), (2, 3, 8), (6, 1), (5, 7), ()]
_STATE = [(6, 8), (8, 8), (8, 8), (8,), (2, 3, 8)]
_ENGINES: list[dict[str, Any]] = [
    {},
    {"guarded": True, **AS_GPU},
    {"cpu": False, "cores": 132},
    TIGHT,
]
_UNARY_OPS: Sequence[Any] = (pt.abs, pt.negative, pt.sign, pt.bitwise_invert, pt.sort)
_BINARY_OPS: Sequence[Any] = (
    *(pt.add, pt.subtract, pt.multiply, pt.floor_divide, pt.remainder),
    *(pt.maximum, pt.minimum, pt.bitwise_and, pt.bitwise_or, pt.bitwise_xor),
)
_LARGE = 200  # Elements. Nothing grows from a tensor of so many.


def program_cases(count: int) -> Iterator[Case]:
    return (Case(f"program/{seed:05}", functools.partial(_check, seed)) for seed in range(count))


class _Program:
    """Takes 5 to 40 steps. Each draws its operands from `pool`, and adds its result there."""

    def __init__(self, seed: int, inputs: Sequence[pt.Tensor], state: list[pt.Tensor]) -> None:
        self.rng, self.state, self.indices = random.Random(seed), state, inputs[-1]
        self.pool = [*inputs[:-1], *state]
        steps: dict[Callable[[pt.Tensor], pt.Tensor], int] = {
            self.view: 6,
            self.combine: 10,
            self.reduce: 5,
            self.product: 4,
            self.map: 3,
            self.along_an_axis: 4,
            self.update: 4,
            self.gradient: 2,
            self.normed_product: 1,
        }
        for step in self.rng.choices(list(steps), list(steps.values()), k=self.rng.randint(5, 40)):
            self.pool.append(step(self.rng.choice(self.pool[-4 * (self.rng.random() < 0.7) :])))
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

    def product(self, x: pt.Tensor) -> pt.Tensor:
        if x.ndim < 2 or x.size >= _LARGE:
            return -x
        others = [y for y in self.pool if y.ndim == 2 and y.shape[0] == x.shape[-1]]
        return pt.tanh(x @ self.rng.choice([*others, x.mT]) / x.shape[-1])

    def map(self, x: pt.Tensor) -> pt.Tensor:
        return self.one_of(
            lambda: pt.tanh(x), lambda: abs(x), lambda: x * 0.5 + 1, lambda: F.silu(x)
        )

    def along_an_axis(self, x: pt.Tensor) -> pt.Tensor:
        if not 0 < x.ndim < 6 or x.size >= _LARGE:
            return F.relu(x)
        axis = self.rng.randrange(x.ndim)
        size = x.shape[axis]
        rows, twins = self.indices % size, [y for y in self.pool if y.shape == x.shape]
        return self.one_of(
            lambda: pt.concat(self.rng.choices(twins, k=self.rng.choice([2, 2, 5])), axis=axis),
            lambda: pt.take(x, rows, axis=axis),
            lambda: pt.scatter_add(
                x, rows, pt.take(self.rng.choice(twins), rows[::-1], axis=axis), axis=axis
            ),
            lambda: pt.cumulative_sum(x, axis=axis) / size,
            lambda: pt.sort(x, axis=axis),
            lambda: pt.pad(
                x, [(a == axis, 2 * (a == axis)) for a in range(x.ndim)], constant_values=1
            ),
            lambda: F.softmax(x, axis),
        )

    def gradient(self, x: pt.Tensor) -> pt.Tensor:
        """A backward pass, which reads many of the forward pass's values again."""
        if not x.ndim:
            return -x
        axis, y = self.rng.randrange(x.ndim), pt.tanh(self.combine(x))

        def loss(x: pt.Tensor) -> pt.Tensor:
            hidden = F.layer_norm(F.gelu(x) + y, y.shape[-1:], eps=1)
            return (F.softmax(hidden, axis) * y).sum()

        return pt.grad(loss)(x)

    def normed_product(self, x: pt.Tensor) -> pt.Tensor:
        """One row that is long enough for the kernel of a matrix times a vector."""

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
    """10 to 30 steps over vectors of one length. It converts often, and all that it does wraps."""
    rng, pool = random.Random(seed), list(inputs)

    def step(x: pt.Tensor, y: pt.Tensor) -> pt.Tensor:
        if {x.dtype.kind, y.dtype.kind} == {"i", "u"} and pt.uint64 in (x.dtype, y.dtype):
            y = y.astype(x.dtype)
        number = rng.choice(_edges(x.dtype))
        other = rng.choice([y, number])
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


def _edges(dtype: Any) -> list[int]:
    """Small numbers, and those at and beside the ends of each width, as far as they fit."""
    ends = [sign * 2**bits for sign in (1, -1) for bits in (0, 2, 7, 8, 15, 16, 31, 32, 63, 64)]
    bounds = np.iinfo(dtype)
    return [x for end in ends for x in (end - 1, end, end + 1) if bounds.min <= x <= bounds.max]


def _check_integers(seed: int, subject: Subject) -> None:
    engine, rng = subject.engine(**_ENGINES[seed % len(_ENGINES)]), np.random.default_rng(seed)
    dtypes = [np.dtype(name) for name in sorted(engine.limits.dtypes) if "int" in name]
    inputs = [rng.choice(np.array(_edges(dtype), dtype), 12 + seed % 3) for dtype in dtypes]
    function = functools.partial(_integer_program, seed, dtypes)
    with subject.engine("reference").activate():
        expected = [x.numpy() for x in function(*map(pt.asarray, inputs))]
    with engine.activate():
        found = [x.numpy() for x in pt.jit(function)(*inputs)]
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"integer result {i}", *pair, exact=True)


def _run(
    seed: int, dtype: Any, wrap: Callable[..., Any]
) -> tuple[list[np.ndarray], list[pt.Tensor]]:
    """The results of two calls and the state after them, and all that the calls computed."""
    rng, seen = np.random.default_rng(seed), list[pt.Tensor]()

    def normal(shapes: Sequence[tuple[int, ...]]) -> list[pt.Tensor]:
        return [pt.asarray(rng.standard_normal(shape, np.float32), dtype=dtype) for shape in shapes]

    def function(*inputs: pt.Tensor) -> list[pt.Tensor]:
        program = _Program(seed, inputs, state)
        seen.extend(x.detach() for x in program.pool)
        return [x.detach() for x in program.results]

    state, call = normal(_STATE), wrap(function)
    calls = [
        call(*normal(_SHAPES), pt.asarray(rng.integers(100, size=5, dtype=np.int32)))
        for _ in range(2)
    ]
    return [x.numpy() for x in (*calls[0], *calls[1], *state)], seen


def _check(seed: int, subject: Subject) -> None:
    with subject.engine("reference").activate():
        expected, seen = _run(seed, pt.float64, lambda function: function)
        scale = max(np.abs(x.numpy()).max() for x in seen)
    with subject.engine(**_ENGINES[seed % len(_ENGINES)]).activate():
        found, _ = _run(seed, pt.float32, pt.jit)
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"result {i}", *pair, terms=len(seen), scale=scale)
    _check_integers(seed, subject)
