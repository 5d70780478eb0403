"""The plugin's own error, and how errors say where in a model they arose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from polytape import PolytapeError


class ModelError(PolytapeError, ValueError):
    """An ONNX model or its external data is missing a part, damaged or inconsistent."""


@contextmanager
def within(place: object) -> Iterator[None]:
    """Put the place before the message of any of Polytape's errors."""
    try:
        yield
    except PolytapeError as error:
        error.args = (f"{place}: {error}",)
        raise
