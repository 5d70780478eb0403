"""The plugin's own error, and how errors say where in a model they arose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polytape import PolytapeError


class ModelError(PolytapeError, ValueError):
    """An ONNX model or its external data is missing a part, damaged or inconsistent."""


def text_of(value: str | bytes, what: str) -> str:
    """Protobuf gives bytes for an attribute's string, and for any other that is not UTF-8."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise ModelError(f"{what}, {value!r:.60}, is not UTF-8: export the model again") from None


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put the place before the message of any of Polytape's errors."""
    try:
        yield
    except PolytapeError as error:
        error.args = (f"{place}: {error}",)
        raise
