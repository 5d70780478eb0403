"""WGSL's memory layout rules, and packing of Python values into that layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from polytape import ArgumentError, DTypeError, ShapeError
from polytape.raw import numbers

SCALARS = {
    **{"f16": "f2", "f32": "f4", "f64": "f8"},
    **{"i32": "i4", "u32": "u4", "i64": "i8", "u64": "u8", "bool": "u4"},
}


class Member(NamedTuple):
    name: str
    offset: int
    type: Type


@dataclass(frozen=True)
class Type:
    """A scalar, vector or matrix (`dtype`), an array (`element`) or a struct (`members`).

    A runtime-sized array has no `count`, and has the size of one element.
    """

    size: int
    alignment: int
    dtype: np.dtype | None = None
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    element: Type | None = None
    count: int | None = None
    members: tuple[Member, ...] = ()

    @property
    def stride(self) -> int:
        """The distance between consecutive elements of this type in an array."""
        return _rounded(self.size, self.alignment)

    @property
    def extent(self) -> int:
        """The size without trailing padding."""
        if self.members:
            return self.members[-1].offset + self.members[-1].type.extent
        if self.element:
            return self.size - self.element.stride + self.element.extent
        return self.size

    @property
    def innermost(self) -> Type:
        return self.element.innermost if self.element else self

    def leaves(self, offset: int = 0) -> Iterator[tuple[int, np.dtype]]:
        """Yield the offset and dtype of the first number in each vector, column and member."""
        if self.dtype is not None:
            columns = self.shape[0] if len(self.shape) == 2 else 1
            yield from ((offset + i * self.size // columns, self.dtype) for i in range(columns))
        elif self.element is not None:
            yield from self.element.leaves(offset)
        for member in self.members:
            if not member.name.startswith("_"):
                yield from member.type.leaves(offset + member.offset)


def scalar(name: str) -> Type:
    dtype = np.dtype(SCALARS[name])
    return Type(dtype.itemsize, dtype.itemsize, dtype)


def vector(of: Type, lanes: int) -> Type:
    alignment = of.size * (2 if lanes == 2 else 4)
    return Type(of.size * lanes, alignment, of.dtype, (lanes,), (of.size,))


def matrix(column: Type, columns: int) -> Type:
    shape, strides = (columns, *column.shape), (column.stride, *column.strides)
    return replace(column, size=columns * column.stride, shape=shape, strides=strides)


def array(element: Type, count: int | None) -> Type:
    return Type((count or 1) * element.stride, element.alignment, element=element, count=count)


def struct(fields: Sequence[tuple[str, Type, int | None, int | None]]) -> Type:
    """Lay out a struct from each member's name, type, `@align` and `@size`."""
    members, end, widest = [], 0, 1
    for name, type, alignment, size in fields:
        members.append(Member(name, _rounded(end, alignment or type.alignment), type))
        end = members[-1].offset + (size or type.size)
        widest = max(widest, alignment or type.alignment)
    return Type(_rounded(end, widest), widest, members=tuple(members))


def _rounded(size: int, multiple: int) -> int:
    return size + -size % multiple


def packed(type: Type, value: Any, name: str) -> bytes:
    """Pack a value: a dict or a sequence for a struct, or else numbers. Matrices go by column."""
    if type.members:
        data = bytearray(type.size)
        for member, item in _members(type, value, name):
            part = packed(member.type, item, f"{name}.{member.name}")
            data[member.offset : member.offset + len(part)] = part
        return bytes(data)
    if type.element is None:
        return _numbers(type, type.shape, type.strides, type.size, value, name)
    element = type.element
    if not isinstance(value, list | tuple | np.ndarray) or np.ndim(value[:0]) < 1:
        raise DTypeError(f"{name} is an array, and got {value!r:.60}")
    if element.dtype is not None:
        is_flat = len(value) and np.ndim(value[0]) == 0
        count = type.count or len(value) // (math.prod(element.shape) if is_flat else 1)
        shape, strides = (count, *element.shape), (element.stride, *element.strides)
        return _numbers(element, shape, strides, count * element.stride, value, name)
    if type.count not in (None, len(value)):
        raise ShapeError(f"{name} has {type.count} elements, and got {len(value)}")
    parts = (packed(element, item, f"{name}[{i}]") for i, item in enumerate(value))
    return b"".join(part.ljust(element.stride, b"\0") for part in parts)


def check_records(type: Type, dtype: np.dtype, name: str) -> None:
    """Check that a structured array, which is bound unchanged, has the shader's layout."""
    element = type.innermost
    if element is not type and dtype.itemsize != element.stride:
        raise DTypeError(f"{name} has elements of {element.stride} bytes, and got {dtype.itemsize}")
    for offset, wanted in element.leaves():
        if (found := _number_at(dtype, offset)) is None or found != wanted:
            raise DTypeError(f"{name} has a {wanted} at byte {offset}, and {dtype} does not")


def _number_at(dtype: np.dtype, offset: int) -> np.dtype | None:
    if dtype.subdtype is not None:
        return _number_at(dtype.base, offset % dtype.base.itemsize)
    for field, start, *_ in (dtype.fields or {}).values():
        if start <= offset < start + field.itemsize:
            return _number_at(field, offset - start)
    return None if offset or dtype.fields else dtype


def _numbers(
    type: Type, shape: tuple[int, ...], strides: tuple[int, ...], size: int, value: Any, name: str
) -> bytes:
    assert type.dtype is not None
    data, given = bytearray(size), numbers(value, type.dtype, shape, name)
    np.ndarray(shape, type.dtype, data, 0, strides)[...] = given
    return bytes(data)


def _members(type: Type, value: Any, name: str) -> list[tuple[Member, Any]]:
    """Match values to members. Padding members, which start with an underscore, are optional."""
    names = [member.name for member in type.members]
    needed = [n for n in names if not n.startswith("_")]
    if isinstance(value, list | tuple) and len(value) in (len(names), len(needed)):
        given = getattr(value, "_fields", names if len(value) == len(names) else needed)
        value = dict(zip(given, value, strict=True))
    if not isinstance(value, Mapping):
        raise DTypeError(f"{name} takes a dict with {', '.join(needed)}, and got {value!r:.60}")
    if unknown := [key for key in value if key not in names]:
        raise ArgumentError(f"{name} has no member {unknown[0]!r}; it has {', '.join(names)}")
    if missing := [n for n in needed if n not in value]:
        raise ArgumentError(f"{name} also needs {', '.join(missing)}")
    return [(member, value[member.name]) for member in type.members if member.name in value]
