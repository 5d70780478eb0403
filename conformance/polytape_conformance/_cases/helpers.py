"""Assertions for the cases that are not generated from op records."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import polytape as pt
from polytape_conformance._compare import compare, expect, widened
from polytape_conformance._harness import DeviceUnderTest, poison_pool


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def floats(*values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def check_result(
    dut: DeviceUnderTest,
    function: Callable[..., pt.Tensor],
    *inputs: np.ndarray,
    expected: ArrayLike | None = None,
    terms: int = 0,
    every_candidate: bool = False,
    **limits: Any,
) -> pt.Program:
    """Check a function's result when it is run eagerly, compiled and replayed.

    The expected result is `expected`, or else the reference's in float64.
    """
    if expected is None:
        with dut.engine("reference").activate():
            expected = function(*(pt.asarray(widened(x)) for x in inputs)).numpy()
    with dut.engine(**limits).activate() as engine:
        eager = function(*map(pt.asarray, inputs))
        compare("eager", eager.numpy(), expected, terms)
        tape = pt.jit(function).tape(*inputs).to_bytes()
        program = engine.compile(tape)
        for name in (None, *program.candidates) if every_candidate else (None,):
            compiled = engine.compile(tape, candidate=name) if name else program
            for mode in ("fused", "replayed"):
                poison_pool(engine, [eager.spec.nbytes])
                compare(
                    f"{mode} by {name or 'default'}", compiled(*inputs).numpy(), expected, terms
                )
    return program


def check_raises(
    dut: DeviceUnderTest,
    error: type[Exception],
    function: Callable[..., pt.Tensor],
    *inputs: np.ndarray,
    **limits: Any,
) -> None:
    """Check that the first read of the result raises `error`, and that the second does not.

    The function is run eagerly, compiled and replayed.
    """
    with dut.engine(**limits).activate() as engine:
        program = engine.compile(pt.jit(function).tape(*inputs).to_bytes())
        for mode in ("eager", "fused", "replayed"):
            result = (function if mode == "eager" else program)(*map(pt.asarray, inputs))
            try:
                result.numpy()
            except error:
                result.numpy()
            else:
                expect(False, f"{mode}: the read raised no {error.__name__}")
