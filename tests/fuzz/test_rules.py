import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import polytape as pt
from polytape._base.dtypes import Spec
from polytape._base.registry import registry
from tests.fuzz import rules
from tests.fuzz.strategies import seeded

WORDS = [Spec((), pt.uint32)] * 3
GRID = {"sizes": (1,), "strides": (1,), "dilations": (1,), "before": (0,), "after": (0,)}


def floats(*shapes):
    return [Spec(shape, pt.float32) for shape in shapes]


@pytest.mark.slow
@seeded(2000)
@given(st.randoms(use_true_random=True), st.integers(5, 14))
def test_what_a_rule_takes_can_be_run_and_compiled(random, size):
    rules.check(random.randbytes(size))


@pytest.mark.parametrize(
    ("name", "specs", "attrs"),
    [
        ("add", floats((2,)), {"x2": 3.0}),
        ("copy", [], {"x": ((2,), pt.float32)}),
        ("linear", floats((2,), (2, 2)), {"bias": None}),
        ("segment_sums", floats((2,)), {"starts": ((2,), pt.bool), "axis": 0}),
        ("nextafter", floats((2,), (2,)), {"dtype": "float32"}),
        ("dequantize", floats((2, 1)), {"format": "float16", "columns": True, "dtype": pt.float32}),
        ("broadcast_to", floats(()), {"shape": (0, 2**62, 2**62)}),
        ("argsort", floats((2**31 + 1,)), {"axis": 0, "descending": False}),
        ("searchsorted", floats((2**31,), ()), {"right": True}),
        ("split", floats((2,)), {"axis": 0, "sizes": (3, -1)}),
        ("pick", [*floats((2, 130)), Spec((2,), pt.int8)], {"ignore_index": 0}),
        ("cross_entropy", [*floats((2, 3)), Spec((2,), pt.int32)], {"ignore_index": 2**32}),
        ("interpolate", floats((4,)), {"shape": (2,), "steps": (1e39,), "method": "nearest"}),
        ("max_pool", floats((4,)), GRID | {"strides": (2**62,), "before": (2**62,)}),
        ("attention_sums", floats((1, 4), (2, 4), (2, 0)), {"scale": 1.0}),
        ("rope", [*floats((1, 64)), Spec((1,), pt.int32)], {"base": 5e-324, "interleaved": False}),
        *(
            (
                "attention",
                floats(*[(2, 2)] * 3) + WORDS,
                {"causal": False, "scale": 1.0, "dropout": p},
            )
            for p in (-0.5, 2.0, math.nan)
        ),
    ],
)
def test_a_command_that_could_not_run_is_refused(name, specs, attrs):
    assert rules.verified(registry[name], specs, attrs) is None


def test_an_axis_beyond_32_bits_is_no_kernels():
    specs = [*floats((2**40, 6)), Spec((), pt.int32)]
    graph = rules.verified(registry["gather"], specs, {"axis": 0})
    with pytest.raises(pt.CompileError):
        rules.compile_graph(graph, 0, rules.TARGETS[0], rules.Options(strict=True))


def test_the_fuzzer_starts_from_commands_that_are_taken():
    assert all(rules.verified(*rules.command_of(seed)[:3]) for seed in rules.seeds())


def test_padding_that_no_window_covers_takes_no_memory(reference):
    x, far = np.array([[[3, 5]]], np.float32), 2**29
    assert pt.nn.functional.conv1d(x, x, stride=far, padding=far).tolist() == [[[0, 34, 0]]]
    attrs = GRID | {"strides": (far,), "before": (far,), "counted": (far,), "divisor": 0}
    assert registry["average_pool"].apply(x, **attrs).tolist() == [[[0, 3]]]
