"""The inclusive scan (prefix sum), optionally segmented, by reduce-then-scan.

    totals = the reduction of each chunk of a line
    offsets = scan(totals), recursively
    result = the serial scan of each chunk, starting from the previous chunk's offset

It needs no workgroup memory, and a given chunk size adds in the same order on every device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import bool_, uint32, widened
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, Part, Scratch, ceil_div
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.reduce.workgroup import Combine

_CHUNKS = (32, 512)


def scan_candidates(
    body: Graph, spec: DeviceSpec, combine: Combine, identity: Any
) -> list[Candidate]:
    """Return the kernels for a group that ends in a command of `(x, axis)`.

    An optional second operand of bools marks the start of each segment.
    """
    command = body.commands[-1]
    lines = Lines.of(body.values[command.result].shape, command.attrs["axis"])
    has_many_lines = spec.cpu or lines.count >= 256 * spec.cores
    candidates = []
    sizes = sorted(_CHUNKS, reverse=has_many_lines)
    for chunk in dict.fromkeys(min(size, lines.length) for size in sizes):
        scan = _Scan(body, spec, combine, identity, chunk, Scratch(body))
        steps = tuple(scan.steps(lines, command.operands, command.result))
        candidates.append(Candidate(f"scan-{chunk}", steps, tuple(scan.scratch)))
    return candidates


@dataclass
class _Scan:
    body: Graph
    spec: DeviceSpec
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

            def reduce_chunks(fused: Fused, item: Index) -> None:
                start = constant(self.identity, dtype)
                found = self._scan_chunk(fused, lines, sources, *chunks.split(item), start, None)
                for value, element in zip(totals, found, strict=False):
                    fused.store(value, [item], [element.astype(fused.memory[value].dtype)])

            yield per_thread_part(self.body, chunks.size, self.spec, reduce_chunks)
            scanned = self.scratch.new(chunks.size, dtype)
            yield from self.steps(chunks, totals, scanned)

        def scan_chunks(fused: Fused, item: Index) -> None:
            (line, chunk), start = chunks.split(item), constant(self.identity, dtype)
            if scanned is not None:
                before = fused.load(scanned, chunks.flat(line, (chunk - 1).clamp(chunks.length)))
                start = where(scalar(chunk) > 0, before, start)
            self._scan_chunk(fused, lines, sources, line, chunk, start, target)

        yield per_thread_part(self.body, chunks.size, self.spec, scan_chunks)

    def _scan_chunk(
        self,
        fused: Fused,
        lines: Lines,
        sources: tuple[int, ...],
        line: Index,
        chunk: Index,
        start: Scalar,
        target: int | None,
    ) -> tuple[Scalar, Scalar]:
        """Scan one chunk, and return its last total and whether a segment started in it."""
        read: Callable[[int, Index], Scalar]
        read = fused.at if sources[0] < len(self.body.values) else fused.load
        size = min(self.chunk, lines.length)
        width = 4 if lines.stride == 1 and lines.length % 4 == 0 else 1
        total, restarted = k.Variable(start), k.Variable(constant(False, bool_))
        with (
            k.loop(size // width) as step,
            k.below(chunk * (size // width) + step, lines.length // width) as item,
        ):
            flats, totals = [lines.flat(line, item * width + lane) for lane in range(width)], []
            for flat in flats:
                element = read(sources[0], flat)
                running = self.combine(total.get(), element)
                for flags in sources[1:]:
                    flag = read(flags, flat).astype(bool_)
                    running = where(flag, element, running)
                    restarted.set(restarted.get() | flag)
                total.set(running)
                totals.append(running)
            if target is not None:
                fused.store(target, flats, totals)
        return total.get(), restarted.get()
