"""Atomic file writes."""

from __future__ import annotations

import os
import stat
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def write_atomically(
    path: str | os.PathLike[str], chunks: Iterable[bytes | memoryview], *, sync: bool = True
) -> None:
    """Write a file so that readers see either the old contents or the new, never a part.

    The data goes to a temporary file that is then renamed. Symbolic links are followed, and an
    existing file's permissions are kept.

    Args:
        path: The file to create or replace.
        chunks: The contents, in pieces.
        sync: Flush the data to disk before renaming, so that it survives a power failure.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    try:
        if mode is None or stat.S_ISREG(mode):
            _replace(Path(path).resolve(), chunks, mode, sync=sync)
        else:  # A device or a pipe must not be replaced by a regular file.
            with open(path, "wb") as file:
                file.writelines(chunks)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def _replace(
    path: Path, chunks: Iterable[bytes | memoryview], mode: int | None, *, sync: bool
) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if mode is not None:
                with suppress(OSError):  # Some file systems have no permissions.
                    partial.chmod(stat.S_IMODE(mode))
            file.writelines(chunks)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
