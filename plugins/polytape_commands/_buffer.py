"""Writing commands as bytes."""

from __future__ import annotations

import inspect
import numbers
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

import polytape as pt
from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import MOST_NAMES, SCALARS, Bytes, as_bytes
from polytape_commands._table import Field, Opcode

_TYPES: dict[str, Any] = {"int": numbers.Integral, "float": numbers.Real, "bool": bool | np.bool_}
_PLAIN = {"int": int, "float": float, "bool": bool}


class Slot(NamedTuple):
    """Given in place of a scalar, it writes `value`, and lets `patch` find the place by `name`."""

    name: str
    value: float


def _packed(wire: str, value: Any, what: str) -> bytes:
    if type(value) is not _PLAIN[wire]:
        value = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(value, _TYPES[wire]) or (wire != "bool" and isinstance(value, bool)):
            raise pt.DTypeError(f"{what} must be of the type {wire}, and is {value!r:.60}")
    try:
        return SCALARS[wire].pack(_PLAIN[wire](value))
    except (OverflowError, struct.error):
        raise pt.ArgumentError(f"{what} does not fit in 32 bits: {value}") from None


def _packed_name(name: Any, what: str) -> bytes:
    if not isinstance(name, str):
        raise pt.DTypeError(f"{what} is a tensor's name, a string, and not a {type(name).__name__}")
    try:
        return struct.pack("<H", len(text := name.encode())) + text
    except (UnicodeEncodeError, struct.error):
        raise pt.ArgumentError(f"{what} must be valid UTF-8, of at most 65,535 bytes") from None


class CommandBuffer:
    """Commands in flutter_ml's bytes: put in by hand, or by the method of each opcode.

    Such a method, as `add(a, b, c)`, checks its operands, and writes all or nothing.
    """

    def __init__(self, data: Bytes = b"") -> None:
        self._data = bytearray()
        self._slots: dict[str, dict[str, list[int]]] = {}  # Offsets, by name and by type.
        self.extend(data)

    def __bytes__(self) -> bytes:
        return bytes(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return f"<CommandBuffer: {len(self)} bytes>"

    def __add__(self, other: Bytes) -> CommandBuffer:
        return CommandBuffer(self).extend(other)

    def extend(self, other: Bytes) -> Self:
        """Add another buffer's commands, with its slots."""
        start, data = len(self), as_bytes(other)
        slots = other._slots if isinstance(other, CommandBuffer) else {}
        for name, wires in slots.items():
            for wire, offsets in wires.items():
                self._offsets(name, wire).extend([start + offset for offset in offsets])
        self._data += data
        return self

    def clear(self) -> None:
        """Remove all commands and slots."""
        self._data.clear()
        self._slots.clear()

    def put_int(self, value: int | Slot) -> Self:
        """An int32, such as an opcode."""
        return self._put("int", value, "the value")

    def put_float(self, value: float | Slot) -> Self:
        """A float32."""
        return self._put("float", value, "the value")

    def put_bool(self, value: bool | Slot) -> Self:
        """One byte."""
        return self._put("bool", value, "the value")

    def put_string(self, name: str) -> Self:
        """A tensor's name, which is empty where the tensor is absent."""
        self._data += _packed_name(name, "the value")
        return self

    def patch(self, /, **values: float) -> None:
        """Overwrite all the slots of each of these names. If a value does not fit, none is."""
        writes = []
        for name, value in values.items():
            if name not in self._slots:
                known = ", ".join(self._slots) or "none"
                raise pt.UnknownNameError(f"no slot is called {name!r}; the buffer has: {known}")
            for wire, offsets in self._slots[name].items():
                writes.append((offsets, _packed(wire, value, name)))
        for offsets, data in writes:
            for offset in offsets:
                self._data[offset : offset + len(data)] = data

    def _offsets(self, name: str, wire: str) -> list[int]:
        return self._slots.setdefault(name, {}).setdefault(wire, [])

    def _put(self, wire: str, value: Any, what: str) -> Self:
        data = _packed(wire, value.value if isinstance(value, Slot) else value, what)
        if isinstance(value, Slot):
            if not isinstance(value.name, str):
                raise pt.DTypeError(f"a slot is a name and then a value, not {value}")
            self._offsets(value.name, wire).append(len(self))
        self._data += data
        return self

    def _put_operand(self, field: Field, value: Any, what: str) -> None:
        if field.wire == "names":
            if isinstance(value, str) or not isinstance(value, Iterable):
                raise pt.DTypeError(f"{what} is a list of names, not {value!r}")
            if len(names := list(value)) > MOST_NAMES:
                raise pt.ArgumentError(f"{what} has at most {MOST_NAMES:,} names")
            self.put_int(len(names))
            for name in names:
                self._put_operand(Field("name"), name, what)
        elif field.wire != "name":
            self._put(field.wire, value, what)
        elif field.optional or not (isinstance(value, str) and not value):
            self._data += _packed_name("" if field.optional and value is None else value, what)
        else:
            raise pt.ArgumentError(f"{what} cannot be absent")

    if TYPE_CHECKING:

        def __getattr__(self, opcode: str) -> Callable[..., Self]: ...


def _method(opcode: Opcode) -> Callable[..., CommandBuffer]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(n, kind) for n in ("self", *opcode.fields)])

    def method(self: CommandBuffer, *args: Any, **kwargs: Any) -> CommandBuffer:
        try:
            given = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise pt.DTypeError(f"{opcode.name}({', '.join(opcode.fields)}): {error}") from None
        command = CommandBuffer().put_int(opcode.code)
        for name, field in opcode.fields.items():
            command._put_operand(field, given[name], f"{opcode.name}: {name}")
        return self.extend(command)

    method.__name__, method.__doc__ = opcode.name.lower(), opcode.function.__doc__
    method.__qualname__ = f"CommandBuffer.{method.__name__}"
    vars(method)["__signature__"] = signature
    return method


for _opcode in OPCODES.values():
    setattr(CommandBuffer, _opcode.name.lower(), _method(_opcode))
