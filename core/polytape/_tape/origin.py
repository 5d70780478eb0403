"""Where a command came from. It is only ever shown: no signature, kernel or cache key has it."""

from __future__ import annotations

from typing import NamedTuple

MAX_TEXT = 200
MAX_LINE = 2**32 - 1


class Origin(NamedTuple):
    """A file's base name, a line and a function; or, with no file, just a name in `function`.

    A gradient has the origin of its forward command, and is marked as `backward`.
    """

    file: str
    line: int
    function: str
    backward: bool = False

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} " if self.file else ""
        return f"{place}{self.function}{' (backward)' * self.backward}"


def is_sound(origin: Origin) -> bool:
    """Whether it is bounded, names no directory, and is safe to print on a terminal."""
    texts = all(text == shown(text) for text in (origin.file, origin.function))
    return texts and 0 <= origin.line <= MAX_LINE and not {"/", "\\"} & set(origin.file)


def shown(text: str) -> str:
    """The text as an origin can hold it."""
    text = text[:MAX_TEXT]
    return text if text.isprintable() else "".join(c if c.isprintable() else "?" for c in text)
