"""Index arithmetic simplifies without changing values or losing bounds."""

import itertools
import math
import random

import numpy as np

from polytape._kernel.index import Bounded, Digit, Index, Symbol, flatten, unflatten


def evaluate(index, known):
    def atom(a):
        match a:
            case Symbol(key):
                return known[key]
            case Digit(base, divisor, modulus):
                assert evaluate(base, known) >= 0, "kernels use unsigned division"
                quotient = evaluate(base, known) // divisor
                return quotient % modulus if modulus else quotient
            case Bounded(base, low, high):
                return min(max(evaluate(base, known), low), high)

    return index.constant + sum(factor * atom(a) for a, factor in index.terms.items())


def test_simplified_arithmetic_keeps_its_value_and_its_bounds():
    rng = random.Random(0)
    points = [{"i": i, "j": j} for i, j in itertools.product(range(12), range(7))]
    for _ in range(400):
        pool = [
            (Index.symbol(n, size), np.array([p[n] for p in points]))
            for n, size in (("i", 12), ("j", 7))
        ]
        for _ in range(8):
            (a, x), (b, y), n = (
                rng.choice(pool),
                rng.choice(pool),
                rng.choice([1, 2, 3, 4, 6, 8, 12]),
            )
            options = [
                (a * n + b, x * n + y),
                (a - b + n, x - y + n),
                (a // n, x // n),
                (a % n, x % n),
            ]
            index, values = rng.choice([*options, (a.clamp(n), x.clip(0, n - 1))])
            assert [evaluate(index, point) for point in points] == values.tolist()
            assert index.low <= values.min() and values.max() <= index.high
            pool.append((index, values))


def test_flatten_undoes_unflatten_symbolically():
    for shape in [(6,), (2, 3), (4, 1, 5), (3, 4, 5, 2)]:
        flat = Index.symbol("i", math.prod(shape))
        assert flatten(unflatten(flat, shape), shape) == flat


def test_two_transposes_cancel():
    flat = Index.symbol("i", 15)
    once = flatten(unflatten(flat, (3, 5))[::-1], (5, 3))
    assert once != flat
    assert flatten(unflatten(once, (5, 3))[::-1], (3, 5)) == flat


def test_memoized_arithmetic_keeps_the_constants_apart():
    i = Index.symbol("i", 20)
    for constant in (0, 1, 7, -3, 12, 1):
        moved = flatten(unflatten(i * 2 + 3 + constant, (9, 6))[::-1], (6, 9))
        row, column = np.divmod(np.arange(20) * 2 + 3 + constant, 6)
        assert [evaluate(moved, {"i": x}) for x in range(20)] == (column * 9 + row).tolist()
