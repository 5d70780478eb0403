"""A Stockham pass of a small radix, with one thread for each butterfly and no workgroup memory.

points = load(butterfly)
store(butterfly, dft(points * twiddle factors))
"""

from __future__ import annotations

from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._templates.candidate import Part
from polytape._templates.elementwise import per_thread_part
from polytape._templates.fft.butterfly import small_dft, twiddled
from polytape._templates.fft.problem import Pass
from polytape._templates.fused import Fused


def direct_pass(work: Pass, spec: DeviceSpec) -> Part:
    def visit(fused: Fused, butterfly: Index) -> None:
        points = [work.read(fused, butterfly, Index(r)) for r in range(work.radix)]
        if work.done > 1:
            points = twiddled(points, work.phase(butterfly), work.done * work.radix)
        for r, result in enumerate(small_dft(points)):
            fused.memory[work.target].store(work.destination(butterfly, Index(r)), result)

    return per_thread_part(work.body, work.butterflies.size, spec, visit)
