"""The disk cache for plans, autotuning results and compiled kernels."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
from pathlib import Path

import platformdirs

from polytape._base.files import write_atomically

log = logging.getLogger("polytape")

_DEFAULT_BYTES = 512 << 20
# An entry, or the temporary file that a killed writer leaves behind.
_ENTRY = re.compile(r"[0-9a-f]{64}\.entry|\.[0-9a-f]{32}\.partial")


class DiskCache:
    """An LRU cache with one file for each key. Any failure counts as a miss.

    Each file starts with a checksum of its key and contents. Processes need no lock, because files
    are replaced atomically and any entry for a key is as good as another.
    """

    def __init__(self, directory: Path | None = None, max_bytes: int | None = None) -> None:
        chosen = directory or os.environ.get("POLYTAPE_CACHE_DIR")
        chosen = chosen or platformdirs.user_cache_dir("polytape", appauthor=False)
        self.directory = Path(os.path.expanduser(chosen))
        self.max_bytes = _configured_bytes() if max_bytes is None else max_bytes
        self._room = 0  # The bytes that may be written before the directory is measured again.

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        if stored[:32] != _checksum(key, stored[32:]):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return stored[32:]

    def put(self, key: str, data: bytes) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path(key), (_checksum(key, data), data), sync=False)
        except OSError as error:
            log.debug("the disk cache was not written: %s", error)
            return
        self._room -= 32 + len(data)
        if self._room < 0:
            self._trim(self.max_bytes)

    def entries(self) -> list[tuple[float, int, Path]]:
        """Return each entry's time of last use, size and path, the oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for path in self.directory.iterdir():
                if _ENTRY.fullmatch(path.name):
                    with contextlib.suppress(OSError):
                        status = path.stat()
                        found.append((status.st_mtime, status.st_size, path))
        return sorted(found)

    def clear(self) -> None:
        self._trim(0)

    def _trim(self, limit: int) -> None:
        entries = self.entries()
        total = sum(size for _, size, _ in entries)
        for _, size, path in entries:
            if total <= limit:
                break
            with contextlib.suppress(OSError):
                path.unlink()
            total -= size
        self._room = min(self.max_bytes - total, self.max_bytes // 16)

    def _path(self, key: str) -> Path:
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _configured_bytes() -> int:
    text = os.environ.get("POLYTAPE_CACHE_BYTES", "")
    if text and not text.isdecimal():
        log.warning("POLYTAPE_CACHE_BYTES is ignored: %r is not a number of bytes", text)
    return int(text) if text.isdecimal() else _DEFAULT_BYTES
