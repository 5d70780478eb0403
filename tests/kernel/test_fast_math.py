"""Where the guards against fast math go. The conformance suite checks the values."""

import numpy as np
import pytest

import polytape as pt
from tests.compiler.support import planned


def guards(function, *shapes, spec="h100-webgpu", **fields):
    inputs = [np.zeros(shape, np.float32) for shape in shapes]
    plan = planned(function, *inputs, spec=spec, **fields)
    return sum(x.code.text.split("@compute")[1].count("= keep(") for x in plan.dispatches)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda a, b, c: a + b, 0),
        (lambda a, b, c: a * b + c, 0),
        (lambda a, b, c: c - a * b, 0),
        (lambda a, b, c: (a + b) - c, 1),
        (lambda a, b, c: (a * b) * c, 1),
        (lambda a, b, c: a + (1 - b) * -1e9, 1),
        (lambda a, b, c: a * c + b * c, 1),
        (lambda a, b, c: a * b + a, 1),
        (lambda a, b, c: pt.isinf(a - b), 1),
        (lambda a, b, c: pt.exp(a - b) * c, 0),
        (lambda a, b, c: pt.exp(a) * pt.exp(b), 1),
        (lambda a, b, c: pt.maximum(a, b) + c, 0),
        (lambda a, b, c: -(a + b) + b, 1),
    ],
)
def test_only_a_rewrite_that_changes_a_value_is_guarded(function, count):
    assert guards(function, (), (), ()) == count
    assert guards(function, (), (), (), fast_math=False) == 0


def test_a_sum_guards_its_terms_and_its_result_but_not_its_additions():
    assert guards(lambda x: x.sum(1), (512, 4096)) == 0
    assert guards(lambda x: x.sum(1) - 1, (512, 4096)) == 1
    assert guards(lambda x, y: (x - y).sum(), (3,), (3,)) > 0


def test_a_matmul_has_none():
    assert guards(pt.matmul, (4096, 4096), (4096, 4096)) == 0
    assert guards(pt.matmul, (1, 768), (768, 3072)) == 0


@pytest.mark.parametrize("spec", ["chromium-swiftshader", "h100-webgpu"])
@pytest.mark.parametrize("name", ["divide", "floor_divide", "pow", "atan2", "hypot", "logaddexp"])
def test_the_special_cases_of_a_function_do_not_short_circuit(name, spec):
    x = np.ones(64, np.float32)
    (dispatch,) = planned(getattr(pt, name), x, x + 1, spec=spec).dispatches
    assert "&&" not in dispatch.code.text and "||" not in dispatch.code.text
