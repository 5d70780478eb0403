"""Serializes and deserializes tapes. `docs/tape.md` specifies the format."""

from __future__ import annotations

import struct
import zlib
from collections.abc import Sequence

import numpy as np

from polytape._base.dtypes import MAX_RANK, Spec
from polytape._base.errors import TapeError
from polytape._base.op import Op
from polytape._base.registry import registry
from polytape._base.tree import portable
from polytape._tape.contents import Contents, State
from polytape._tape.graph import MAX_LENGTH, Command, Graph
from polytape._tape.origin import Origin
from polytape._tape.wire import Reader, Writer

MAGIC = b"POLYTAPE"
VERSION = 1
_HEADER = struct.Struct("<8sIQQ")  # magic, version, bytes of the tables, bytes of the file
_CHECKSUM = struct.Struct("<I")
_ALIGNMENT = 64
_MAX_TABLES = 1 << 28  # In bytes. Decoded tables take up to about twenty times as much.


def encode(tape: Contents, *, origins: bool = True) -> list[bytes | memoryview]:
    """Return the file as a list of chunks, so that arrays are not copied."""
    graph, out = tape.graph, Writer()
    data: list[bytes | memoryview] = []
    data_size = 0

    def array(contents: np.ndarray) -> None:
        nonlocal data_size
        out.number("Q", data_size)
        data.extend((contents.reshape(-1).view(np.uint8).data, _padding(contents.nbytes)))
        data_size += contents.nbytes + len(data[-1])

    ops = {op: i for i, op in enumerate(dict.fromkeys(c.op for c in graph.commands))}
    out.count(len(ops))
    for op in ops:
        if registry.find(op.name) not in (op, None):
            raise TapeError(f"this tape's {op.name!r} is not the registered op of that name")
        out.text(op.name)
        out.text(registry.plugin_of(op.name))
    out.count(len(graph.values))
    for spec in graph.values:
        out.text(spec.dtype.name)
        out.numbers("Q", spec.shape)
    for values in (graph.inputs, graph.outputs, [*graph.updates], [*graph.updates.values()]):
        out.numbers("I", values)
    out.tagged(portable(tape.result_tree))
    out.count(len(tape.arguments))
    for name in tape.arguments:
        out.text(name)
    for state in tape.state:
        out.text(state.name)
        out.number("?", state.shared)
        array(state.data)
    out.count(len(graph.constants))
    for value, contents in graph.constants.items():
        out.number("I", value)
        array(contents)
    out.count(len(graph.commands))
    for command in graph.commands:
        out.block(_encode_command(command, ops[command.op]))
    if origins and any(command.origin for command in graph.commands):
        _encode_origins(graph.commands, out)

    _check_tables(len(out.data))
    gap = _padding(_HEADER.size + len(out.data))
    total = _HEADER.size + len(out.data) + len(gap) + data_size + _CHECKSUM.size
    pieces = [_HEADER.pack(MAGIC, VERSION, len(out.data), total), bytes(out.data), gap, *data]
    checksum = 0
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    return [*pieces, _CHECKSUM.pack(checksum)]


