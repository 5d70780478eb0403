"""Loads and stores of tensors and of workgroup memory. Every access is proved to be in range."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from polytape._base.dtypes import DType, as_dtype, real_dtype, widened
from polytape._base.errors import CompileError
from polytape._base.symbolic.bounds import always_at_most
from polytape._kernel import ir, narrow
from polytape._kernel.builder import current
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, from_parts


class Pointer(NamedTuple):
    """An element of an array, or a tensor map, as the operand of an instruction."""

    memory: int | ir.Local | ir.TensorMap
    position: ir.Term


class Memory:
    """A flat array in a kernel: an operand, or workgroup memory from `local`.

    An access raises `CompileError` unless the bounds of its index prove that it is in range.
    Elements of 8 and 16 bits are loaded as 32-bit scalars, and are rounded or wrapped when stored.

    Attributes:
        dtype: The type of the elements.
        size: The number of elements.
    """

    def __init__(self, location: int | ir.Local, dtype: DType, size: int) -> None:
        self._location = location
        self.dtype = dtype
        self.size = size
        self._parts = 2 if dtype.kind == "c" else 1

    def load(self, index: Index | int) -> Scalar:
        """Return the element at `index`."""
        return self._load(Index() + index, 1)[0]

    def load4(self, vec4: Index | int) -> list[Scalar]:
        """Return the four elements from `4 * vec4` on, in one vector load."""
        return self._load(Index() + vec4, 4)

    def store(self, index: Index | int, value: Scalar) -> None:
        """Set the element at `index`."""
        self._store(Index() + index, [value])

    def store4(self, vec4: Index | int, values: Sequence[Scalar]) -> None:
        """Set the four elements from `4 * vec4` on, in one vector store."""
        self._store(Index() + vec4, values)

    def _load(self, index: Index, width: int) -> list[Scalar]:
        return list(map(self.begin_load(index, width), range(width)))

    def begin_load(self, index: Index, width: int) -> Callable[[int], Scalar]:
        """Issue a load of `width` (1 or 4) elements, and return a function that gets one of them.

        Converting a loaded value makes the thread wait for it. This method leaves the conversion
        to the returned function, so that other work can hide the latency of the load.
        """
        builder, dtype, names = current(), real_dtype(self.dtype), list[ir.Name]()
        for real_index in self._checked_indices(index, width):
            position = builder.index(real_index)
            self._record_access(real_index, width).reads.add(width)
            targets = tuple(builder.name(widened(narrow.stored_as(dtype))) for _ in range(width))
            builder.add(ir.Load(targets, self._location, position))
            names += targets

        def element(lane: int) -> Scalar:
            parts = names[lane * self._parts : (lane + 1) * self._parts]
            return from_parts([Scalar(narrow.unpack(name, dtype)) for name in parts])

        return element

    def pointer(self, index: Index, count: int, *, write: bool = False) -> Pointer:
        """Return a pointer for an instruction that accesses `count` real elements from `index`."""
        last = index + (count - 1)
        for end in (index, last):
            self._checked_indices(end, 1)
            access = self._record_access(end, 1)
        (access.writes if write else access.reads).add(4)
        return Pointer(self._location, current().index(index))

    def mark_read(self) -> None:
        """Note that any element may be read, by other means than this array's methods."""
        for end in (0, self.size - 1):
            self._record_access(Index(end), 1).reads.add(4)

    def _store(self, index: Index, values: Sequence[Scalar]) -> None:
        builder, dtype, width = current(), real_dtype(self.dtype), len(values)
        if any(value.dtype != widened(self.dtype) for value in values):
            raise CompileError(
                f"a kernel stores {values[0].dtype} in an array of {self.dtype}: "
                "convert the value with astype"
            )
        terms = tuple(narrow.pack(part.term, dtype) for value in values for part in value.parts)
        for i, real_index in enumerate(self._checked_indices(index, width)):
            position = builder.index(real_index)
            self._record_access(real_index, width).writes.add(width)
            builder.add(ir.Store(terms[i * width : (i + 1) * width], self._location, position))

    def _checked_indices(self, index: Index, width: int) -> list[Index]:
        """Check the bounds, and return the index of each access. A complex array takes two."""
        low, high = index.low * width, index.high * width + width - 1
        if low < 0 or high >= self.size:
            raise CompileError(
                f"a kernel may touch elements {low} to {high} of {self.size}: "
                "guard the index with below, or clamp it"
            )
        return [index * self._parts + i for i in range(self._parts)]

    def _record_access(self, index: Index, width: int) -> ir.Access:
        low, high = index.low * width, index.high * width + width - 1
        access = ir.Access(narrow.stored_as(real_dtype(self.dtype)), low, high)
        if not isinstance(self._location, ir.Local):
            access = current().body.accesses.setdefault(self._location, access)
            # Where dynamic bounds cannot be compared, the range is that of the whole array.
            if not always_at_most(access.low, low):
                access.low = low if always_at_most(low, access.low) else 0
            if not always_at_most(high, access.high):
                is_higher = always_at_most(access.high, high)
                access.high = high if is_higher else self.size * self._parts - 1
        elif width != self._location.width:
            raise CompileError(
                f"this local memory is accessed {self._location.width} at a time, not {width}: "
                "load4 and store4 need local(..., width=4), and load and store need width=1"
            )
        return access


def local(dtype: Any, size: int, *, width: int = 1) -> Memory:
    """Allocate workgroup (shared) memory. Its contents are undefined until they are stored.

    Args:
        dtype: The type of the elements. A type of 8 or 16 bits is widened to 32.
        size: The number of elements.
        width: 1 for access by `load` and `store`, or 4 for access by `load4` and `store4`.
    """
    return aligned_local(widened(as_dtype(dtype)), size, width, 16)


def aligned_local(dtype: DType, size: int, width: int, alignment: int) -> Memory:
    """Allocate workgroup memory whose address is a multiple of `alignment` bytes."""
    real, locals_ = real_dtype(dtype), current().body.locals
    number = sum((other.dtype, other.width) == (real, width) for other in locals_)
    location = ir.Local(number, real, width, alignment)
    locals_[location] = -(-size // width) * (dtype.itemsize // real.itemsize)
    return Memory(location, dtype, size)
