"""Running a function of tensors in each way, for the cases that are written by hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import polytape as pt
from polytape_conformance._compare import compare, expect, widened
from polytape_conformance._harness import Subject, soil


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def floats(*values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def agrees(
    subject: Subject,
    function: Callable[..., pt.Tensor],
    *inputs: np.ndarray,
    gives: ArrayLike | None = None,
    terms: int = 0,
    every_candidate: bool = False,
    **limits: Any,
) -> pt.Program:
    """Eager, fused and replayed, against `gives` or else the reference in float64."""
    if gives is None:
        with subject.engine("reference").activate():
            gives = function(*(pt.asarray(widened(x)) for x in inputs)).numpy()
    with subject.engine(**limits).activate() as engine:
        eager = function(*map(pt.asarray, inputs))
        compare("eager", eager.numpy(), gives, terms)
        tape = pt.jit(function).tape(*inputs).to_bytes()
        program = engine.compile(tape)
        for name in (None, *program.candidates) if every_candidate else (None,):
            compiled = engine.compile(tape, candidate=name) if name else program
            for way in ("fused", "replayed"):
                soil(engine, [eager.spec.nbytes])
                compare(f"{way} by {name or 'default'}", compiled(*inputs).numpy(), gives, terms)
    return program


def raises(
    subject: Subject,
    error: type[Exception],
    function: Callable[..., pt.Tensor],
    *inputs: np.ndarray,
    **limits: Any,
) -> None:
    """Eager, fused and replayed, the read of the result raises, and the next read does not."""
    with subject.engine(**limits).activate() as engine:
        program = engine.compile(pt.jit(function).tape(*inputs).to_bytes())
        for way in ("eager", "fused", "replayed"):
            result = (function if way == "eager" else program)(*map(pt.asarray, inputs))
            try:
                result.numpy()
            except error:
                result.numpy()
            else:
                expect(False, f"{way}: the read raised no {error.__name__}")
