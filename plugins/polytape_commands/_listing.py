"""Commands as text, and as JSON for `polytape inspect`."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from polytape_commands._opcodes import OPCODES
from polytape_commands._parse import Bytes, Command, as_bytes, check_size, parse


def decode(data: Bytes) -> str:
    """A line for each command: its byte offset, its opcode and its operands."""
    data = as_bytes(data)
    width = len(str(len(data)))
    return "\n".join(f"{x.offset:>{width}}  {x.text()}" for _, x in parse([data]))


def _described(command: Command) -> dict[str, Any]:
    operands = {
        name: str(x) if isinstance(x, float) and not math.isfinite(x) else x
        for name, x in command.operands.items()
    }
    opcode = command.opcode
    return {
        "offset": command.offset,
        "opcode": opcode.code,
        "name": opcode.name,
        "operands": operands,
    }


def inspect_file(path: Path) -> tuple[str, dict[str, Any]] | None:
    """The format has no magic number, so a file counts if it begins with an opcode."""
    with path.open("rb") as file:
        if len(data := file.read(4)) < 4 or int.from_bytes(data, "little") not in OPCODES:
            return None
        check_size(path.stat().st_size)
        data += file.read()
    return decode(data), {"bytes": len(data), "commands": [_described(x) for _, x in parse([data])]}
