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

RNG_STATE = [Spec((), pt.uint32)] * 3
WINDOW = {"sizes": (1,), "strides": (1,), "dilations": (1,), "before": (0,), "after": (0,)}


def floats(*shapes):
    return [Spec(shape, pt.float32) for shape in shapes]


@pytest.mark.slow
@seeded(2000)
@given(st.randoms(use_true_random=True), st.integers(5, 14))
def test_what_shape_inference_accepts_can_be_run_and_compiled(random, size):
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
        ("max_pool", floats((4,)), WINDOW | {"strides": (2**62,), "before": (2**62,)}),
        ("attention_sums", floats((1, 4), (2, 4), (2, 0)), {"scale": 1.0}),
        ("attention_sums", floats((1, 4), (2, 4), (2, 4)), {"scale": 1.0, "max_weight": 0.0}),
        ("rope", [*floats((1, 64)), Spec((1,), pt.int32)], {"base": 5e-324, "interleaved": False}),
        *(
            (
                "attention",
                floats(*[(2, 2)] * 3) + RNG_STATE,
                {"causal": False, "scale": 1.0, "dropout": p},
            )
            for p in (-0.5, 2.0, math.nan)
        ),
    ],
)
def test_a_command_that_could_not_run_is_refused(name, specs, attrs):
    assert rules.verified(registry[name], specs, attrs) is None


def test_an_axis_beyond_32_bits_does_not_compile():
    specs = [*floats((2**40, 6)), Spec((), pt.int32)]
    graph = rules.verified(registry["gather"], specs, {"axis": 0})
    with pytest.raises(pt.CompileError):
        rules.Planner(graph, 0, rules.TARGETS[0], rules.Options(strict=True)).plan()


def test_the_seeds_are_valid_commands():
    assert all(rules.verified(*rules.command_of(seed)[:3]) for seed in rules.seeds())


@pytest.mark.parametrize("target", rules.TARGETS, ids=["gpu", "cpu"])
@pytest.mark.parametrize("step", [2**31, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("part", [(3, 1), (3, 0)])
def test_any_step_compiles_on_an_axis_of_at_most_one_element(target, step, part):
    attrs = {"starts": (1, 4), "steps": (1, step)}
    for name, specs, rest in [
        ("overlay", floats((), part), {"shape": (5, 12)}),
        ("covered", [], {"part": part, "shape": (5, 12)}),
        ("slice", floats((5, 12)), {"shape": part}),
    ]:
        assert rules.verified(registry[name], specs, attrs | rest)
        rules.check_command(registry[name], specs, attrs | rest, target)


def test_only_a_tensor_beyond_32_bits_excuses_a_compile_error():
    def graph(size):
        return rules.verified(registry["copy"], floats((size,)), {})

    too_large = pt.CompileError("kernels index with 32 bits")
    assert rules.is_legitimate_refusal(too_large, graph(2**31))
    assert not rules.is_legitimate_refusal(too_large, graph(8))
    assert not rules.is_legitimate_refusal(pt.CompileError("the op has no kernel"), graph(2**31))


def test_padding_that_no_window_covers_takes_no_memory(reference):
    x, far = np.array([[[3, 5]]], np.float32), 2**29
    assert pt.nn.functional.conv1d(x, x, stride=far, padding=far).tolist() == [[[0, 34, 0]]]
    attrs = WINDOW | {"strides": (far,), "before": (far,), "counted": (far,), "divisor": 0}
    assert registry["average_pool"].apply(x, **attrs).tolist() == [[[0, 3]]]
