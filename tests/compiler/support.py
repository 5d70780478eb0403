"""Helpers for the compiler's tests. `planned` needs no driver."""

from dataclasses import replace
from unittest import mock

import pytest

import polytape as pt
from polytape._compiler.graph import rewrites
from polytape._compiler.graph.commands import is_view
from polytape._tape.graph import needed
from polytape._tape.verify import verify_graph
from polytape.plugin import plan
from tests.support import close, saved_spec


def planned(function, *inputs, spec="h100-cuda", **changes):
    """Return the function's plan for a saved spec, with some of its fields changed."""
    tape = pt.jit(function).tape(*inputs)
    with mock.patch.object(rewrites, "dump", _verify):
        return plan(tape, replace(saved_spec(spec), **changes), strict=True)


def _verify(rewrite, graph):
    try:
        verify_graph(graph)
    except pt.TapeError as error:
        pytest.fail(f"{rewrite} made an invalid graph: {error}")
    if rewrite == rewrites.REWRITES[-1].__name__:
        dead = [c.op.name for c in set(graph.commands) - set(needed(graph)) if not is_view(c)]
        assert not dead, f"a rewrite after simplify left dead code: {dead}"


def groups(plan):
    """Return the name of each fusion group of a plan, in order."""
    return [part.partition(":")[0] for d in plan.dispatches for part in d.summary.parts]


def arena_bytes(plan):
    return sum(plan.memory.arenas)


def checked(function, *inputs, tolerance=1e-5):
    """Check the function on the current engine against the reference, and return its program."""
    compiled = pt.jit(function)
    found = compiled(*inputs)
    with pt.Engine("reference"):
        expected = function(*map(pt.asarray, inputs))
        pairs = zip(*(x if isinstance(x, tuple) else [x] for x in (found, expected)), strict=True)
        for x, y in pairs:
            close(x, y, tolerance)
    return compiled.program(*inputs)
