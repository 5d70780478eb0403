"""The passes of a mixed-radix Stockham FFT, each of which is one launch.

for radix in factors(length):
    each butterfly loads `radix` points and multiplies them by their twiddle factors
    it computes their DFT, and stores it in the order of the next pass
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import DType
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines, lines_of


@dataclass(frozen=True)
class Pass:
    """Merges each `radix` transforms of length `done` into one.

    Its butterflies are numbered in the order in which their first points lie in memory.
    """

    body: Graph
    lines: Lines
    radix: int
    done: int
    source: int
    target: int

    @property
    def dtype(self) -> DType:
        return self.body.values[self.body.commands[-1].result].dtype

    @property
    def butterflies(self) -> Lines:
        return self.lines.resized(self.lines.length // self.radix)

    @property
    def reads_rows(self) -> bool:
        """Whether the points of one butterfly are adjacent in memory."""
        return self.butterflies.length * self.lines.stride == 1

    @property
    def writes_rows(self) -> bool:
        """Whether its results are."""
        return self.done * self.lines.stride == 1

    def phase(self, butterfly: Index) -> Index:
        """Return `p`, where the twiddle factor of point `r` is `p * r / (done * radix)` turns."""
        return self.butterflies.split(butterfly)[1] % self.done

    def read(self, fused: Fused, butterfly: Index, point: Index) -> Scalar:
        line, position = self.butterflies.split(butterfly)
        read = fused.at if self.done == 1 else fused.load
        return read(self.source, self.lines.flat(line, position + point * self.butterflies.length))

    def destination(self, butterfly: Index, point: Index) -> Index:
        """Return the position in the target of one of a butterfly's results."""
        line, position = self.butterflies.split(butterfly)
        block, phase = divmod(position, self.done)
        return self.lines.flat(line, (block * self.radix + point) * self.done + phase)


def stockham(
    name: str, body: Graph, radices: Sequence[int], part: Callable[[Pass], Part]
) -> Candidate:
    command, lines, scratch = body.commands[-1], lines_of(body), Scratch(body)
    steps, source, done = [], command.operands[0], 1
    for radix in radices:
        target = command.result
        if done * radix < lines.length:
            target = scratch.new(lines.size, body.values[target].dtype)
        steps.append(part(Pass(body, lines, radix, done, source, target)))
        source, done = target, done * radix
    return Candidate(name, tuple(steps), tuple(scratch))
