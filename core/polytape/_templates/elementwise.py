"""The elementwise template: each thread computes one element or one vec4 of every output.

i = workgroup * threads + thread
if i < size: y[i] = relu(a[i] + b[i])
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from polytape._device_spec import DeviceSpec
from polytape._kernel.control import below, thread
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph
from polytape._templates.candidate import Part, ceil_div, floor_power_of_two
from polytape._templates.fused import Fused


def workgroup_size(spec: DeviceSpec) -> int:
    """Return the default workgroup size. Only parts of equal size can share a kernel."""
    return min(256, floor_power_of_two(spec.threads))


def per_thread_part(
    body: Graph, count: int, spec: DeviceSpec, visit: Callable[[Fused, Index], None]
) -> Part:
    """Return a part that calls `visit` in one thread for each position below `count`."""
    threads = workgroup_size(spec)

    def emit(memory: Sequence[Memory], workgroup: Index) -> None:
        with below(workgroup * threads + thread(), count) as item:
            visit(Fused(body, memory), item)

    return Part(threads, ceil_div(count, threads), emit)


def per_element_part(
    body: Graph, size: int, spec: DeviceSpec, visit: Callable[[Fused, list[Index]], None]
) -> Part:
    """Return a part that passes each position below `size` to `visit`, four at a time if it can."""
    width = 4 if size % 4 == 0 else 1

    def visit_item(fused: Fused, item: Index) -> None:
        visit(fused, [item * width + lane for lane in range(width)])

    return replace(per_thread_part(body, size // width, spec, visit_item), pointwise=True)


def elementwise_part(body: Graph, outputs: Sequence[int], spec: DeviceSpec) -> Part:
    """Return a part that computes and stores values that all have the same size."""
    size = body.values[outputs[0]].size
    return per_element_part(body, size, spec, lambda fused, flats: fused.write(outputs, flats))
