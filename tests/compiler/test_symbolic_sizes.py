"""Whatever the simplifier rewrites or proves must hold for plain integers."""

import itertools
import operator
import random

import pytest

from polytape._base.symbolic import bounds, sizes
from polytape._base.symbolic import polynomials as poly
from polytape._base.symbolic.codegen import evaluator
from polytape._base.symbolic.guards import Guards

VARIABLES = [
    poly.Variable("a", 0, None, 7),
    poly.Variable("b", 1, 40, 5),
    poly.Variable("c", 4, None, 8, 4),
]
POINTS = list(itertools.product((0, 1, 2, 3, 7, 64), (1, 2, 5, 40), (4, 8, 36)))
BINARY = [operator.add, operator.sub, operator.mul, bounds.minimum, bounds.maximum]


def expression(rng, leaves, depth=3):
    if not depth or rng.random() < 0.15:
        return rng.choice([*leaves, *leaves, 1, 2, 3, 8])
    left = expression(rng, leaves, depth - 1)
    if rng.random() < 0.45:
        divisor = rng.choice([2, 3, 4, 16, leaves[0] + 1, *leaves[1:], leaves[1] * leaves[2]])
        return rng.choice([operator.floordiv, operator.mod])(left, divisor)
    return rng.choice(BINARY)(left, expression(rng, leaves, depth - 1))


@pytest.mark.parametrize("first", range(0, 1000, 250))
def test_values_bounds_and_proofs_hold_at_all_sizes(first):
    symbols = [sizes.size_of(poly.dimension(x)) for x in VARIABLES]

    def pair(seed, leaves):
        rng = random.Random(seed)
        return expression(rng, leaves), expression(rng, leaves, 2)

    for seed in range(first, first + 250):
        with Guards().active() as guards:
            x, y = pair(seed, symbols)
            low, high, is_ordered = (
                bounds.smallest(x),
                bounds.largest(x),
                bounds.always_at_most(x, y),
            )
            divisor = bounds.gcd(x, y)
        assert not guards.found
        for point in POINTS:
            given, (a, b) = dict(zip("abc", point, strict=True)), pair(seed, point)
            assert sizes.evaluate(x, given, {}) == sizes.substitute(x, given) == a, (seed, point)
            assert low <= a <= high and (a <= b or not is_ordered), (seed, point)
            common = sizes.evaluate(divisor, given, {})
            assert (a % common, b % common) == (0, 0) if common else a == b == 0, (seed, point)


def test_compiled_expressions_have_the_values_of_interpreted_ones():
    names = "a", "b'); raise SystemExit #", "c"
    variables = [x._replace(name=name) for x, name in zip(VARIABLES, names, strict=True)]
    symbols, rng = [sizes.size_of(poly.dimension(x)) for x in variables], random.Random(0)
    with Guards().active():
        numbers = [expression(rng, symbols) for _ in range(100)]
        numbers += [sizes.real("max", x / 3, 2.5) ** 0.5 - x for x in numbers[:20]]
    evaluate = evaluator(numbers)
    for point in POINTS:
        given = dict(zip(names, point, strict=True))
        assert evaluate(given) == [sizes.evaluate(x, given, {}) for x in numbers]
