"""Where the windows of a convolution or a pooling lie."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import polytape as pt
from polytape_onnx._table import Ints

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Grid(NamedTuple):
    """A number for each spatial axis in each field. The tape's ops take these as attributes."""

    sizes: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @staticmethod
    def of(sizes: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> Grid:
        rank = len(sizes)
        if rank > 3:
            raise pt.UnsupportedError(f"{rank} spatial axes are not supported; 3 is the most")
        ones, pads = (1,) * rank, pads or (0,) * 2 * rank
        grid = Grid(sizes, strides or ones, dilations or ones, pads[:rank], pads[rank:])
        if any(len(field) != rank for field in grid) or min(*sizes, *grid.strides, 1) < 1:
            raise pt.ShapeError(f"the strides, dilations and pads do not fit a kernel of {sizes}")
        return grid

    @property
    def attrs(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def extents(self) -> Ints:
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    def over(self, shape: Ints, auto_pad: AutoPad) -> Grid:
        """With the padding that `auto_pad` asks for over an input of (N, C, ...)."""
        if len(shape) != len(self.sizes) + 2:
            raise pt.ShapeError(f"a kernel of {self.sizes} does not fit an input of {shape}")
        if auto_pad in ("NOTSET", ""):
            return self
        axes = zip(shape[2:], self.strides, self.extents, strict=True)
        totals = [(-(-n // step) - 1) * step + extent - n for n, step, extent in axes]
        if auto_pad == "VALID":
            return self.padded_by([0] * len(totals), auto_pad)
        if min(totals) < -1:
            raise refused_gap(auto_pad)
        return self.padded_by(totals, auto_pad)

    def padded_by(self, totals: list[int], auto_pad: AutoPad) -> Grid:
        """With this much padding on each axis, and an odd element at the end if SAME_UPPER."""
        halves = [(max(n, 0) // 2, (max(n, 0) + 1) // 2) for n in totals]
        less, more = zip(*halves, strict=True)
        before, after = (less, more) if auto_pad == "SAME_UPPER" else (more, less)
        return self._replace(before=before, after=after)

    def rounded_up(self, shape: Ints) -> Grid:
        """With one more window for elements left over, unless it would start in the end's pads."""
        after = []
        axes = zip(shape[2:], self.extents, self.strides, self.before, self.after, strict=True)
        for size, extent, step, first, last in axes:
            start = -((extent - size - first - last) // step) * step
            start -= step * (start >= size + first)
            after.append(max(start, 0) + extent - size - first if start >= 0 else last)
        return self._replace(after=tuple(after))


def refused_gap(auto_pad: AutoPad) -> pt.UnsupportedError:
    return pt.UnsupportedError(
        f"auto_pad={auto_pad!r} is not supported where a stride longer than the kernel makes "
        "the pads negative, since runtimes differ in what they do then"
    )
