import operator

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.fuzz import expression
from tests.fuzz.strategies import damaged, seeded

LEVELS = [
    {"||": np.logical_or},
    {"&&": np.logical_and},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul},
]
BINARY = {symbol: (level, f) for level, row in enumerate(LEVELS, 1) for symbol, f in row.items()}
TIGHTEST = len(LEVELS) + 1
# A term is a tuple of its text with minimal parentheses, its precedence and its exact value.
ATOMS = {"0": 0, "1": 1, "3.": 3, ".5e1": 5, "gain": 2, "on": 1, "n": 6, "i": np.arange(6)}
LEAVES = [(text, TIGHTEST, np.zeros(6) + value) for text, value in ATOMS.items()]


def within(term, level):
    return term[0] if term[1] >= level else f"({term[0]})"


def binary(symbol, a, b):
    level, function = BINARY[symbol]
    return f"{within(a, level)}{symbol}{within(b, level + 1)}", level, 1.0 * function(a[2], b[2])


def unary(symbol, a):
    return symbol + within(a, TIGHTEST), TIGHTEST, -a[2] if symbol == "-" else 1.0 * (a[2] == 0)


def choice(test, a, b):
    return f"{within(test, 1)} ? {a[0]} : {b[0]}", 0, np.where(test[2], a[2], b[2])


def call(a, b):
    return f"max({a[0]}, {b[0]})", TIGHTEST, np.maximum(a[2], b[2])


def larger(terms):
    return st.one_of(
        st.builds(binary, st.sampled_from(list(BINARY)), terms, terms),
        st.builds(unary, st.sampled_from("-!"), terms),
        st.builds(choice, terms, terms, terms),
        st.builds(call, terms, terms),
    )


@seeded(200)
@given(damaged(expression))
def test_damaged_expressions(data):
    expression.check(data)


@seeded(150)
@given(st.recursive(st.sampled_from(LEAVES), larger, max_leaves=8))
def test_operators_bind_and_group_as_documented(term):
    assert expression.evaluated(term[0]).ravel().tolist() == term[2].tolist()
