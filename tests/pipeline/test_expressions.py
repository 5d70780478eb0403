import math

import numpy as np
import pytest

import polytape as pt
from polytape_pipeline import ExpressionError, PortError, StageBuilder
from tests.pipeline.support import X, as_lists, expression, port, run, run_json, stage
from tests.support import close

V = np.float32([-2.5, -0.5, 0, 0.49999997, 1.5, 7])
NAN, INF = math.nan, math.inf
CASES = {
    "1 + 2 * x - 6 / 4": 1 + 2 * V - 1.5,
    "x % 2": [1.5, 1.5, 0, 0.49999997, 1.5, 1],
    "x % -2": [1.5, 1.5, 0, 0.49999997, 1.5, 1],
    "x % 0": [NAN] * 6,
    "-7 % -3 + 0 * x": [2] * 6,
    "round(x)": [-3, -1, 0, 0, 2, 7],
    "round(2.5) + round(-.5)": [2] * 6,
    "fract(x)": [0.5, 0.5, 0, 0.49999997, 0.5, 0],
    "floor(x) + 10 * ceil(x) + 100 * sign(x)": [-123, -101, 0, 110, 121, 177],
    "3 > x > 0": [1, 1, 1, 1, 1, 0],
    "x < 0 == i < 1": [1, 0, 1, 1, 1, 1],
    "x >= 1.5 || x <= -1 && i != 0": [0, 0, 0, 0, 1, 1],
    "!x - -!!x": [1] * 6,
    "x < 0 ? -1 : x ? i > 4 ? 3 : 2 : 0": [-1, -1, 0, 2, 2, 3],
    "x ? 1 / x : 5": [-0.4, -2, 5, 2, 1 / 1.5, 1 / 7],
    "1 / (x * x * 0)": [INF] * 6,
    "sqrt(x) ? 1 : 0": [1, 1, 0, 1, 1, 1],
    "min(x, sqrt(x))": [NAN, NAN, 0, 0.5, math.sqrt(1.5), math.sqrt(7)],
    "max(x, 1e-1) + clamp(x, -1, 1)": np.maximum(V, 0.1) + np.clip(V, -1, 1),
    "pow(x, 2) + pow(2, x) + abs(x)": V**2 + 2**V + abs(V),
    "sin(tau * i / n) + cos(pi) * e": np.sin(2 * np.pi * np.arange(6) / 6) - np.e,
    "tan(x) + atan(x) + atan2(x, -1)": np.tan(V) + np.arctan(V) + np.arctan2(V, -1),
    "asin(x / 8) * acos(x / 8) + log(exp(x))": np.arcsin(V / 8) * np.arccos(V / 8) + V,
    "(i + 16777217) % 2 + floor(i / 3)": [1, 0, 1, 1, 2, 1],
}


def test_arithmetic_follows_dart(engine):
    builder = StageBuilder("s")
    for text in CASES:
        builder.expression(text, inputs="input", outputs=text).output(text)
    for text, found in run(builder, V.reshape(2, 3)).items():
        assert found.spec == ((2, 3), pt.float32)
        np.testing.assert_allclose(found.numpy().ravel(), CASES[text], 1e-5, 1e-6, err_msg=text)


def test_indices_above_2_to_the_24_are_exact(reference):
    count = 2**24 + 4
    found = run(StageBuilder("s").expression("i % 2 + 2 * (i == n - 1)"), np.zeros(count, np.uint8))
    assert found.numpy()[-5:].tolist() == [1, 0, 1, 0, 3]


@pytest.mark.parametrize("dtype", [np.float64, np.int32, np.uint8])
def test_any_primary_input_gives_float32(engine, dtype):
    found = run(StageBuilder("s").expression("sin(x) + x * 100"), X.astype(dtype))["output"]
    assert found.dtype == pt.float32
    close(found, np.sin(X) + X * 100)


def test_names_are_looked_up_in_order(reference):
    arguments = {"a": 1, "b": 2, "c": "param:b", "d": "size:short", "pi": 0, "long": 7}
    text = "floor(pi) + 10 * a + 100 * b + 1000 * c + 10000 * d + short / 2 + long / 100"
    operation = expression(text, arguments=arguments, input_keys=["short", "input", "long"])
    found = run_json(
        stage("s", operation, parameters={"b": 5, "x": 9}, inputs=[port("input")]),
        inputs={"input": X, "short": [1, 1], "long": np.ones(9)},
    )
    assert found.numpy().tolist() == np.float32([25513.57, 25513.57, 25513.07, 25513.07]).tolist()


def test_the_builder_neither_truncates_nor_pads_other_inputs(reference):
    builder = StageBuilder("s").expression("x + other", inputs=["input", "other"])
    assert as_lists(run(builder, {"input": X, "other": np.arange(4)})) == {"output": [1, 3, 5, 7]}
    for other in ([1], np.arange(9)):
        with pytest.raises(PortError, match="same number of elements"):
            run(builder, {"input": X, "other": other})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x ** 2", "column 3.*use pow"),
        ("+x", "column 1"),
        ("x +", "ends"),
        ("(x", r"expected '\)'"),
        ("x ? 1", "expected ':'"),
        ("x y", "expected an operator"),
        ("x = 1", "found '='"),
        ("", "ends"),
        ("sine(x)", "did you mean 'sin'"),
        ("min(x)", "takes 2 arguments, not 1"),
        ("sin()", "takes 1 arguments, not 0"),
        ("gain * x", "'gain' is not a numeric parameter"),
        ("__import__('os')", "unknown function"),
        ("x.real", "found '.'"),
        ("(" * 100 + "x" + ")" * 100, "nests deeper"),
        ("x" * 30_000, "at most"),
    ],
    ids=lambda x: x[:20],
)
def test_invalid_use_gives_a_clear_error(text, message):
    with pytest.raises(ExpressionError, match=message):
        StageBuilder("s").expression(text).build()


def test_long_chains_need_no_recursion(reference):
    for text, expected in [
        ("+".join("x" * 1200), X * 1200),
        ("0?0:" * 1200 + "-" * 1201 + "x", -X),
    ]:
        close(run(StageBuilder("s").expression(text))["output"], expected)
