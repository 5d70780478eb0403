"""The mixed-radix Stockham FFT, with one launch for each factor of the length.

for radix in factors(length):
    each thread loads `radix` points and multiplies them by their twiddle factors
    it computes their DFT in registers, and stores it in the order of the next stage
"""

from __future__ import annotations

import cmath
import functools
import math
import operator
from collections.abc import Sequence

from polytape._base.dtypes import DType, real_dtype
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._kernel.scalar import Complex, Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines

LARGEST_RADIX = 16


def radices(length: int, largest: int = LARGEST_RADIX) -> list[int] | None:
    """Split a length into few factors of at most `largest`, or return None if it cannot be."""
    found = []
    while length > 1:
        radix = next((r for r in range(largest, 1, -1) if length % r == 0), None)
        if radix is None:
            return None
        found.append(radix)
        length //= radix
    return found or [1]


def fft_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels for a group that ends in a command of `(x, axis)`."""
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
            steps.append(_stage(body, lines, radix, done, (source, target), spec))
            source, done = target, done * radix
        if steps:
            candidates.append(Candidate(f"stockham-{largest}", tuple(steps), tuple(scratch)))
    return candidates


def _stage(
    body: Graph, lines: Lines, radix: int, done: int, ends: tuple[int, int], spec: DeviceSpec
) -> Part:
    """Merge each `radix` transforms of length `done` into one. A thread computes one butterfly."""
    (source, target), butterflies = ends, lines.resized(lines.length // radix)

    def visit(fused: Fused, butterfly: Index) -> None:
        line, position = butterflies.split(butterfly)
        block, phase = divmod(position, done)
        read = fused.at if done == 1 else fused.load
        inputs = [
            read(source, lines.flat(line, position + r * butterflies.length)) for r in range(radix)
        ]
        if done > 1:
            for r in range(1, radix):
                inputs[r] *= _twiddle(phase * r, done * radix, real_dtype(inputs[r].dtype))
        for r, result in enumerate(_small_dft(inputs)):
            destination = (block * radix + r) * done + phase
            fused.memory[target].store(lines.flat(line, destination), result)

    return per_thread_part(body, butterflies.size, spec, visit)


def _twiddle(steps: Index, period: int, dtype: DType) -> Scalar:
    """Return e^(-2πi steps/period), by exact quarter turns and a Taylor series for the rest.

    This needs neither a table nor a sine function, which a device may lack in float64.
    """
    quarters, rest = divmod(steps * 4 + period // 2, period)
    angle = scalar(rest - period // 2).astype(dtype) * (math.pi / 2 / period)
    cosine = sine = constant(1, dtype)
    for n in range(10 if dtype.itemsize == 4 else 18, 0, -2):
        cosine = 1 - angle * angle * (1 / (n * (n - 1))) * cosine
        sine = 1 - angle * angle * (1 / (n * (n + 1))) * sine
    z, turns = Complex(cosine, -angle * sine), scalar(quarters)
    rotated = where((turns & 1) != 0, _rotate(z, 1, 4), z)
    return where((turns & 2) != 0, -rotated, rotated)


def _small_dft(inputs: Sequence[Scalar]) -> list[Scalar]:
    """Compute a short DFT in registers, by Cooley-Tukey on its smallest factor."""
    n = len(inputs)
    if n == 1:
        return list(inputs)
    factor = next(f for f in range(2, n + 1) if n % f == 0)
    rest, parts = n // factor, [_small_dft(inputs[r::factor]) for r in range(factor)]
    rotated = [[_rotate(x, r * j, n) for j, x in enumerate(part)] for r, part in enumerate(parts)]
    return [
        functools.reduce(
            operator.add, (_rotate(rotated[r][j], r * q, factor) for r in range(factor))
        )
        for q in range(factor)
        for j in range(rest)
    ]


def _rotate(z: Scalar, steps: int, period: int) -> Scalar:
    """Return `z` times e^(-2πi steps/period). Quarter turns need no multiplication."""
    assert isinstance(z, Complex)
    quarters, left = divmod(4 * (steps % period), period)
    if left:
        return z * cmath.exp(-2j * cmath.pi * (steps % period) / period)
    quarter = Complex(z.imag, -z.real) if quarters % 2 else z
    return -quarter if quarters > 1 else quarter
