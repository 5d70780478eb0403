"""Chooses the candidates for a sort, and their order."""

from __future__ import annotations

from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate, ceil_div, ceil_power_of_two, floor_power_of_two
from polytape._templates.sort.problem import Sort
from polytape._templates.sort.serial import serial_sort
from polytape._templates.sort.tiled import TiledSort

_INITIAL_RUNS = (32, 256)
_TILES = ((256, 17), (256, 9))  # The most threads in a workgroup, and records in a thread.
_LOCAL_BYTES = 72 << 10  # More would leave a core too few workgroups.
_SEARCH_BYTES = 16  # The workgroup memory that holds the bounds of a tile.
_FEW_ITEMS = 5


def sort_candidates(body: Graph, spec: DeviceSpec, *, indices: bool) -> list[Candidate]:
    """Return the kernels for a `Sort`."""
    sort = Sort(body, indices)
    lines = sort.lines.example.resized(sort.capacity)
    is_small = not spec.cpu and lines.size <= 1024 * spec.cores
    # Longer initial runs cost more comparisons but save launches.
    runs = [min(run, lines.length) for run in sorted(_INITIAL_RUNS, reverse=is_small)]
    serial = [serial_sort(sort, spec, run) for run in dict.fromkeys(runs)]
    if spec.cpu or spec.threads < 2 or lines.length <= 2:
        return serial
    # Fewer records in a thread shorten the latency, and more save passes.
    tilings: dict[TiledSort, str] = {}
    for threads, items in sorted(_TILES, reverse=not is_small):
        tilings.setdefault(_tiling(sort, spec, threads, items), f"merge-{threads}x{items}")
    tiled = [tiling.candidate(name) for tiling, name in tilings.items()]
    # Ranking needs no barriers, and has a thread for every element.
    if is_small and lines.length <= min(_INITIAL_RUNS):
        return [serial[0], *tiled]
    return [*tiled, serial[0]]


def _tiling(sort: Sort, spec: DeviceSpec, threads: int, items: int) -> TiledSort:
    """Return the largest tiling up to this one that suits the device and the lines."""
    lines = sort.lines.example.resized(sort.capacity)
    record_bytes = sum(dtype.itemsize for dtype in sort.dtypes)
    capacity = (min(spec.local_bytes, _LOCAL_BYTES) - _SEARCH_BYTES) // record_bytes
    # A thread's records may take half of its registers.
    items = min(items, (2 * spec.costs.thread_registers // record_bytes - 1) | 1)
    threads = max(floor_power_of_two(min(threads, spec.threads, capacity // (items // 2 + 1))), 2)
    items = max(min(items, (capacity // threads - 1) | 1), 1)
    if lines.length > threads * items:
        return TiledSort(sort, spec, 1, threads, items)
    if lines.size < spec.cores * threads * items:  # Too little to fill the device.
        items = min(items, _FEW_ITEMS)
    lanes = min(ceil_power_of_two(ceil_div(lines.length, items)), threads)
    rows = min(threads // lanes, ceil_power_of_two(lines.count))
    return TiledSort(sort, spec, rows, lanes, ceil_div(lines.length, lanes) | 1)
