"""The sliding-window geometry of convolution and pooling."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

import polytape as pt
from polytape.op import max_size, min_size
from polytape_onnx._registry import Ints

AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """Each field has one entry for each spatial axis. The fields are the tape ops' attributes."""

    sizes: Ints
    strides: Ints
    dilations: Ints
    before: Ints
    after: Ints

    @staticmethod
    def of(sizes: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None) -> Window:
        rank = len(sizes)
        if rank > 3:
            raise pt.UnsupportedError(f"{rank} spatial axes are not supported; the limit is 3")
        ones, pads = (1,) * rank, pads or (0,) * 2 * rank
        window = Window(sizes, strides or ones, dilations or ones, pads[:rank], pads[rank:])
        if any(len(field) != rank for field in window) or min(*sizes, *window.strides, 1) < 1:
            raise pt.ShapeError(f"the strides, dilations and pads do not fit a kernel of {sizes}")
        return window

    @property
    def attrs(self) -> dict[str, Any]:
        return self._asdict()

    @property
    def extents(self) -> Ints:
        return tuple((n - 1) * d + 1 for n, d in zip(self.sizes, self.dilations, strict=True))

    def over(self, shape: Ints, auto_pad: AutoPad) -> Window:
        """Apply the padding that `auto_pad` gives for an input of shape (N, C, ...)."""
        if len(shape) != len(self.sizes) + 2:
            raise pt.ShapeError(f"a kernel of {self.sizes} does not fit an input of {shape}")
        if auto_pad in ("NOTSET", ""):
            return self
        axes = zip(shape[2:], self.strides, self.extents, strict=True)
        totals = [(-(-n // stride) - 1) * stride + extent - n for n, stride, extent in axes]
        if auto_pad == "VALID":
            return self.padded_by([0] * len(totals), auto_pad)
        if min_size(*totals) < -1:
            raise negative_pads_error(auto_pad)
        return self.padded_by(totals, auto_pad)

    def padded_by(self, totals: list[int], auto_pad: AutoPad) -> Window:
        """Split each axis's total padding in two. SAME_UPPER puts the odd element at the end."""
        halves = [(n // 2, n - n // 2) for n in (max_size(total, 0) for total in totals)]
        smaller, larger = zip(*halves, strict=True)
        before, after = (smaller, larger) if auto_pad == "SAME_UPPER" else (larger, smaller)
        return self._replace(before=before, after=after)

    def with_ceil_mode(self, shape: Ints) -> Window:
        """Apply `ceil_mode`: add a last partial window, unless it would start in the padding."""
        after = []
        axes = zip(shape[2:], self.extents, self.strides, self.before, self.after, strict=True)
        for size, extent, stride, first, last in axes:
            start = -((extent - size - first - last) // stride) * stride
            start -= stride * min_size(max_size(start - size - first + 1, 0), 1)
            after.append(start + extent - size - first if start >= 0 else last)
        return self._replace(after=tuple(after))


def negative_pads_error(auto_pad: AutoPad) -> pt.UnsupportedError:
    return pt.UnsupportedError(
        f"auto_pad={auto_pad!r} is not supported where a stride longer than the kernel makes "
        "the pads negative, since runtimes differ in what they do then"
    )
