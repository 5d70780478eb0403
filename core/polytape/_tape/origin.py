"""The source location of a command. It is for display only, and is part of no cache key."""

from __future__ import annotations

from typing import NamedTuple

MAX_TEXT = 200
MAX_LINE = 2**32 - 1


class Origin(NamedTuple):
    """The place in the user's code that recorded a command.

    Attributes:
        file: The file's base name, or "" if `function` is only a label.
        line: The line number.
        function: The function's name.
        backward: Whether the command computes a gradient. It then has its forward command's place.
    """

    file: str
    line: int
    function: str
    backward: bool = False

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} " if self.file else ""
        suffix = " (backward)" if self.backward else ""
        return f"{place}{self.function}{suffix}"


def is_valid(origin: Origin) -> bool:
    """Return whether an origin is within the limits, names no directory and is safe to print."""
    texts = all(text == sanitize(text) for text in (origin.file, origin.function))
    return texts and 0 <= origin.line <= MAX_LINE and not {"/", "\\"} & set(origin.file)


def sanitize(text: str) -> str:
    """Truncate text and replace its unprintable characters, so that an origin can hold it."""
    text = text[:MAX_TEXT]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
