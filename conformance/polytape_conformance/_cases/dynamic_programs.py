"""Seeded random programs with dimensions and control flow, against eager runs on the reference.

A program has the dimensions n and m. It runs at sizes that include 0 and 1, and that equal each
other or its static 8 by accident. It chooses its steps by the axes' names, and never by their
sizes, so that it is the same program at all of them.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape_conformance._cases.programs import ENGINES
from polytape_conformance._compare import compare
from polytape_conformance._harness import Case, DeviceUnderTest

_INPUTS = [("n", "m"), ("m", "8"), ("n", "8"), ("m",), ("n", "m", "8"), ("8", "8")]
_SIZES = [(1, 6), (5, 1), (1, 1), (0, 3), (4, 0), (4, 4), (8, 3), (8, 8), (19, 2), (2, 33)]
_MAX_NAME = 14  # A tensor whose axes have longer names than this is not made any larger.


class _Named(NamedTuple):
    x: pt.Tensor
    axes: tuple[str, ...]

    def like(self, x: pt.Tensor) -> _Named:
        return _Named(x, self.axes)

    def renamed(self, x: pt.Tensor, axis: int, name: str) -> _Named:
        return _Named(x, (*self.axes[:axis], name, *self.axes[axis + 1 :]))


def dynamic_program_cases(count: int) -> Iterator[Case]:
    for seed in range(0, count, 3):
        yield Case(f"program/{seed:05}/dynamic", functools.partial(_check, seed))


class _Program:
    """Random steps on a pool of tensors. `numbers` are integers of the shape (n,)."""

    def __init__(
        self, seed: int, pool: Sequence[_Named], numbers: pt.Tensor, depth: int = 0
    ) -> None:
        self.rng, self.pool, self.numbers, self.depth = (
            random.Random(seed),
            list(pool),
            numbers,
            depth,
        )

    def run(self, count: int) -> _Named:
        steps: dict[Callable[[_Named], _Named], int] = {
            self.view: 5,
            self.combine: 6,
            self.reduce: 3,
            self.matmul: 3,
            self.along_an_axis: 4,
            self.with_a_size: 2,
        }
        if self.depth < 2:
            steps |= {self.scan: 2, self.cond: 1, self.gradient: 1}
        if not self.depth:  # These have no gradient, or cannot be in a loop's body.
            steps |= {self.while_loop: 1, self.masked: 1}
        for step in self.rng.choices(list(steps), list(steps.values()), k=count):
            operands = self.pool[-3:] if self.rng.random() < 0.7 else self.pool
            self.pool.append(step(self.rng.choice(operands)))
        return self.pool[-1]

    def one_of(self, *options: Callable[[], _Named]) -> _Named:
        return self.rng.choice(options)()

    def nested(self) -> Callable[..., pt.Tensor]:
        """Return a random function of some tensors and the pool, with the type of the first."""
        seed, pool = self.rng.getrandbits(32), list(self.pool)

        def function(*given: _Named) -> pt.Tensor:
            inner = _Program(seed, [*pool, *given[::-1]], self.numbers, self.depth + 1)
            last = inner.run(inner.rng.randint(1, 3))
            other = last.x if last.axes == given[0].axes else last.x.sum() / (last.x.size + 1)
            return pt.tanh(given[0].x * 0.5 + other * 0.25)

        return function

    def view(self, a: _Named) -> _Named:
        x, axes = a
        if not axes:
            return _Named(pt.broadcast_to(x, self.numbers.shape), ("n",))
        order = self.rng.sample(range(x.ndim), x.ndim)
        return self.one_of(
            lambda: _Named(pt.permute_dims(x, order), tuple(axes[i] for i in order)),
            lambda: _Named(x.reshape(x.size), ("*".join(axes),)),
            lambda: a.like(x[::-1]),
            lambda: a.like(pt.roll(x, 3, axis=-1)),
            lambda: a.renamed(x[1:], 0, f"({axes[0]}-1)"),
            lambda: a.renamed(x[..., ::2], x.ndim - 1, f"({axes[-1]}/2)"),
            lambda: a.renamed(x[:3], 0, f"({axes[0]}<3)"),
        )

    def combine(self, a: _Named) -> _Named:
        x, suffixes = a.x, [a.axes[i:] for i in range(len(a.axes) + 1)]
        y = self.rng.choice([b.x for b in self.pool if b.axes in suffixes])
        options = (lambda: x + y, lambda: x * pt.tanh(y), lambda: F.silu(x) - y)
        return a.like(self.rng.choice(options)())

    def reduce(self, a: _Named) -> _Named:
        if not a.axes:
            return a.like(-a.x)
        axis = self.rng.randrange(a.x.ndim)
        rest = a.axes[:axis] + a.axes[axis + 1 :]
        return self.one_of(
            lambda: _Named(a.x.sum(axis) / (a.x.shape[axis] + 1), rest),
            lambda: _Named(_padded(a.x, axis).max(axis), rest),
            lambda: _Named(_padded(a.x, axis).mean(axis), rest),
        )

    def matmul(self, a: _Named) -> _Named:
        others = [b for b in self.pool if len(b.axes) == 2 and b.axes[:1] == a.axes[-1:]]
        if not others or _is_large(a):
            return a.like(pt.tanh(a.x))
        b = self.rng.choice(others)
        return _Named(pt.tanh(a.x @ b.x / (b.x.shape[0] + 1)), (*a.axes[:-1], b.axes[1]))

    def along_an_axis(self, a: _Named) -> _Named:
        if not a.axes or _is_large(a):
            return a.like(F.gelu(a.x))
        x, axis = a.x, self.rng.randrange(a.x.ndim)
        name, size = a.axes[axis], x.shape[axis]
        other = self.rng.choice([b.x for b in self.pool if b.axes == a.axes])
        return self.one_of(
            lambda: a.renamed(pt.concat([x, other], axis=axis), axis, f"(2{name})"),
            lambda: a.renamed(_padded(x, axis), axis, f"({name}+3)"),
            lambda: a.renamed(
                pt.take(_padded(x, axis), self.numbers % (size + 3), axis=axis), axis, "n"
            ),
            lambda: a.like(pt.cumulative_sum(x, axis=axis) / (size + 1)),
            lambda: a.like(F.softmax(x, axis)),
            lambda: a.like(x if self.depth else pt.sort(x, axis=axis)),
        )

    def with_a_size(self, a: _Named) -> _Named:
        x, size = a.x, self.numbers.shape[0]
        return self.one_of(
            lambda: a.like(x * (size + 2) ** -0.5),
            lambda: a.like(-x if size > 4 else x + 1),
            lambda: a.like(x + (pt.arange(x.size) % 3).reshape(x.shape).astype(x.dtype)),
        )

    def masked(self, a: _Named) -> _Named:
        rows = self.rng.choice([b for b in self.pool if b.axes[:1] == ("n",)])
        return rows.renamed(rows.x[self.numbers % 3 == 0], 0, "k")

    def scan(self, a: _Named) -> _Named:
        xs = self.rng.choice([b for b in self.pool if b.axes and len(b.axes[0]) < 6])
        body, stacks_carry = self.nested(), self.rng.random() < 0.5

        def step(carry: pt.Tensor, row: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor]:
            new = body(a.like(carry), _Named(row, xs.axes[1:])) + pt.tanh(row.sum()) * 0.25
            return new, new if stacks_carry else carry - new

        final, ys = pt.scan(step, a.x, xs.x, reverse=self.rng.random() < 0.3)
        if _is_large(a) or self.rng.random() < 0.4:
            return a.like(final)
        return _Named(ys, (xs.axes[0], *a.axes))

    def cond(self, a: _Named) -> _Named:
        branches = [lambda x, f=f: f(a.like(x)) for f in (self.nested(), self.nested())]
        return a.like(pt.cond(self.numbers.sum() % 2 == 0, *branches, a.x))

    def while_loop(self, a: _Named) -> _Named:
        body, start = self.nested(), (self.numbers.sum() % 4, a.x)
        return a.like(
            pt.while_loop(lambda s: s[0] > 0, lambda s: (s[0] - 1, body(a.like(s[1]))), start)[1]
        )

    def gradient(self, a: _Named) -> _Named:
        function = self.nested()
        return a.like(pt.tanh(pt.grad(lambda x: (function(a.like(x)) ** 2).sum())(a.x)))


def _padded(x: pt.Tensor, axis: int) -> pt.Tensor:
    return pt.pad(x, [(1, 2) if a == axis else (0, 0) for a in range(x.ndim)], constant_values=1)


def _is_large(a: _Named) -> bool:
    return len("*".join(a.axes)) > _MAX_NAME or sum(map("".join(a.axes).count, "nmk8")) > 3


def _run(
    seed: int, dtype: Any, wrap: Callable[..., Any]
) -> tuple[list[np.ndarray], list[pt.Tensor]]:
    """Call the program at several sizes. Return its results and state, and every intermediate."""
    rng, intermediates = np.random.default_rng(seed), list[pt.Tensor]()
    state = pt.zeros(8, dtype=dtype)

    def function(inputs: Sequence[pt.Tensor], numbers: pt.Tensor) -> list[pt.Tensor]:
        pool = [_Named(state.detach(), ("8",)), *map(_Named, inputs, _INPUTS)]
        program = _Program(seed, pool, numbers)
        last = program.run(program.rng.randint(4, 14)).x
        intermediates.extend(x for x, _ in program.pool)
        state.assign(state * 0.5 + pt.tanh(last.sum() / (last.size + 1)))
        return [last, *(x for x, _ in program.rng.sample(program.pool, 2))]

    call, results = wrap(function), []
    for n, m in [(3, 5), (6, 7), *random.Random(seed).sample(_SIZES, 3)]:
        shapes = ([{"n": n, "m": m, "8": 8}[name] for name in axes] for axes in _INPUTS)
        inputs = [pt.asarray(rng.standard_normal(x, np.float32), dtype=dtype) for x in shapes]
        results += call(inputs, pt.asarray(rng.integers(100, size=n, dtype=np.int32)))
    return [x.numpy() for x in (*results, state)], intermediates


def _check(seed: int, dut: DeviceUnderTest) -> None:
    with dut.engine("reference").activate():
        expected, intermediates = _run(seed, pt.float64, lambda function: function)
        scale = max(np.abs(x.numpy()).max(initial=0) for x in intermediates)
    # Two in three programs declare their dimensions. `jit` has to find those of the others.
    declared: Any = {
        f"inputs.{i}": [x if x != "8" else None for x in axes] for i, axes in enumerate(_INPUTS)
    }
    dynamic = declared | {"numbers": ["n"]} if seed % 9 else None
    with dut.engine(**ENGINES[seed % len(ENGINES)]).activate():
        found, _ = _run(seed, pt.float32, functools.partial(pt.jit, dynamic=dynamic))
    for i, pair in enumerate(zip(found, expected, strict=True)):
        compare(f"result {i}", *pair, terms=len(intermediates), scale=scale)
