"""What the scan kernels share: the operator, and the recursion of reduce-then-scan.

    totals = the reduction of each chunk of a line
    offsets = scan(totals), recursively
    result = the scan of each chunk, starting from the previous chunk's offset

No workgroup waits for another, so the order of the operations is the same in every run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from polytape._base.dtypes import DType, uint32, widened
from polytape._base.symbolic.sizes import hint, is_static
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines, lines_of
from polytape._templates.reduce.workgroup import Combine

# The total of consecutive elements. A segmented scan adds a uint32 that says whether a segment
# starts among them, in which case the total is that of the last segment.
Total = tuple[Scalar, ...]


@dataclass(frozen=True)
class Scan:
    """An inclusive scan: a group that ends in a command of `(x, axis)`.

    An optional second operand of bools marks the start of each segment.
    """

    body: Graph
    spec: DeviceSpec
    operator: Combine
    identity: Any

    @property
    def lines(self) -> Lines:
        return lines_of(self.body)

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The dtypes of a `Total`."""
        command = self.body.commands[-1]
        return (widened(self.body.values[command.result].dtype), uint32)[: len(command.operands)]

    def empty(self) -> Total:
        """Return the total of no elements."""
        return tuple(map(constant, (self.identity, 0), self.dtypes))

    def combine(self, earlier: Total, later: Total) -> Total:
        value = self.operator(earlier[0], later[0])
        if len(later) == 1:
            return (value,)
        return where(later[1] != 0, later[0], value), earlier[1] | later[1]


@dataclass(frozen=True)
class Pass:
    """One launch over the chunks of the lines.

    Attributes:
        sources: The values that hold the parts of each element.
        totals: If there are any, the pass only reduces, and stores each chunk's total in these.
        offsets: The scan of those totals, if a line has several chunks.
        target: Where the pass stores the scan, unless it only reduces.
    """

    scan: Scan
    lines: Lines
    chunks: Lines
    sources: tuple[int, ...]
    totals: tuple[int, ...] = ()
    offsets: int | None = None
    target: int | None = None

    def read(self, fused: Fused, flat: Index) -> Total:
        read = fused.at if self.sources[0] < len(self.scan.body.values) else fused.load
        parts = zip(self.sources, self.scan.dtypes, strict=True)
        return tuple(read(value, flat).astype(dtype) for value, dtype in parts)

    def start(self, fused: Fused, line: Index, chunk: Index) -> Total:
        """Return the total of the chunks before this one, or `empty` in a pass that reduces."""
        identity, *flags = self.scan.empty()
        if self.offsets is None:
            return identity, *flags
        previous = self.chunks.flat(line, (chunk - 1).clamp(self.chunks.length))
        return where(scalar(chunk) > 0, fused.load(self.offsets, previous), identity), *flags

    def store_total(self, fused: Fused, line: Index, chunk: Index, total: Total) -> None:
        for value, part in zip(self.totals, total, strict=True):
            fused.memory[value].store(self.chunks.flat(line, chunk), part)


class Schedule(Protocol):
    """A way to divide the lines into chunks, and the chunks among threads."""

    @property
    def chunk(self) -> int:
        """The number of elements in a chunk."""

    def covering(self, lines: Lines) -> Schedule:
        """Return the schedule with so many steps that a line of dynamic length is one chunk."""

    def part(self, work: Pass) -> Part:
        """Return the kernel of a pass."""


def reduce_then_scan(name: str, scan: Scan, schedule_for: Callable[[Lines], Schedule]) -> Candidate:
    scratch, command = Scratch(scan.body), scan.body.commands[-1]

    def steps(lines: Lines, sources: tuple[int, ...], target: int) -> Iterator[Part]:
        schedule, offsets = schedule_for(lines), None
        chunks = lines.resized(ceil_div(lines.length, schedule.chunk))
        if not is_static(lines.length) and hint(chunks.length) == 1:
            schedule, chunks = schedule.covering(lines), lines.resized(1)
        if chunks.length != 1:
            totals = tuple(scratch.new(chunks.size, dtype) for dtype in scan.dtypes)
            offsets = scratch.new(chunks.size, scan.dtypes[0])
            yield schedule.part(Pass(scan, lines, chunks, sources, totals=totals))
            yield from steps(chunks, totals, offsets)
        yield schedule.part(Pass(scan, lines, chunks, sources, offsets=offsets, target=target))

    parts = tuple(steps(scan.lines, command.operands, command.result))
    return Candidate(name, parts, tuple(scratch))