def decode(file: memoryview) -> Contents:
    """Parse a tape without verifying it. Its arrays are read-only views of `file`."""
    tables, data = _sections(file)
    ops = [_find_op(tables.text(), tables.text()) for _ in tables.each()]
    data_end = 0
    values = tuple(_decode_spec(tables) for _ in tables.each())

    def array(value: int) -> np.ndarray:
        nonlocal data_end
        offset = tables.number("Q")
        if value >= len(values) or offset + values[value].nbytes > len(data) or offset % _ALIGNMENT:
            raise TapeError(f"the data of %{value} is not inside the file")
        # Otherwise a small file could reference the same data a million times.
        if offset < data_end:
            raise TapeError(f"the data of %{value} overlaps or precedes that of the previous array")
        shape, dtype = spec = values[value]
        data_end, raw = offset + spec.nbytes, np.frombuffer(data, np.uint8, spec.nbytes, offset)
        if dtype.kind == "b" and raw.max(initial=0) > 1:
            raise TapeError(f"the bools of %{value} are not all 0 or 1")
        return raw.view(dtype).reshape(shape)

    inputs, outputs, targets, sources = (tables.numbers("I") for _ in range(4))
    if len(set(targets)) != len(targets) or len(targets) != len(sources):
        raise TapeError("the updates do not pair each target with one value")
    result = tables.tagged()
    arguments = tuple(tables.text() for _ in tables.each())
    state = tuple(
        State(name=tables.text(), shared=tables.number("?"), data=array(value))
        for value in inputs[len(arguments) :]
    )
    constants = {}
    for _ in tables.each():
        value = tables.number("I")
        if value in constants:
            raise TapeError(f"the constant %{value} is defined twice")
        constants[value] = array(value)
    positions = tables.each()
    if len(positions) > MAX_LENGTH:
        raise TapeError(f"a tape has at most {MAX_LENGTH} commands, and this has {len(positions)}")
    blocks = [tables.block() for _ in positions]
    origins = _decode_origins(tables, len(blocks))
    tables.finish()
    pairs = zip(blocks, origins, strict=True)
    commands = tuple(_decode_command(Reader(block), ops, origin) for block, origin in pairs)
    updates = dict(zip(targets, sources, strict=True))
    graph = Graph(values, commands, inputs, outputs, constants, updates)
    return Contents(graph, arguments, state, result)


def _padding(size: int) -> bytes:
    return bytes(-size % _ALIGNMENT)


def _check_tables(size: int) -> None:
    if size > _MAX_TABLES:
        raise TapeError(f"a tape's tables have at most {_MAX_TABLES} bytes, and these have {size}")


def _sections(file: memoryview) -> tuple[Reader, memoryview]:
    if not file or not MAGIC.startswith(bytes(file[: len(MAGIC)])):
        raise TapeError(f"not a tape: it does not begin with {MAGIC.decode()}")
    if len(file) < _HEADER.size + _CHECKSUM.size:
        raise TapeError(f"the tape is truncated: it has only {len(file)} bytes")
    _, version, tables_size, total = _HEADER.unpack_from(file)
    if version != VERSION:
        raise TapeError(
            f"the tape has format version {version}, and this Polytape reads version {VERSION}: "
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
    return Reader(body[_HEADER.size : end]), body[end + len(_padding(end)) :]


def _find_op(name: str, plugin: str) -> Op:
    op = registry.find(name)
    if op is None:
        source = f"install or upgrade the plugin {plugin!r:.80}"
        if not plugin:
            source = "it came from no plugin, so pass it to polytape.op.register first"
        raise TapeError(f"the tape uses the op {name!r:.80}, which is not registered: {source}")
    return op


def _decode_spec(tables: Reader) -> Spec:
    dtype, shape = tables.dtype(), tables.numbers("Q")
    # NumPy rejects even an empty array if the product of its other sizes overflows.
    if len(shape) > MAX_RANK or Spec(tuple(n or 1 for n in shape), dtype).nbytes >= 2**63:
        raise TapeError(f"a value has an impossible shape of {len(shape)} axes")
    return Spec(shape, dtype)


def _encode_command(command: Command, op: int) -> bytearray:
    out = Writer()
    out.number("I", op)
    out.numbers("I", command.operands)
    out.numbers("I", command.results)
    out.count(len(command.attrs))
    for name, value in command.attrs.items():
        out.text(name)
        out.tagged(value)
    return out.data


def _decode_command(reader: Reader, ops: list[Op], origin: Origin | None) -> Command:
    op, operands, results = reader.number("I"), reader.numbers("I"), reader.numbers("I")
    attrs = {reader.text(): reader.tagged() for _ in reader.each()}
    reader.finish()
    if op >= len(ops):
        raise TapeError(f"a command uses op {op} of a table of {len(ops)}")
    return Command(ops[op], operands, attrs, results, origin)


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
