"""Chooses the candidates for an FFT: its passes, and the tile of each."""

from __future__ import annotations

import functools
import math

from polytape._base.dtypes import DType
from polytape._base.symbolic.sizes import hint, plain
from polytape._device_spec import DeviceSpec
from polytape._tape.graph import Graph
from polytape._templates.candidate import (
    Candidate,
    Part,
    ceil_div,
    ceil_power_of_two,
    floor_power_of_two,
)
from polytape._templates.fft.butterfly import LARGEST_RADIX, radices
from polytape._templates.fft.direct import direct_pass
from polytape._templates.fft.problem import Pass, stockham
from polytape._templates.fft.tiled import TiledPass, tile_bytes
from polytape._templates.lines import Lines, lines_of

_LARGEST_RADICES = (16, 8)  # Also about the number of points that a thread holds.
_LOCAL_BYTES = 76 << 10  # More would leave a core too few workgroups.
_MAX_THREADS = 512
_THREADS = 128  # The size of a workgroup, where the tile leaves a choice.
_SUBGROUP = 32  # Workgroups are multiples of this, which is the size of most subgroups.
_COALESCED_BYTES = 64  # A tile should cover so many consecutive bytes of memory.

_Passes = tuple[tuple[int, ...], ...]


def fft_candidates(body: Graph, spec: DeviceSpec) -> list[Candidate]:
    """Return the kernels for a group that ends in a command of `(x, axis)`."""
    lines, dtype = lines_of(body).example, body.values[body.commands[-1].result].dtype
    lines = lines.resized(plain(lines_of(body).length))
    plans = {tuple(radices(lines.length, largest) or ()): largest for largest in _LARGEST_RADICES}
    direct = [
        stockham(f"stockham-{largest}", body, plan, functools.partial(direct_pass, spec=spec))
        for plan, largest in plans.items()
        if plan
    ]
    # A short transform is a single pass anyway. A tile can only coalesce its accesses.
    is_coalesced = lines.stride * dtype.itemsize >= _COALESCED_BYTES or lines.length <= 2
    if spec.cpu or (lines.length <= LARGEST_RADIX and is_coalesced):
        return direct
    # A thread's points should take at most a quarter of its registers.
    is_tight = LARGEST_RADIX * dtype.itemsize > spec.costs.thread_registers
    tiled: dict[_Passes, Candidate] = {}
    for largest in sorted(_LARGEST_RADICES, reverse=not is_tight):
        capacity = _capacity(dtype, spec, largest)
        passes = _passes(lines, dtype, capacity, largest)
        if passes and passes not in tiled:
            stages = {math.prod(x): x for x in passes}
            part = functools.partial(_tiled_pass, spec=spec, stages=stages, capacity=capacity)
            name = f"stockham-tiled-{largest}"
            tiled[passes] = stockham(name, body, list(map(math.prod, passes)), part)
    return [*tiled.values(), direct[0]]


def _passes(lines: Lines, dtype: DType, capacity: int, largest: int) -> _Passes:
    """Return the radices of the stages of each pass, or nothing if the length has no such split."""
    if radices(lines.length, largest) is None:
        return ()
    # Unless a butterfly is contiguous, a tile must hold several that are side by side.
    batch = _COALESCED_BYTES // dtype.itemsize
    if lines.length * min(ceil_power_of_two(lines.stride), batch // 2) > capacity:
        return tuple(
            _balanced_factors(factor, largest)
            for factor in _balanced_factors(lines.length, capacity // batch)
        )
    return (_balanced_factors(lines.length, largest),)


def _capacity(dtype: DType, spec: DeviceSpec, per_thread: int) -> int:
    """Return the most points that a tile can hold."""
    points = min(spec.threads, _MAX_THREADS) * per_thread
    while points and tile_bytes(points, dtype) > min(spec.local_bytes, _LOCAL_BYTES):
        points -= ceil_div(points, 64)
    return points


def _balanced_factors(length: int, largest: int) -> tuple[int, ...]:
    """Split a length into few factors of at most `largest` and of about one size, if it can be."""
    found = radices(length, largest)
    if found is None:
        return ()
    for bound in range(math.floor(length ** (1 / len(found))), largest):
        balanced = None if length % bound else radices(length, bound)
        if balanced is not None and len(balanced) <= len(found):
            return tuple(balanced)
    return tuple(found)


def _tiled_pass(
    work: Pass, spec: DeviceSpec, stages: dict[int, tuple[int, ...]], capacity: int
) -> Part:
    own = stages[work.radix]
    # A thread has one butterfly in each stage, unless the stage's radix is much smaller.
    per_thread = min(radix for radix in own if 3 * radix > 2 * max(own))
    least = 1 if work.reads_rows else 2 * _COALESCED_BYTES // work.dtype.itemsize
    # A small problem gets small tiles, which spread it over more cores.
    wanted = min(_THREADS * per_thread // work.radix, hint(work.butterflies.size) // spec.cores)
    wanted = max(wanted, least, _SUBGROUP * per_thread // work.radix)
    batch = floor_power_of_two(min(wanted, capacity // work.radix))
    batch = min(batch, ceil_power_of_two(hint(work.butterflies.size)))
    threads = ceil_div(batch * work.radix // per_thread, _SUBGROUP) * _SUBGROUP
    return TiledPass(work, own, batch, min(threads, spec.threads, _MAX_THREADS)).part()
