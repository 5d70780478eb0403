"""What the sorting kernels share: the keys that stand for the elements, and their order.

Keys are unsigned integers, so no driver's treatment of NaN or of subnormals affects the order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from polytape._base.dtypes import DType, bool_, int32, kind, uint32, uint64, widened
from polytape._base.symbolic.sizes import hint, is_static, require
from polytape._kernel.index import Index
from polytape._kernel.scalar import Scalar, constant, scalar, where
from polytape._tape.graph import Graph
from polytape._templates.candidate import Scratch, ceil_power_of_two
from polytape._templates.fused import Fused
from polytape._templates.lines import Lines, lines_of

# A key and, in an argsort, the int32 position that its element came from.
Record = tuple[Scalar, ...]
_HEADROOM = 4


@dataclass(frozen=True)
class Sort:
    """A stable sort: a group that ends in a command of `(x, axis, descending)`.

    The two zeros are equal, and so are all NaNs, which are larger than any number.

    Attributes:
        indices: Whether the result is the positions (argsort). Equal elements then get one key.
            Otherwise it is the elements, which are recovered from their keys bit for bit.
    """

    body: Graph
    indices: bool

    @property
    def lines(self) -> Lines:
        return lines_of(self.body)

    @property
    def capacity(self) -> int:
        """The longest line that the passes sort. Merging with an empty run is harmless."""
        length = self.lines.length
        return length if is_static(length) else _HEADROOM * ceil_power_of_two(hint(length))

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """The dtypes of a `Record`."""
        key = uint64 if self._dtype.itemsize == 8 else uint32
        return (key, int32) if self.indices else (key,)

    def read(self, fused: Fused, line: Index, position: Index) -> Record:
        """Return the record of an element of the operand."""
        require(self.lines.length <= self.capacity)
        x = fused.at(self.body.commands[-1].operands[0], self.lines.flat(line, position))
        if kind(self._dtype) != "f":
            key = x.astype(self.dtypes[0]) ^ (self._sign if kind(self._dtype) == "i" else 0)
        else:
            # The subtraction wraps the negative NaNs around, to above the positive ones.
            key = where(x.bits() >= self._sign, ~x.bits(), x.bits() | self._sign) - self._nans
            if self.indices:
                key = where(key > 2 * self._zero + 1, 2 * self._sign - 1, self._merge_zeros(key))
        return (key, scalar(position)) if self.indices else (key,)

    def in_order(self, first: Scalar, second: Scalar) -> Scalar:
        """Return whether the first key may go before the second, as it may if they are equal."""
        low, high = (second, first) if self._descending else (first, second)
        if self.indices or kind(self._dtype) != "f":
            return low <= high
        return (low <= self._merge_zeros(high)) | (high > 2 * self._zero + 1)

    def last_key(self) -> Scalar:
        """Return a key that every other may go before."""
        return constant(0 if self._descending else 2 * self._sign - 1, self.dtypes[0])

    def new_arrays(self, scratch: Scratch, sorted_length: int) -> tuple[int, ...]:
        """Allocate the records of a pass, line by line. The last pass needs none."""
        if sorted_length >= self.capacity:
            return ()
        return tuple(scratch.new(self.lines.size, dtype) for dtype in self.dtypes)

    def write(
        self, fused: Fused, arrays: tuple[int, ...], line: Index, position: Index, record: Record
    ) -> None:
        """Store a record in the arrays of a pass or, if there are none, in the result."""
        for value, part in zip(arrays, record, strict=False):
            fused.memory[value].store(line * self.lines.length + position, part)
        if not arrays:
            result = record[1] if self.indices else self._element(record[0])
            fused.memory[self.body.commands[-1].result].store(
                self.lines.flat(line, position), result
            )

    def _element(self, key: Scalar) -> Scalar:
        if kind(self._dtype) == "f":
            key += self._nans
            return where(key >= self._sign, key ^ self._sign, ~key).as_float()
        if self._dtype == bool_:
            return key != 0
        return (key ^ (self._sign if kind(self._dtype) == "i" else 0)).astype(self._dtype)

    def _merge_zeros(self, key: Scalar) -> Scalar:
        return where(key == self._zero, self._zero + 1, key)

    @property
    def _dtype(self) -> DType:
        return widened(self.body.values[self.body.commands[-1].operands[0]].dtype)

    @property
    def _descending(self) -> bool:
        return bool(self.body.commands[-1].attrs["descending"])

    @property
    def _sign(self) -> int:
        return 1 << (8 * self.dtypes[0].itemsize - 1)

    @property
    def _zero(self) -> int:
        """The key of -0. That of -infinity is 0, and that of +infinity is `2 * _zero + 1`."""
        return int(np.array(math.inf, self._dtype).view(self.dtypes[0]))

    @property
    def _nans(self) -> int:
        """The number of NaNs of each sign."""
        return self._sign - 1 - self._zero
