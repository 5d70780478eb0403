"""Encodes commands as bytes."""

from __future__ import annotations

import inspect
import numbers
import struct
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

import polytape as pt
from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import MAX_NAMES, SCALARS, Bytes, as_bytes
from polytape_commands._registry import Field, Opcode

_ACCEPTED_TYPES: dict[str, Any] = {
    "int": numbers.Integral,
    "float": numbers.Real,
    "bool": bool | np.bool_,
}
_PYTHON_TYPES = {"int": int, "float": float, "bool": bool}


class Slot(NamedTuple):
    """A named placeholder for a scalar operand, which `CommandBuffer.patch` can overwrite.

    Attributes:
        name: The keyword that `patch` takes for this slot. Several slots may share a name.
        value: The initial value.
    """

    name: str
    value: float


def _pack_scalar(wire: str, value: Any, what: str) -> bytes:
    if type(value) is not _PYTHON_TYPES[wire]:
        value = value[()] if isinstance(value, np.ndarray) else value
        if not isinstance(value, _ACCEPTED_TYPES[wire]) or (
            wire != "bool" and isinstance(value, bool)
        ):
            raise pt.DTypeError(f"{what} must be of type {wire}, not {value!r:.60}")
    try:
        return SCALARS[wire].pack(_PYTHON_TYPES[wire](value))
    except (OverflowError, struct.error):
        raise pt.ArgumentError(f"{what} does not fit in 32 bits: {value}") from None


def _pack_name(name: Any, what: str) -> bytes:
    if not isinstance(name, str):
        raise pt.DTypeError(
            f"{what} must be a tensor's name as a string, not a {type(name).__name__}"
        )
    try:
        text = name.encode()
        return struct.pack("<H", len(text)) + text
    except (UnicodeEncodeError, struct.error):
        raise pt.ArgumentError(f"{what} must be valid UTF-8, of at most 65,535 bytes") from None


class CommandBuffer:
    """A list of commands, encoded in flutter_ml's binary format.

    Every opcode has a method with its name in lower case, such as `add(a, b, c)`. The method checks
    the number and types of its operands, writes the whole command or nothing, and returns the
    buffer. A tensor operand is a name, a list of tensors is a list of names, and an absent tensor
    is `None`. A scalar is a Python or NumPy number, an array with no axes, or a `Slot`.

    The `put_*` methods write a single item instead. `bytes(buffer)` and `len(buffer)` give the
    bytes and their number, and `a + b` concatenates two buffers with their slots.

    Commands follow each other without a header, and numbers are little-endian:

    | Item | Encoding |
    |---|---|
    | Opcode or int | int32 |
    | Float | float32 |
    | Bool | One byte, 0 or 1 |
    | Tensor | uint16 length (0 if absent), then the name in UTF-8 |
    | List of tensors | int32 count, then the tensors |

    Args:
        data: Commands to start with, as bytes or another buffer.

    Example:
        >>> from polytape_commands import OP_ADD, CommandBuffer
        >>> by_hand = CommandBuffer().put_int(OP_ADD).put_string("a").put_string("b")
        >>> bytes(by_hand.put_string("c")) == bytes(CommandBuffer().add("a", "b", "c"))
        True
    """

    def __init__(self, data: Bytes = b"") -> None:
        self._data = bytearray()
        # Byte offsets, by slot name and wire type.
        self._slots: dict[str, dict[str, list[int]]] = {}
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
        """Append the commands of another buffer, with its slots."""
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
        """Append an int32, such as an opcode."""
        return self._put("int", value, "the value")

    def put_float(self, value: float | Slot) -> Self:
        """Append a float32."""
        return self._put("float", value, "the value")

    def put_bool(self, value: bool | Slot) -> Self:
        """Append a bool as one byte."""
        return self._put("bool", value, "the value")

    def put_string(self, name: str) -> Self:
        """Append a tensor's name. The empty string stands for an absent tensor."""
        self._data += _pack_name(name, "the value")
        return self

    def patch(self, /, **values: float) -> None:
        """Overwrite every slot of each given name. If any value is invalid, nothing is written.

        Floats, Adam's step, seeds, sample indices and rows are run-time inputs, so patching them
        compiles nothing. The exception is that MATMUL's `alpha` and `beta` and FILL's `value` are
        compiled in while they are 0 or 1, so the first other value compiles once. A bool or any
        other int, such as `training` or a stride, compiles once for each value.

        Example:
            >>> from polytape_commands import CommandBuffer, Slot, decode
            >>> buffer = CommandBuffer().sgd_update("w", "g", Slot("lr", 0.5))
            >>> buffer.patch(lr=0.25)
            >>> print(decode(buffer))
             0  SGD_UPDATE(w='w', grad='g', lr=0.25)
        """
        writes = []
        for name, value in values.items():
            if name not in self._slots:
                known = ", ".join(self._slots) or "none"
                raise pt.UnknownNameError(f"no slot is called {name!r}; the buffer has: {known}")
            for wire, offsets in self._slots[name].items():
                writes.append((offsets, _pack_scalar(wire, value, name)))
        for offsets, data in writes:
            for offset in offsets:
                self._data[offset : offset + len(data)] = data

    def _offsets(self, name: str, wire: str) -> list[int]:
        return self._slots.setdefault(name, {}).setdefault(wire, [])

    def _put(self, wire: str, value: Any, what: str) -> Self:
        data = _pack_scalar(wire, value.value if isinstance(value, Slot) else value, what)
        if isinstance(value, Slot):
            if not isinstance(value.name, str):
                raise pt.DTypeError(f"a Slot takes a name and then a value, not {value}")
            self._offsets(value.name, wire).append(len(self))
        self._data += data
        return self

    def _put_operand(self, field: Field, value: Any, what: str) -> None:
        if field.wire == "names":
            if isinstance(value, str) or not isinstance(value, Iterable):
                raise pt.DTypeError(f"{what} must be a list of names, not {value!r}")
            names = list(value)
            if len(names) > MAX_NAMES:
                raise pt.ArgumentError(f"{what} can have at most {MAX_NAMES:,} names")
            self.put_int(len(names))
            for name in names:
                self._put_operand(Field("name"), name, what)
        elif field.wire != "name":
            self._put(field.wire, value, what)
        elif field.optional or not (isinstance(value, str) and not value):
            self._data += _pack_name("" if field.optional and value is None else value, what)
        else:
            raise pt.ArgumentError(f"{what} cannot be absent")

    if TYPE_CHECKING:

        def __getattr__(self, opcode: str) -> Callable[..., Self]: ...


def _opcode_method(opcode: Opcode) -> Callable[..., CommandBuffer]:
    """Build the `CommandBuffer` method that encodes one opcode."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature([inspect.Parameter(n, kind) for n in ("self", *opcode.fields)])

    def method(self: CommandBuffer, *args: Any, **kwargs: Any) -> CommandBuffer:
        try:
            arguments = signature.bind(self, *args, **kwargs).arguments
        except TypeError as error:
            raise pt.DTypeError(f"{opcode.name}({', '.join(opcode.fields)}): {error}") from None
        command = CommandBuffer().put_int(opcode.code)
        for name, field in opcode.fields.items():
            command._put_operand(field, arguments[name], f"{opcode.name}: {name}")
        return self.extend(command)

    method.__name__, method.__doc__ = opcode.name.lower(), opcode.function.__doc__
    method.__qualname__ = f"CommandBuffer.{method.__name__}"
    vars(method)["__signature__"] = signature
    return method


for _opcode in OPCODES.values():
    setattr(CommandBuffer, _opcode.name.lower(), _opcode_method(_opcode))
