"""Selects cases and runs them, in this process or in several."""

from __future__ import annotations

import collections
import contextlib
import functools
import multiprocessing
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Literal

import polytape as pt
from polytape_conformance._cases import edge_values, engine, half_precision, limits, processes
from polytape_conformance._cases.dynamic_programs import dynamic_program_cases
from polytape_conformance._cases.ops import op_cases
from polytape_conformance._cases.programs import program_cases
from polytape_conformance._guards import OutOfBoundsWrite
from polytape_conformance._harness import Case, DeviceUnderTest, Mismatch

PROGRAMS = 100
_CHUNK = 8  # Neighbouring cases share kernels, so they go to one process.


@dataclass(frozen=True)
class Outcome:
    id: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


def _matcher(expression: str) -> Callable[[str], bool]:
    def parse(term: str) -> tuple[str, bool]:
        match term.split():
            case []:
                return "", True
            case [word] if word not in ("not", "and", "or"):
                return word, True
            case ["not", word]:
                return word, False
        raise pt.ArgumentError(f"{term!r} is not a part of an id; join parts with not, and, or")

    if "(" in expression:
        raise pt.ArgumentError("brackets are not supported; `and` binds tighter than `or`")
    parts = re.split(r"\s+or\s+", expression.strip())
    alternatives = [[parse(term) for term in re.split(r"\s+and\s+", part)] for part in parts]

    def matches(id: str) -> bool:
        return any(all((word in id) == wanted for word, wanted in terms) for terms in alternatives)

    return matches


def cases(expression: str = "", programs: int = PROGRAMS) -> list[Case]:
    """Return the cases that match `expression`: substrings of ids with `not`, `and` and `or`."""
    wanted = _matcher(expression)
    others = (
        *edge_values.CASES,
        *half_precision.CASES,
        *limits.CASES,
        *processes.CASES,
        *engine.CASES,
        *program_cases(programs),
        *dynamic_program_cases(programs),
    )
    return [*op_cases(wanted), *(case for case in others if wanted(case.id))]


def run_case(case: Case, dut: DeviceUnderTest) -> Outcome:
    """Run a case. It is skipped only if an UnsupportedError names one of its optional dtypes."""
    try:
        case.run(dut)
    except (Mismatch, OutOfBoundsWrite) as error:
        return Outcome(case.id, "failed", str(error))
    except Exception as error:  # A backend under test may raise anything.
        if isinstance(error, pt.UnsupportedError) and case.optional & {*str(error).split()}:
            return Outcome(case.id, "skipped", str(error).split(": ", 1)[-1].split(". ")[0])
        if isinstance(error, pt.DeviceError):  # A lost device would fail the next cases too.
            with contextlib.suppress(pt.PolytapeError):
                dut.close()
        return Outcome(case.id, "failed", f"{type(error).__name__}: {error}")
    return Outcome(case.id, "passed")


def repeat_command(id: str, device: str) -> str:
    kind, _, number = id.partition("/")
    more = f" --programs {int(number.partition('/')[0]) + 1}" if kind == "program" else ""
    return f"polytape conform --device {device} -k {id}{more}"


def run(expression: str, programs: int, device: str, jobs: int = 0) -> Iterator[Outcome]:
    """Yield each case's outcome in order, running them here or in `jobs` worker processes.

    Workers see only the ops that plugins register. A case that crashes its worker fails.
    """
    selected = cases(expression, programs)
    if not jobs:
        with contextlib.closing(DeviceUnderTest(device)) as dut:
            yield from (run_case(case, dut) for case in selected)
        return
    work = functools.partial(_run_by_id, (expression, programs, device))
    remaining, isolating = collections.deque(case.id for case in selected), False
    while remaining:
        # After a crash, run one case at a time until the case that caused it is found.
        workers = 1 if isolating else jobs
        chunk = 1 if workers == 1 else min(_CHUNK, len(remaining) // (8 * jobs) + 1)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            for outcome in pool.map(work, list(remaining), chunksize=chunk):
                remaining.popleft()
                yield outcome
        except BrokenProcessPool:
            if workers == 1:
                yield Outcome(remaining.popleft(), "failed", "it crashed its process")
            isolating = workers > 1
        finally:
            pool.shutdown(cancel_futures=True)


@functools.cache
def _worker(expression: str, programs: int, device: str) -> tuple[dict[str, Case], DeviceUnderTest]:
    return {case.id: case for case in cases(expression, programs)}, DeviceUnderTest(device)


def _run_by_id(job: tuple[str, int, str], id: str) -> Outcome:
    by_id, dut = _worker(*job)
    return run_case(by_id[id], dut)
