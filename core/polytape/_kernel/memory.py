"""Reading and writing tensors and workgroup memory, with every access proved in range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from polytape._base.dtypes import DType, as_dtype, real_dtype, widened
from polytape._base.errors import CompileError
from polytape._kernel import ir, narrow
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, from_parts


class Memory:
    """A flat array of `size` elements: an operand of the kernel, or local to the workgroup."""

    def __init__(self, place: int | ir.Local, dtype: DType, size: int) -> None:
        self._place = place
        self.dtype = dtype
        self.size = size
        self._parts = 2 if dtype.kind == "c" else 1

    def load(self, index: Index | int) -> Scalar:
        """The element at `index`."""
        return self._load(Index() + index, 1)[0]

    def load4(self, quad: Index | int) -> list[Scalar]:
        """The four elements from `4 * quad` on, in one access."""
        return self._load(Index() + quad, 4)

    def store(self, index: Index | int, value: Scalar) -> None:
        """Set the element at `index`."""
        self._store(Index() + index, [value])

    def store4(self, quad: Index | int, values: Sequence[Scalar]) -> None:
        """Set the four elements from `4 * quad` on, in one access."""
        self._store(Index() + quad, values)

    def _load(self, index: Index, width: int) -> list[Scalar]:
        return list(map(self._request(index, width), range(width)))

    def _request(self, index: Index, width: int) -> Callable[[int], Scalar]:
        """Start a load. What it gives converts one of the elements, and so waits for them."""
        builder, dtype, names = current(), real_dtype(self.dtype), list[ir.Name]()
        for piece in self._pieces(index, width):
            position = builder.index(piece)
            self._access(piece, width).reads.add(width)
            targets = tuple(builder.name(widened(narrow.stored_as(dtype))) for _ in range(width))
            builder.add(ir.Load(targets, self._place, position))
            names += targets

        def element(lane: int) -> Scalar:
            parts = names[lane * self._parts : (lane + 1) * self._parts]
            return from_parts([Scalar(narrow.unpack(name, dtype)) for name in parts])

        return element

    def _store(self, index: Index, values: Sequence[Scalar]) -> None:
        builder, dtype, width = current(), real_dtype(self.dtype), len(values)
        if any(value.dtype != widened(self.dtype) for value in values):
            raise CompileError(f"a kernel stores {values[0].dtype} in an array of {self.dtype}")
        terms = tuple(narrow.pack(part.term, dtype) for value in values for part in value.parts)
        for i, piece in enumerate(self._pieces(index, width)):
            position = builder.index(piece)
            self._access(piece, width).writes.add(width)
            builder.add(ir.Store(terms[i * width : (i + 1) * width], self._place, position))

    def _pieces(self, index: Index, width: int) -> list[Index]:
        """Complex numbers are twice as many floats, and take two accesses."""
        low, high = index.low * width, index.high * width + width - 1
        if low < 0 or high >= self.size:
            raise CompileError(
                f"a kernel may touch elements {low} to {high} of {self.size}: "
                "guard the index with below, or clamp it"
            )
        return [index * self._parts + i for i in range(self._parts)]

    def _access(self, index: Index, width: int) -> ir.Access:
        low, high = index.low * width, index.high * width + width - 1
        access = ir.Access(narrow.stored_as(real_dtype(self.dtype)), low, high)
        if not isinstance(self._place, ir.Local):
            access = current().routine.accesses.setdefault(self._place, access)
            access.low, access.high = min(access.low, low), max(access.high, high)
        elif width != self._place.width:
            raise CompileError(f"this local memory is accessed {self._place.width} at a time")
        return access


def local(dtype: Any, size: int, *, width: int = 1) -> Memory:
    """Workgroup memory of `size` elements, to be accessed `width` (1 or 4) at a time."""
    dtype, locals_ = widened(as_dtype(dtype)), current().routine.locals
    real = real_dtype(dtype)
    number = sum((other.dtype, other.width) == (real, width) for other in locals_)
    place = ir.Local(number, real, width)
    locals_[place] = -(-size // width) * (dtype.itemsize // real.itemsize)
    return Memory(place, dtype, size)
