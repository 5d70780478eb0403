"""The fast Fourier transform in Stockham's order: a step for each factor of the length."""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Sequence

from polytape._base.dtypes import DType, real_dtype
from polytape._device import Limits
from polytape._kernel.index import Index
from polytape._kernel.scalar import Complex, Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.map import each_unit

LARGEST_RADIX = 16


def radices(length: int, largest: int = LARGEST_RADIX) -> list[int] | None:
    """Few factors of at most `largest`, or None if the length has a larger prime."""
    found = []
    while length > 1:
        radix = next((r for r in range(largest, 1, -1) if length % r == 0), None)
        if radix is None:
            return None
        found.append(radix)
        length //= radix
    return found or [1]


def fourier_candidates(body: Graph, limits: Limits) -> list[Candidate]:
    """For a command of `(x, axis)`."""
    command = body.commands[-1]
    shape, dtype = body.values[command.result]
    lines = Lines.of(shape, command.attrs["axis"])
    candidates = []
    plans = {tuple(radices(lines.length, largest) or ()): largest for largest in (16, 8)}
    for plan, largest in plans.items():
        scratch, steps, source, done = Scratch(body), [], command.operands[0], 1
        for radix in plan:
            last = done * radix == lines.length
            target = command.result if last else scratch.new(lines.size, dtype)
            steps.append(_step(body, lines, radix, done, (source, target), limits))
            source, done = target, done * radix
        if steps:
            candidates.append(Candidate(f"stockham-{largest}", tuple(steps), tuple(scratch)))
    return candidates


def _step(
    body: Graph, lines: Lines, radix: int, done: int, ends: tuple[int, int], limits: Limits
) -> Part:
    """Join `radix` transforms of the length `done` into one. A thread does one butterfly."""
    (source, target), units = ends, lines.resized(lines.length // radix)

    def visit(fused: Fused, unit: Index) -> None:
        line, position = units.split(unit)
        block, phase = divmod(position, done)
        read = fused.at if done == 1 else fused.load
        terms = [read(source, lines.flat(line, position + r * units.length)) for r in range(radix)]
        for r in range(1, radix) if done > 1 else ():
            terms[r] *= _root(phase * r, done * radix, real_dtype(terms[r].dtype))
        for r, result in enumerate(_transform(terms)):
            place = (block * radix + r) * done + phase
            fused.memory[target].store(lines.flat(line, place), result)

    return each_unit(body, units.size, limits, visit)


def _root(steps: Index, whole: int, dtype: DType) -> Scalar:
    """e^(-2πi steps/whole). Quarter turns come off exactly, and a Taylor series does the rest.

    This needs no table, and no sine, which a device may lack in float64.
    """
    quarters, rest = divmod(steps * 4 + whole // 2, whole)
    angle = scalar(rest - whole // 2).astype(dtype) * (math.pi / 2 / whole)
    cosine = sine = constant(1, dtype)
    for n in range(10 if dtype.itemsize == 4 else 18, 0, -2):
        cosine = 1 - angle * angle * (1 / (n * (n - 1))) * cosine
        sine = 1 - angle * angle * (1 / (n * (n + 1))) * sine
    z, turns = Complex(cosine, -angle * sine), scalar(quarters)
    turned = where((turns & 1) != 0, _turn(z, 1, 4), z)
    return where((turns & 2) != 0, -turned, turned)


def _transform(terms: Sequence[Scalar]) -> list[Scalar]:
    """A short transform in registers, split by its least factor."""
    n = len(terms)
    if n == 1:
        return list(terms)
    factor = next(f for f in range(2, n + 1) if n % f == 0)
    rest, parts = n // factor, [_transform(terms[r::factor]) for r in range(factor)]
    turned = [[_turn(x, r * j, n) for j, x in enumerate(part)] for r, part in enumerate(parts)]
    return [
        functools.reduce(operator.add, (_turn(turned[r][j], r * q, factor) for r in range(factor)))
        for q in range(factor)
        for j in range(rest)
    ]


def _turn(z: Scalar, steps: int, whole: int) -> Scalar:
    """`z` times e^(-2πi steps/whole). Quarter turns take no product."""
    assert isinstance(z, Complex)
    quarters, left = divmod(4 * (steps % whole), whole)
    if left:
        return z * cmath.exp(-2j * cmath.pi * (steps % whole) / whole)
    quarter = Complex(z.imag, -z.real) if quarters % 2 else z
    return -quarter if quarters > 1 else quarter
