"""The map template: each thread computes a few elements of every output."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from polytape._device import Limits
from polytape._kernel.control import below, thread
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Part, ceil_div
from polytape._templates.fused import Fused


def workgroup_size(limits: Limits) -> int:
    """The size that templates use unless they have a reason, so that parts can share a kernel."""
    return min(256, 1 << (limits.threads.bit_length() - 1))


def each_unit(
    body: Graph, count: int, limits: Limits, visit: Callable[[Fused, Index], None]
) -> Part:
    """A part with a thread for each position below `count`."""
    threads = workgroup_size(limits)

    def emit(memory: Sequence[Memory], workgroup: Index) -> None:
        with below(workgroup * threads + thread(), count) as unit:
            visit(Fused(body, memory), unit)

    return Part(threads, ceil_div(count, threads), emit)


def each_element(
    body: Graph, size: int, limits: Limits, visit: Callable[[Fused, list[Index]], None]
) -> Part:
    """A part that hands `visit` each position below `size`, in fours where that is possible."""
    width = 4 if size % 4 == 0 else 1

    def visit_unit(fused: Fused, unit: Index) -> None:
        visit(fused, [unit * width + lane for lane in range(width)])

    return replace(each_unit(body, size // width, limits, visit_unit), pointwise=True)


def map_part(body: Graph, outputs: Sequence[int], limits: Limits) -> Part:
    """Compute and store values that all have one size."""
    size = body.values[outputs[0]].size
    return each_element(body, size, limits, lambda fused, flats: fused.write(outputs, flats))
