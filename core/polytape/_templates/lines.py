"""Index arithmetic for ops that work along one axis, such as a scan, a sort or an FFT."""

from __future__ import annotations

import math
from dataclasses import dataclass

from polytape._base.dtypes import Shape
from polytape._base.symbolic.sizes import hint
from polytape._kernel.index import Index, flatten, unflatten
from polytape._tape.graph import Graph


@dataclass(frozen=True)
class Lines:
    """A tensor seen as its one-dimensional slices along an axis.

    There are `count` such lines. Each has `length` elements, which are `stride` apart in memory.
    """

    count: int
    length: int
    stride: int

    @staticmethod
    def of(shape: Shape, axis: int) -> Lines:
        stride = math.prod(shape[axis + 1 :])
        return Lines(math.prod(shape[:axis]) * stride, shape[axis], stride)

    @property
    def size(self) -> int:
        return self.count * self.length

    @property
    def example(self) -> Lines:
        """The lines at the example sizes, for choosing a kernel."""
        return Lines(*hint((self.count, self.length, self.stride)))

    def resized(self, length: int) -> Lines:
        return Lines(self.count, length, self.stride)

    def flat(self, line: Index, position: Index) -> Index:
        """Return the row-major position of an element of a line."""
        before, after = divmod(line, self.stride)
        return flatten([before, position, after], self._shape)

    def split(self, flat: Index) -> tuple[Index, Index]:
        """Return the line and the position in it. This is the inverse of `flat`."""
        before, position, after = unflatten(flat, self._shape)
        return before * self.stride + after, position

    @property
    def _shape(self) -> Shape:
        return self.count // self.stride, self.length, self.stride


def lines_of(body: Graph) -> Lines:
    """Return the lines of a group that ends in a command of `(x, axis)`."""
    command = body.commands[-1]
    return Lines.of(body.values[command.result].shape, command.attrs["axis"])
