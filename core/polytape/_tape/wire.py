"""Reads and writes the little-endian primitives of the tape format."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from polytape._base.dtypes import NAMES, DType, named
from polytape._base.errors import TapeError
from polytape._tape.graph import MAX_ITEMS

_MAX_DEPTH = 64


def _checked(count: int) -> int:
    if count > MAX_ITEMS:
        raise TapeError(f"a list on a tape has at most {MAX_ITEMS} items, and one has {count}")
    return count


class Writer:
    """Appends items to `data`. `extension` writes a tagged item of another type, if it can."""

    def __init__(self, extension: Callable[[Writer, Any], bool]) -> None:
        self.data, self._extension = bytearray(), extension

    def number(self, code: str, value: float) -> None:
        self.data += struct.pack(f"<{code}", value)

    def count(self, value: int) -> None:
        self.number("I", _checked(value))

    def numbers(self, code: str, values: Sequence[int]) -> None:
        self.data += struct.pack(f"<I{len(values)}{code}", _checked(len(values)), *values)

    def block(self, data: bytes | bytearray) -> None:
        self.number("I", len(data))
        self.data += data

    def text(self, value: str) -> None:
        try:
            self.block(value.encode())
        except UnicodeEncodeError:
            raise TapeError(
                f"a tape cannot store {value!r:.80}, which is not valid Unicode"
            ) from None

    def tagged(self, value: Any, depth: int = 0) -> None:
        """Write a letter for the value's type, and then the value."""
        if self._extension(self, value):
            return
        match value:
            case None | True | False:
                self.data += {None: b"N", True: b"T", False: b"F"}[value]
            case int() if -(2**63) <= value < 2**63:
                self.data += b"i" + struct.pack("<q", value)
            case float():
                self.data += b"f" + struct.pack("<d", value)
            case str():
                self.data += b"s"
                self.text(value)
            case np.dtype():
                self.data += b"d"
                self.text(value.name)
            case tuple() if depth < _MAX_DEPTH:
                self.data += b"t"
                self.count(len(value))
                for item in value:
                    self.tagged(item, depth + 1)
            case _:
                raise TapeError(
                    f"a tape cannot store {value!r:.80}: it takes None, bools, 64-bit integers, "
                    f"floats, strings, dtypes, and tuples of these up to {_MAX_DEPTH} deep"
                )


class Reader:
    """Consumes items from `data`, checking every count against the bytes that remain."""

    def __init__(self, data: memoryview, extensions: Mapping[bytes, Callable[..., Any]]) -> None:
        """`extensions` has a function of the reader and the depth for each further tag."""
        self._data, self._extensions = data, extensions
        self._position = 0

    def take(self, size: int) -> memoryview:
        if size > len(self._data) - self._position:
            raise TapeError("an item runs past the end of its section")
        self._position += size
        return self._data[self._position - size : self._position]

    @property
    def has_more(self) -> bool:
        return self._position < len(self._data)

    def finish(self) -> None:
        if self.has_more:
            raise TapeError("a section has bytes left over")

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(f"<{code}")))[0]

    def each(self) -> range:
        return range(_checked(self.number("I")))

    def numbers(self, code: str) -> tuple[int, ...]:
        count = len(self.each())
        return struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize(f"<{code}")))

    def block(self) -> memoryview:
        return self.take(self.number("I"))

    def text(self) -> str:
        try:
            return str(self.block(), "utf-8")
        except UnicodeDecodeError:
            raise TapeError("a name is not valid UTF-8") from None

    def dtype(self) -> DType:
        name = self.text()
        if name not in NAMES:
            raise TapeError(f"unknown dtype {name!r:.80}")
        return named(name)

    def tagged(self, depth: int = 0) -> Any:
        match tag := bytes(self.take(1)):
            case b"N" | b"T" | b"F":
                return {b"N": None, b"T": True, b"F": False}[tag]
            case b"i":
                return self.number("q")
            case b"f":
                return self.number("d")
            case b"s":
                return self.text()
            case b"d":
                return self.dtype()
            case b"t" if depth < _MAX_DEPTH:
                return tuple(self.tagged(depth + 1) for _ in self.each())
            case _ if tag in self._extensions and depth < _MAX_DEPTH:
                return self._extensions[tag](self, depth + 1)
        raise TapeError(f"unknown or too deeply nested item {tag!r}")
