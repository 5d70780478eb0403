"""What reading and writing share: FFmpeg's errors, and times."""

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


def path_of(given: FilePath) -> Path:
    """Absolute, so that it outlasts a change of the working folder."""
    if not isinstance(given, str | os.PathLike) or "\0" in str(given):
        raise pt.DTypeError(f"a file is given by its path, not by {given!r:.60}")
    return Path(given).absolute()


@contextmanager
def explained(path: Path, doing: str) -> Iterator[None]:
    """FFmpeg's errors become ours, but for those of the file system."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise MediaError(f"{path} cannot be {doing}: {error.strerror}") from None


def seconds(given: Any, what: str) -> Fraction:
    try:
        exact = isinstance(given, int | Fraction)
        return Fraction(given) if exact else Fraction(math.fsum([given])).limit_denominator(10**6)
    except (TypeError, ValueError, OverflowError):
        raise pt.ArgumentError(f"{what} must be a finite number, not {given!r:.60}") from None
