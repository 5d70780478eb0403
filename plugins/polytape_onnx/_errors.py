"""The plugin's error class, and helpers that say where in a model an error arose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polytape import PolytapeError


class ModelError(PolytapeError, ValueError):
    """An ONNX model or its external data is incomplete, damaged or inconsistent.

    The message names the file, node or tensor. Strings that are not UTF-8 raise this error too.
    """


def decode_text(value: str | bytes, what: str) -> str:
    """Decode a protobuf string. Attributes and strings that are not UTF-8 arrive as bytes."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        raise ModelError(f"{what}, {value!r:.60}, is not UTF-8: export the model again") from None


@contextmanager
def error_context(place: object) -> Iterator[None]:
    """Prefix the message of any Polytape error raised in the block with `place`."""
    try:
        yield
    except PolytapeError as error:
        error.args = (f"{place}: {error}",)
        raise
