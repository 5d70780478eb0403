"""Parses the kernels' signatures from CUDA C, since NVRTC has no reflection."""

from __future__ import annotations

import re
from typing import NamedTuple

_STRING_OR_COMMENT = re.compile(r'"(?:\\.|[^"\\\n])*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_BRACKETS = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_ATTRIBUTE = re.compile(
    rf"\b__(?:launch_bounds|cluster_dims|maxnreg|align|attribute)__\s*{_BRACKETS}"
)
_KERNEL = re.compile(rf"\b__global__\b[\w\s]*?\b(\w+)\s*({_BRACKETS})\s*\{{")
_SHARED = re.compile(r"\bextern\s+__shared__\b[^;\[]*?(\w+)\s*\[")
_ARGUMENT = re.compile(r"(.*?[\w>*&][\s*&]+|.*\*)(\w+)\s*(\[.*\])?\s*(=.*)?", re.DOTALL)


class Signature(NamedTuple):
    """The name and type of each argument, and the name of any dynamic shared memory."""

    arguments: list[tuple[str, str]]
    shared: str | None


def kernels(source: str) -> dict[str, Signature]:
    """Return the signature of each `__global__` function, by its name."""
    text = _ATTRIBUTE.sub(" ", _STRING_OR_COMMENT.sub(" ", source))
    found = list(_KERNEL.finditer(text))
    bodies = [_body(text, kernel.end()) for kernel in found]
    for body in bodies:
        text = text.replace(body, " ", 1)
    # Any kernel may use shared memory that is declared in a device function or at file scope.
    shared = [_SHARED.search(body) or _SHARED.search(text) for body in bodies]
    return {
        kernel[1]: Signature(_arguments(kernel[2][1:-1]), memory[1] if memory else None)
        for kernel, memory in zip(found, shared, strict=True)
    }


def is_writable(type: str) -> bool:
    return "*" in type and not re.search(r"\bconst\b", type.partition("*")[0])


def _body(text: str, start: int) -> str:
    depth = 1
    for brace in re.compile(r"[{}]").finditer(text, start):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return text[start : brace.end()]
    return text[start:]


def _arguments(text: str) -> list[tuple[str, str]]:
    pieces, depth = [""], 0
    for character in text:
        depth += (character in "<([") - (character in ">)]")
        if character == "," and not depth:
            pieces.append("")
        else:
            pieces[-1] += character
    found = []
    for i, piece in enumerate(filter(None, map(str.strip, pieces))):
        if named := _ARGUMENT.fullmatch(piece):
            pointer = "*" if named[3] else ""  # An array parameter is a pointer.
            found.append((named[2], " ".join(named[1].split()) + pointer))
        elif piece != "void":
            found.append((f"argument{i}", piece))
    return found
