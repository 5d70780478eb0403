"""Serializes and deserializes tapes. `docs/tape.md` specifies the format."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from polytape._base.dtypes import MAX_RANK, Spec
from polytape._base.errors import ShapeError, TapeError
from polytape._base.op import Op
from polytape._base.registry import registry
from polytape._base.symbolic.sizes import Size, hint, is_static
from polytape._base.tree import portable
from polytape._tape.contents import Contents, State
from polytape._tape.dimensions import all_commands
from polytape._tape.graph import MAX_LENGTH, MAX_NESTING, Command, Graph, Region
from polytape._tape.origin import Origin
from polytape._tape.size_table import SizeReader, SizeWriter
from polytape._tape.wire import Reader, Writer

MAGIC = b"POLYTAPE"
VERSION = 2
_HEADER = struct.Struct("<8sIQQ")  # magic, version, bytes of the tables, bytes of the file
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64
_MAX_TABLES = 1 << 28  # In bytes. Decoded tables take up to about twenty times as much.


def encode(tape: Contents, *, origins: bool = True) -> list[bytes | memoryview]:
    """Return the file as a list of chunks, so that arrays are not copied."""
    encoder = _Encoder(tape.graph, origins)
    tables = encoder.tables(tape)
    _check_tables(len(tables))
    gap = _padding(_HEADER.size + len(tables))
    total = _HEADER.size + len(tables) + len(gap) + encoder.data_size + _CHECKSUM.size
    pieces = [_HEADER.pack(MAGIC, VERSION, len(tables), total), bytes(tables), gap, *encoder.data]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return [*pieces, _CHECKSUM.pack(checksum)]


class _Encoder:
    def __init__(self, graph: Graph, origins: bool) -> None:
        ops = dict.fromkeys(command.op for command in all_commands(graph))
        self._ops = {op: position for position, op in enumerate(ops)}
        self._origins, self._sizes = origins, SizeWriter()
        self.data: list[bytes | memoryview] = []
        self.data_size = 0

    def tables(self, tape: Contents) -> bytearray:
        head, out = self._writer(), self._writer()
        head.count(len(self._ops))
        for op in self._ops:
            if registry.find(op.name) not in (op, None):
                raise TapeError(f"this tape's {op.name!r} is not the registered op of that name")
            head.text(op.name)
            head.text(registry.plugin_of(op.name))
        self._values_and_ports(tape.graph, out)
        out.tagged(portable(tape.result_tree))
        out.count(len(tape.arguments))
        for name in tape.arguments:
            out.text(name)
        for state in tape.state:
            out.text(state.name)
            out.number("?", state.shared)
            self._array(state.data, out)
        self._constants_and_commands(tape.graph, out)
        self._sizes.write_table(head)
        return head.data + out.data

    def _writer(self) -> Writer:
        return Writer(self._tagged)

    def _tagged(self, out: Writer, value: object) -> bool:
        if type(value) is not Region:
            return self._sizes.tagged(out, value)
        inner = self._writer()
        self._values_and_ports(value.graph, inner)
        self._constants_and_commands(value.graph, inner)
        out.data += b"g"
        out.block(inner.data)
        return True

    def _array(self, contents: np.ndarray, out: Writer) -> None:
        out.number("Q", self.data_size)
        self.data += contents.reshape(-1).view(np.uint8).data, _padding(contents.nbytes)
        self.data_size += contents.nbytes + len(self.data[-1])

    def _values_and_ports(self, graph: Graph, out: Writer) -> None:
        out.count(len(graph.values))
        for spec in graph.values:
            out.text(spec.dtype.name)
            out.tagged(tuple(spec.shape))
        for values in (graph.inputs, graph.outputs, [*graph.updates], [*graph.updates.values()]):
            out.numbers("I", values)

    def _constants_and_commands(self, graph: Graph, out: Writer) -> None:
        out.count(len(graph.constants))
        for value, contents in graph.constants.items():
            out.number("I", value)
            self._array(contents, out)
        out.count(len(graph.commands))
        for command in graph.commands:
            out.block(self._command(command))
        if self._origins and any(command.origin for command in graph.commands):
            _encode_origins(graph.commands, out)

    def _command(self, command: Command) -> bytearray:
        out = self._writer()
        out.number("I", self._ops[command.op])
        out.numbers("I", command.operands)
        out.numbers("I", command.results)
        out.count(len(command.attrs))
        for name, value in command.attrs.items():
            out.text(name)
            out.tagged(value)
        return out.data


def decode(file: memoryview) -> Contents:
    """Parse a tape without verifying it. Its arrays are read-only views of `file`."""
    try:
        return _Decoder(*_sections(file)).contents()
    except ShapeError as error:
        raise TapeError(str(error)) from None


class _Decoder:
    """Migrates version 1 as it reads. That has no table of sizes, and its shapes are untagged."""

    def __init__(self, version: int, tables: memoryview, data: memoryview) -> None:
        self._version, self._data, self._sizes = version, data, SizeReader()
        self._data_end = self._commands = self._nesting = 0
        self._extensions: dict[bytes, Callable[..., Any]] = {}
        self._tables = Reader(tables, self._extensions)
        self._ops: list[Op] = []

    def contents(self) -> Contents:
        tables = self._tables
        self._ops = [_find_op(tables.text(), tables.text()) for _ in tables.each()]
        if self._version > 1:
            self._sizes.read_table(tables)
        graph = self._values_and_ports(tables)
        result = tables.tagged()
        arguments = tuple(tables.text() for _ in tables.each())
        state = tuple(
            State(tables.text(), shared=tables.number("?"), data=self._array(tables, graph, value))
            for value in graph.inputs[len(arguments) :]
        )
        return Contents(self._constants_and_commands(tables, graph), arguments, state, result)

    def _region(self, reader: Reader, depth: int) -> Region:
        self._nesting += 1
        if self._nesting > MAX_NESTING or depth > 1:
            raise TapeError(f"a region is an attribute itself, and they nest {MAX_NESTING} deep")
        inner = Reader(reader.block(), self._extensions)
        graph = self._constants_and_commands(inner, self._values_and_ports(inner))
        self._nesting -= 1
        return Region(graph)

    @contextmanager
    def _allowing(self, tags: bytes) -> Iterator[None]:
        """Accept the tags of version 2 that are named, and no others, in a block."""
        readers = {b"z": self._sizes.size, b"r": self._sizes.real, b"g": self._region}
        before = dict(self._extensions)
        self._extensions.clear()
        if self._version > 1:
            self._extensions.update({tag: x for tag, x in readers.items() if tag in tags})
        yield
        self._extensions.clear()
        self._extensions.update(before)

    def _values_and_ports(self, reader: Reader) -> Graph:
        with self._allowing(b"z"):
            values = tuple(self._spec(reader) for _ in reader.each())
        inputs, outputs, targets, sources = (reader.numbers("I") for _ in range(4))
        if len(set(targets)) != len(targets) or len(targets) != len(sources):
            raise TapeError("the updates do not pair each target with one value")
        return Graph(values, (), inputs, outputs, {}, dict(zip(targets, sources, strict=True)))

    def _spec(self, reader: Reader) -> Spec:
        dtype = reader.dtype()
        shape = reader.numbers("Q") if self._version == 1 else reader.tagged()
        if type(shape) is not tuple or any(
            type(n) not in (int, Size) or hint(n) < 0 for n in shape
        ):
            raise TapeError("a value's shape is not a tuple of sizes")
        # NumPy rejects even an empty array if the product of its other sizes overflows.
        if len(shape) > MAX_RANK or Spec(tuple(hint(n) or 1 for n in shape), dtype).nbytes >= 2**63:
            raise TapeError(f"a value has an impossible shape of {len(shape)} axes")
        return Spec(shape, dtype)

    def _array(self, reader: Reader, graph: Graph, value: int) -> np.ndarray:
        offset = reader.number("Q")
        if value >= len(graph.values) or not is_static(graph.values[value]):
            raise TapeError(f"the data of %{value} is not inside the file")
        shape, dtype = spec = graph.values[value]
        if offset + spec.nbytes > len(self._data) or offset % _ALIGNMENT:
            raise TapeError(f"the data of %{value} is not inside the file")
        # Otherwise a small file could reference the same data a million times.
        if offset < self._data_end:
            raise TapeError(f"the data of %{value} overlaps or precedes that of the previous array")
        self._data_end = offset + spec.nbytes
        raw = np.frombuffer(self._data, np.uint8, spec.nbytes, offset)
        if dtype.kind == "b" and raw.max(initial=0) > 1:
            raise TapeError(f"the bools of %{value} are not all 0 or 1")
        return raw.view(dtype).reshape(shape)

    def _constants_and_commands(self, reader: Reader, graph: Graph) -> Graph:
        constants = {}
        for _ in reader.each():
            value = reader.number("I")
            if value in constants:
                raise TapeError(f"the constant %{value} is defined twice")
            constants[value] = self._array(reader, graph, value)
        positions = reader.each()
        self._commands += len(positions)
        if self._commands > MAX_LENGTH:
            raise TapeError(
                f"a tape has at most {MAX_LENGTH} commands, and this has {self._commands}"
            )
        blocks = [reader.block() for _ in positions]
        origins = _decode_origins(reader, len(blocks))
        reader.finish()
        with self._allowing(b"zrg"):
            commands = tuple(map(self._command, blocks, origins))
        return replace(graph, commands=commands, constants=constants)

    def _command(self, block: memoryview, origin: Origin | None) -> Command:
        reader = Reader(block, self._extensions)
        op, operands, results = reader.number("I"), reader.numbers("I"), reader.numbers("I")
        attrs = {reader.text(): reader.tagged() for _ in reader.each()}
        reader.finish()
        if op >= len(self._ops):
            raise TapeError(f"a command uses op {op} of a table of {len(self._ops)}")
        return Command(self._ops[op], operands, attrs, results, origin)


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)


def _check_tables(size: int) -> None:
    if size > _MAX_TABLES:
        raise TapeError(f"a tape's tables have at most {_MAX_TABLES} bytes, and these have {size}")


def _sections(file: memoryview) -> tuple[int, memoryview, memoryview]:
    if not file or not MAGIC.startswith(bytes(file[: len(MAGIC)])):
        raise TapeError(f"not a tape: it does not begin with {MAGIC.decode()}")
    if len(file) < _HEADER.size + _CHECKSUM.size:
        raise TapeError(f"the tape is truncated: it has only {len(file)} bytes")
    _, version, tables_size, total = _HEADER.unpack_from(file)
    if not 1 <= version <= VERSION:
        raise TapeError(
            f"the tape has format version {version}, and this Polytape reads up to {VERSION}: "
            "upgrade Polytape"
        )
    if total != len(file):
        fault = "is truncated" if total > len(file) else "has bytes after its end"
        raise TapeError(f"the tape {fault}: it has {len(file)} bytes and should have {total}")
    _check_tables(tables_size)
    body = file[: -_CHECKSUM.size]
    if (zlib.crc32(body),) != _CHECKSUM.unpack(file[-_CHECKSUM.size :]):
        raise TapeError("the tape is damaged: its checksum does not match")
    end = _HEADER.size + tables_size
    if end > len(body):
        raise TapeError("the tape's tables run past its end")
    return version, body[_HEADER.size : end], body[end + len(_padding(end)) :]


def _find_op(name: str, plugin: str) -> Op:
    op = registry.find(name)
    if op is None:
        source = f"install or upgrade the plugin {plugin!r:.80}"
        if not plugin:
            source = "it came from no plugin, so pass it to polytape.op.register first"
        raise TapeError(f"the tape uses the op {name!r:.80}, which is not registered: {source}")
    return op


def _encode_origins(commands: Sequence[Command], out: Writer) -> None:
    distinct = dict.fromkeys(command.origin for command in commands if command.origin)
    out.count(len(distinct))
    for origin in distinct:
        out.text(origin.file)
        out.number("I", origin.line)
        out.text(origin.function)
        out.number("?", origin.backward)
    numbers = {origin: number for number, origin in enumerate((None, *distinct))}
    out.numbers("I", [numbers[command.origin] for command in commands])


def _decode_origins(tables: Reader, commands: int) -> list[Origin | None]:
    if not tables.has_more:
        return [None] * commands
    known: list[Origin | None] = [None]
    for _ in tables.each():
        if len(known) > commands:
            raise TapeError("the tape has more origins than commands")
        known.append(Origin(tables.text(), tables.number("I"), tables.text(), tables.number("?")))
    numbers = tables.numbers("I")
    if len(numbers) != commands or max(numbers, default=0) >= len(known):
        raise TapeError("the origins do not match the commands")
    return [known[number] for number in numbers]
