"""Picks a candidate for each body: the default, the one asked for, or the tuner's."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from polytape._base.errors import CompileError
from polytape._compiler.lower import Lowered, lower
from polytape._compiler.target import Options, Target
from polytape._compiler.tune import Contest
from polytape._tape.graph import Graph
from polytape._templates import portable_candidates
from polytape._templates.candidate import Candidate
from polytape._templates.product import Product

_QUICK_CANDIDATES = 4
_QUICK_SECONDS = 3.0
# Less work than this takes about as long as a launch, whichever kernel does it.
_QUICK_FROM_BYTES = 6 << 20
_QUICK_FROM_MULTIPLICATIONS = 1 << 26


@dataclass
class Choice:
    """The lowered candidate or, if none fits, the reason; and the names of all on offer."""

    lowered: Lowered | CompileError
    offered: tuple[str, ...] = ()


def choose(bodies: Iterable[Graph], target: Target, options: Options) -> dict[object, Choice]:
    """A choice for each distinct body, by its signature."""
    choices: dict[object, Choice] = {}
    contests: list[tuple[int, str, Choice, Contest]] = []
    for body in {body.signature: body for body in bodies}.values():
        portable, extra = portable_candidates(body, target.limits), target.extra_candidates(body)
        if native := getattr(body.commands[-1].op.lowering, "native", None):
            extra = [*native(body, target), *extra]
        offered = sorted([*portable, *extra], key=lambda candidate: not candidate.preferred)
        names = tuple(candidate.name for candidate in offered)
        elements = max(spec.size for spec in body.values)
        tune = options.tune == "full" or (options.tune == "quick" and _worth_tuning(body))
        wanted, key = options.candidate, ""
        if tune and len(offered) > 1 and wanted not in names:
            key = f"tuning {options.tune} {names} {_describe(body)} {target.identity}"
            wanted = (target.cache.get(key) or b"").decode(errors="replace")

        errors: list[CompileError] = []
        ranked = sorted(offered, key=lambda candidate: candidate.name != wanted)
        fitting = _fitting(body, ranked, target, options, errors)
        first = next(fitting, None)
        reason = errors[0] if errors else CompileError("the op has no kernel")
        choice = choices[body.signature] = Choice(first or reason, names)
        if first is not None and key and wanted not in names:
            rivals: Iterable[Lowered] = fitting
            if options.tune == "quick":
                later = offered[names.index(first.name) + 1 :]
                others = [candidate for candidate in later if candidate in extra]
                near = _fitting(body, (c for c in later if c in portable), target, options, [])
                count = 1 if offered[0].preferred else _QUICK_CANDIDATES - 1
                rivals = [*itertools.islice(near, count)]
                rivals += _fitting(body, others, target, options, [])
            contests.append((elements, key, choice, Contest(body, [first, *rivals], target)))

    kernels = target.build(source for *_, contest in contests for source in contest.sources())
    start = time.perf_counter()
    for _, key, choice, contest in sorted(contests, key=lambda entry: -entry[0]):
        if options.tune == "quick" and time.perf_counter() - start > _QUICK_SECONDS:
            break
        if (winner := contest.winner(kernels)) is not None:
            choice.lowered = winner
            target.cache.put(key, winner.name.encode())
    return choices


def _worth_tuning(body: Graph) -> bool:
    moved = sum(body.values[value].nbytes for value in (*body.inputs, *body.outputs))
    product = Product.of(body)
    multiplications = product.batch * product.m * product.n * product.k if product else 0
    return moved >= _QUICK_FROM_BYTES or multiplications >= _QUICK_FROM_MULTIPLICATIONS


def _fitting(
    body: Graph,
    candidates: Iterable[Candidate],
    target: Target,
    options: Options,
    errors: list[CompileError],
) -> Iterator[Lowered]:
    for candidate in candidates:
        try:
            yield lower(body, candidate, target.limits, any_size=options.any_size)
        except CompileError as error:
            errors.append(error)


def _describe(body: Graph) -> str:
    """The body in words that are the same in every process."""
    commands = [(c.op.name, c.operands, c.attrs) for c in body.commands]
    return f"{[str(spec) for spec in body.values]} {commands} {body.outputs}"
