"""A Stockham pass of a large radix, whose butterflies are themselves FFTs in workgroup memory.

    tile = load(a few butterflies) * twiddle factors
    for radix in factors(the pass's radix): each thread does a small butterfly of the tile
    store(tile)

A line that fits a tile takes one pass. The tile interleaves its butterflies: point `p` of
butterfly `b` is in slot `p * batch + b`. So each stage reads consecutive slots.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from polytape._base.dtypes import DType, real_dtype
from polytape._kernel import control as k
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Complex, Scalar, scalar
from polytape._templates.candidate import Part, ceil_div
from polytape._templates.fft.butterfly import small_dft, twiddled
from polytape._templates.fft.problem import Pass
from polytape._templates.fused import Fused

_BANKS = 32
_DIRECT_BATCH = 4  # With more lines in a tile, a subgroup would load too little of each.

_Layout = Callable[[Index], Index]


def tile_bytes(points: int, dtype: DType) -> int:
    """Return the workgroup memory that a tile of so many points takes."""
    return _plane_size(points) * dtype.itemsize


def _plane_size(points: int) -> int:
    """Leave room for the padding, and put the imaginary parts half of the banks further on."""
    return ceil_div(points + points // 8, _BANKS) * _BANKS + _BANKS // 2


def _padded(run: int, stride: int) -> _Layout:
    """Return a layout without bank conflicts for runs of slots that are `stride` apart."""
    period = max(stride, _BANKS)
    if run >= _BANKS or stride // run % 2 or period < 8 * run:
        return lambda slot: slot
    return lambda slot: slot + slot // period * run


class _Tile:
    """Complex numbers in workgroup memory: the real parts, and then the imaginary parts."""

    def __init__(self, dtype: DType, points: int) -> None:
        self._plane = _plane_size(points)
        self._memory = local(real_dtype(dtype), 2 * self._plane)
        self._layout: _Layout | None = None

    def begin(self, layout: _Layout) -> None:
        """Wait until the old contents have been read. New ones will be stored in this layout."""
        if self._layout is not None:
            k.barrier()
        self._layout = layout

    def store(self, slot: Index, value: Scalar) -> None:
        for i, part in enumerate(value.parts):
            self._memory.store(self._address(slot, Index(i)), part)

    def load(self, slot: Index) -> Scalar:
        return Complex(self.load_part(slot, Index(0)), self.load_part(slot, Index(1)))

    def load_part(self, slot: Index, part: Index) -> Scalar:
        return self._memory.load(self._address(slot, part))

    def _address(self, slot: Index, part: Index) -> Index:
        assert self._layout is not None
        return part * self._plane + self._layout(slot)


@dataclass(frozen=True)
class TiledPass:
    """The kernel of one pass.

    Attributes:
        stages: The radices of the small butterflies. Their product is the pass's radix.
        batch: The pass's butterflies in a tile.
    """

    work: Pass
    stages: tuple[int, ...]
    batch: int
    threads: int

    @property
    def _points(self) -> int:
        return self.batch * self.work.radix

    def part(self) -> Part:
        return Part(self.threads, ceil_div(self.work.butterflies.size, self.batch), self._emit)

    def _emit(self, memory: Sequence[Memory], workgroup: Index) -> None:
        work, fused = self.work, Fused(self.work.body, memory)
        tile, first = _Tile(work.dtype, self._points), workgroup * self.batch

        def butterfly(slot: Index) -> Index:
            return (first + slot % self.batch).clamp(work.butterflies.size)

        def read(slot: Index) -> Scalar:
            return work.read(fused, butterfly(slot), slot // self.batch)

        load, done = read, 1
        if work.reads_rows and self.batch > _DIRECT_BATCH:
            self._load_rows(fused, tile, first)
            load = tile.load
        for radix in self.stages:
            count, results = self._points // radix, []
            for item in self._own(count):
                slot = item.clamp(count)
                points = [load(slot + r * count) for r in range(radix)]
                if done > 1:
                    points = twiddled(points, slot // self.batch % done, done * radix)
                elif work.done > 1:
                    points = self._twiddled(points, butterfly(slot), slot // self.batch)
                results.append(small_dft(points))
            run, done = done * self.batch, done * radix
            if done < work.radix:
                tile.begin(_padded(run, run * radix))
            else:
                tile.begin(_padded(1, self.batch if work.writes_rows else 1))
            for item, points in zip(self._own(count), results, strict=True):
                with k.below(item, count) as own:
                    block, offset = divmod(own, run)
                    for r, point in enumerate(points):
                        tile.store((block * radix + r) * run + offset, point)
            k.barrier()
            load = tile.load
        self._store(tile, first)

    def _twiddled(self, points: list[Scalar], butterfly: Index, first: Index) -> list[Scalar]:
        """Apply the pass's twiddle factors to evenly spaced points of one of its butterflies."""
        phase, period = self.work.phase(butterfly), self.work.done * self.work.radix
        offset = k.index(scalar(phase) * scalar(first), period // len(points))
        return twiddled(points, phase * (self.work.radix // len(points)), period, offset)

    def _own(self, count: int) -> list[Index]:
        """Return this thread's share of so many items. The last may be past the end."""
        return [k.thread() + start for start in range(0, count, self.threads)]

    def _load_rows(self, fused: Fused, tile: _Tile, first: Index) -> None:
        """Load whole lines in the order of memory, and transpose them into the tile."""
        work, items = self.work, self._own(self._points)
        places = [divmod(item.clamp(self._points), work.radix) for item in items]
        values = [work.read(fused, (first + b).clamp(work.butterflies.size), p) for b, p in places]
        tile.begin(_padded(1, self.batch))
        for item, value in zip(items, values, strict=True):
            with k.below(item, self._points) as own:
                row, point = divmod(own, work.radix)
                tile.store(point * self.batch + row, value)
        k.barrier()

    def _store(self, tile: _Tile, first: Index) -> None:
        """Store the tile with a thread for each real number, so that no store leaves gaps."""
        work, count = self.work, 2 * self._points
        target = Memory(work.target, real_dtype(work.dtype), 2 * work.lines.size)
        for item in self._own(count):
            with k.below(item, count) as own:
                number, part = divmod(own, 2)
                if work.writes_rows:
                    row, point = divmod(number, work.radix)
                else:
                    point, row = divmod(number, self.batch)
                value = tile.load_part(point * self.batch + row, part)
                with k.below(first + row, work.butterflies.size) as butterfly:
                    target.store(work.destination(butterfly, point) * 2 + part, value)
