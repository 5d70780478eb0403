"""Running totals: total each chunk of a line, scan those totals, and run over the chunks again.

It needs no workgroup memory, and adds in the same order on every device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import bool_, uint32, widened
from polytape._device import Limits
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch, ceil_div
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.map import each_unit
from polytape._templates.sharing import Combine

_CHUNKS = (32, 512)


def scan_candidates(
    body: Graph, limits: Limits, combine: Combine, identity: Any
) -> list[Candidate]:
    """For a command of `(x, axis)`. A second operand of bools marks where a total starts afresh."""
    command = body.commands[-1]
    lines = Lines.of(body.values[command.result].shape, command.attrs["axis"])
    busy = limits.cpu or lines.count >= 256 * limits.cores
    candidates = []
    for chunk in dict.fromkeys(min(n, lines.length) for n in _CHUNKS[:: -1 if busy else 1]):
        scan = _Scan(body, limits, combine, identity, chunk, Scratch(body))
        steps = tuple(scan.steps(lines, command.operands, command.result))
        candidates.append(Candidate(f"scan-{chunk}", steps, tuple(scan.scratch)))
    return candidates


@dataclass
class _Scan:
    body: Graph
    limits: Limits
    combine: Combine
    identity: Any
    chunk: int
    scratch: Scratch

    def steps(self, lines: Lines, sources: tuple[int, ...], target: int) -> Iterator[Part]:
        chunks = lines.resized(ceil_div(lines.length, self.chunk))
        dtype = widened(self.body.values[self.body.commands[-1].result].dtype)
        scanned = None
        if chunks.length > 1:
            totals = tuple(
                self.scratch.new(chunks.size, d) for d in (dtype, uint32)[: len(sources)]
            )

            def up(fused: Fused, unit: Index) -> None:
                start = constant(self.identity, dtype)
                found = self._run(fused, lines, sources, *chunks.split(unit), start, None)
                for value, element in zip(totals, found, strict=False):
                    fused.store(value, [unit], [element.astype(fused.memory[value].dtype)])

            yield each_unit(self.body, chunks.size, self.limits, up)
            scanned = self.scratch.new(chunks.size, dtype)
            yield from self.steps(chunks, totals, scanned)

        def down(fused: Fused, unit: Index) -> None:
            (line, chunk), start = chunks.split(unit), constant(self.identity, dtype)
            if scanned is not None:
                before = fused.load(scanned, chunks.flat(line, (chunk - 1).clamp(chunks.length)))
                start = where(scalar(chunk) > 0, before, start)
            self._run(fused, lines, sources, line, chunk, start, target)

        yield each_unit(self.body, chunks.size, self.limits, down)

    def _run(
        self,
        fused: Fused,
        lines: Lines,
        sources: tuple[int, ...],
        line: Index,
        chunk: Index,
        start: Scalar,
        target: int | None,
    ) -> tuple[Scalar, Scalar]:
        """Go over one chunk. Gives its last total, and whether a total started in it."""
        read: Callable[[int, Index], Scalar]
        read = fused.at if sources[0] < len(self.body.values) else fused.load
        size = min(self.chunk, lines.length)
        width = 4 if lines.stride == 1 and lines.length % 4 == 0 else 1
        total, restarted = k.Variable(start), k.Variable(constant(False, bool_))
        with (
            k.loop(size // width) as step,
            k.below(chunk * (size // width) + step, lines.length // width) as unit,
        ):
            flats, totals = [lines.flat(line, unit * width + lane) for lane in range(width)], []
            for flat in flats:
                element = read(sources[0], flat)
                running = self.combine(total.get(), element)
                for marks in sources[1:]:
                    mark = read(marks, flat).astype(bool_)
                    running = where(mark, element, running)
                    restarted.set(restarted.get() | mark)
                total.set(running)
                totals.append(running)
            if target is not None:
                fused.store(target, flats, totals)
        return total.get(), restarted.get()
