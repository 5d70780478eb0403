"""Writing a file so that readers see the old one or the new one, never a part."""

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
    """Write beside the file, then rename. With `sync`, the data also survives a power cut.

    A link is followed, and a file that was there passes its permissions on.
    """
    try:
        mode = os.stat(path).st_mode
    except FileNotFoundError:
        mode = None
    try:
        if mode is None or stat.S_ISREG(mode):
            _replace(Path(path).resolve(), chunks, mode, sync=sync)
        else:  # A device or a pipe must stay what it is.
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
