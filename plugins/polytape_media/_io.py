"""Helpers that readers and writers share, for paths, timestamps and FFmpeg's errors."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

import polytape as pt
from polytape_media._errors import MediaError

FilePath = str | os.PathLike[str]
Seconds = Fraction | float


def absolute_path(value: FilePath) -> Path:
    """Return an absolute path, which stays valid if the working directory changes."""
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise pt.DTypeError(f"expected a file path, not {value!r:.60}")
    return Path(value).absolute()


@contextmanager
def translate_errors(path: Path, verb: str) -> Iterator[None]:
    """Translate FFmpeg's errors to MediaError, or to OSError if they are from the file system."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise MediaError(f"{path} cannot be {verb}: {error.strerror}") from None


def check_seconds(value: Any, what: str) -> Fraction:
    try:
        exact = isinstance(value, int | Fraction)
        return Fraction(value) if exact else Fraction(math.fsum([value])).limit_denominator(10**6)
    except (TypeError, ValueError, OverflowError):
        raise pt.ArgumentError(f"{what} must be a finite number, not {value!r:.60}") from None
