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
from polytape_conformance._cases import contract, limits, processes, values
from polytape_conformance._cases.ops import op_cases
from polytape_conformance._cases.programs import program_cases
from polytape_conformance._guards import Trespass
from polytape_conformance._harness import Case, Mismatch, Subject

PROGRAMS = 100
_CHUNK = 8  # Neighbouring cases share kernels, so they go to one process.


@dataclass(frozen=True)
class Outcome:
    id: str
    status: Literal["passed", "failed", "skipped"]
    message: str = ""


def _matcher(expression: str) -> Callable[[str], bool]:
    def test(term: str) -> tuple[str, bool]:
        match term.split():
            case []:
                return "", True
            case [word] if word not in ("not", "and", "or"):
                return word, True
            case ["not", word]:
                return word, False
        raise pt.ArgumentError(f"{term!r} is no part of an id: join parts with not, and, or")

    if "(" in expression:
        raise pt.ArgumentError("there are no brackets here: `and` binds before `or`")
    parts = re.split(r"\s+or\s+", expression.strip())
    alternatives = [[test(term) for term in re.split(r"\s+and\s+", part)] for part in parts]
    return lambda id: any(all((word in id) == sign for word, sign in all_) for all_ in alternatives)


def cases(expression: str = "", programs: int = PROGRAMS) -> list[Case]:
    """The cases whose ids match: parts of an id, joined by `not`, `and` and `or`."""
    wanted = _matcher(expression)
    others = (
        *values.CASES,
        *limits.CASES,
        *processes.CASES,
        *contract.CASES,
        *program_cases(programs),
    )
    return [*op_cases(wanted), *(case for case in others if wanted(case.id))]


def run_case(case: Case, subject: Subject) -> Outcome:
    """A skip is only ever the refusal, by its name, of a dtype that a device need not have."""
    try:
        case.run(subject)
    except (Mismatch, Trespass) as error:
        return Outcome(case.id, "failed", str(error))
    except Exception as error:  # A backend under test may raise anything.
        if isinstance(error, pt.UnsupportedError) and case.optional & {*str(error).split()}:
            return Outcome(case.id, "skipped", str(error).split(": ", 1)[-1].split(". ")[0])
        return Outcome(case.id, "failed", f"{type(error).__name__}: {error}")
    return Outcome(case.id, "passed")


def repeat_command(id: str, device: str) -> str:
    kind, _, number = id.partition("/")
    more = f" --programs {int(number) + 1}" if kind == "program" else ""
    return f"polytape conform --device {device} -k {id}{more}"


def run(expression: str, programs: int, device: str, jobs: int = 0) -> Iterator[Outcome]:
    """Each case's outcome, in order: from this process, or from `jobs` others.

    Those see only the ops that plugins register. A case that crashes its process fails.
    """
    chosen = cases(expression, programs)
    if not jobs:
        with contextlib.closing(Subject(device)) as subject:
            yield from (run_case(case, subject) for case in chosen)
        return
    work = functools.partial(_run_by_id, (expression, programs, device))
    left, searching = collections.deque(case.id for case in chosen), False
    while left:
        # After a crash, cases go one at a time until the one that causes it is known.
        workers = 1 if searching else jobs
        chunk = 1 if workers == 1 else min(_CHUNK, len(left) // (8 * jobs) + 1)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        try:
            for outcome in pool.map(work, list(left), chunksize=chunk):
                left.popleft()
                yield outcome
        except BrokenProcessPool:
            if workers == 1:
                yield Outcome(left.popleft(), "failed", "it crashed its process")
            searching = workers > 1
        finally:
            pool.shutdown(cancel_futures=True)


@functools.cache
def _worker(expression: str, programs: int, device: str) -> tuple[dict[str, Case], Subject]:
    return {case.id: case for case in cases(expression, programs)}, Subject(device)


def _run_by_id(job: tuple[str, int, str], id: str) -> Outcome:
    by_id, subject = _worker(*job)
    return run_case(by_id[id], subject)
