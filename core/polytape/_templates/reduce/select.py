"""Decides which kernels to offer for a group of reductions, and in what order."""

from __future__ import annotations

from polytape._base.symbolic.sizes import hint
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate
from polytape._templates.reduce.blocked import blocked_candidates
from polytape._templates.reduce.kernel import row_candidates
from polytape._templates.reduce.problem import reduce_problem

# With less work for each core, a reduction needs all the threads that it can get.
_BLOCKED_ELEMENTS_PER_CORE = 1 << 14


def reduce_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    problem = reduce_problem(body)
    if spec.cpu:
        return row_candidates(problem, spec)
    by_rows, blocked = row_candidates(problem, spec), blocked_candidates(problem, spec)
    rows, length = hint(problem.rows), hint(problem.length)
    is_large = rows * length >= _BLOCKED_ELEMENTS_PER_CORE * spec.cores
    # Only a problem of one pass can make up for few rows by sharing them among threads.
    has_rows = rows >= (16 if problem.splittable else length * spec.cores)
    return [*blocked, *by_rows] if is_large and has_rows else [*by_rows, *blocked]
