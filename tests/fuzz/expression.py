"""Fuzz target for expressions: parse, print, parse again, and run on the reference."""

import warnings

import numpy as np

import polytape as pt
from polytape_pipeline import ExpressionError, Pipeline, StageBuilder
from polytape_pipeline._steps.expression_parser import FUNCTIONS, Apply, parse
from tests.pipeline.test_expressions import CASES

MODULES = ["polytape_pipeline._steps.expression_parser", "polytape_pipeline._steps.expression"]
WORDS = [f"{name}(".encode() for name in FUNCTIONS]
WORDS += b"|| && == != <= >= ? : , ( ) - ! % pi tau x i n gain on other 1e39 1e999 1e-50 .5".split()
INPUTS = {
    "input": np.float32([[-2, 0, 1], [np.nan, np.inf, 3]]),
    "other": np.int64([2**40, -1] * 3),
}


def seeds():
    return [text.encode() for text in (*CASES, "on ? gain * other : pow(-1, .5)")]


def bracketed(postfix):
    """Print a postfix expression with full parentheses, so that precedence plays no part."""
    stack = []
    for item in postfix:
        if not isinstance(item, Apply):
            stack.append("1e999" if item == float("inf") else str(item))
            continue
        operands = stack[-item.operands :]
        if item.name in FUNCTIONS:
            text = f"{item.name}({', '.join(operands)})"
        elif item.operands == 1:
            text = f"({item.name.replace('negative', '-')}{operands[0]})"
        else:
            text = f"({operands[0]} {item.name} {' : '.join(operands[1:])})"
        stack[-item.operands :] = [text]
    (text,) = stack
    return text


def evaluated(text):
    builder = StageBuilder("s").parameter("gain", 2.0).parameter("on", True)
    stage = builder.expression(text, inputs=list(INPUTS)).build()
    with pt.Engine("reference"), Pipeline("p", [stage]) as pipeline:
        return pipeline.run_once(INPUTS).numpy()


def check(data):
    text = data.decode(errors="surrogateescape")
    try:
        postfix = parse(text)
    except ExpressionError as error:
        assert len(str(error).encode()) < 1000
        return
    try:
        assert parse(bracketed(postfix)) == postfix
    except ExpressionError as error:
        assert "nests deeper" in str(error) or "at most" in str(error)
    try:
        with warnings.catch_warnings(action="error"):
            found = evaluated(text)
    except ExpressionError as error:
        assert "is not a numeric parameter" in str(error)
    else:
        assert (found.shape, found.dtype) == (INPUTS["input"].shape, np.float32)
