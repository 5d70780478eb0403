"""The serial scan: one thread for each chunk, with no workgroup memory.

    total = offset of the chunk
    for i in chunk: total += x[i]; y[i] = total

It suits CPUs, and lines that lie side by side in memory in numbers that fill the device.
"""

from __future__ import annotations

from dataclasses import dataclass

from polytape._base.symbolic.bounds import minimum
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._templates.candidate import Part, limit_growth
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines
from polytape._templates.scan.problem import Pass

_MAX_CHUNK = 1024


@dataclass(frozen=True)
class Serial:
    chunk: int

    def covering(self, lines: Lines) -> Serial:
        return Serial(lines.length)

    def part(self, work: Pass) -> Part:
        scan, lines = work.scan, work.lines
        width = 4 if lines.stride == 1 and lines.length % 4 == 0 else 1
        steps = minimum(self.chunk, lines.length) // width

        def visit(fused: Fused, item: Index) -> None:
            limit_growth(steps * width, _MAX_CHUNK)
            line, chunk = work.chunks.split(item)
            carry = k.Registers([work.start(fused, line, chunk)])
            with k.loop(steps) as step, k.below(chunk * steps + step, lines.length // width) as run:
                flats = [lines.flat(line, run * width + lane) for lane in range(width)]
                total, results = tuple(carry.get()[0]), []
                for flat in flats:
                    total = scan.combine(total, work.read(fused, flat))
                    results.append(total[0])
                carry.set([total])
                if work.target is not None:
                    fused.store(work.target, flats, results)
            if work.totals:
                work.store_total(fused, line, chunk, tuple(carry.get()[0]))

        return per_thread_part(scan.body, work.chunks.size, scan.spec, visit)
