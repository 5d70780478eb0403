"""The tape as users hold it."""

from __future__ import annotations

import mmap
import os
from collections.abc import Callable
from pathlib import Path

from polytape._base.errors import TapeError
from polytape._base.files import write_atomically
from polytape._base.tree import leaf_names, portable
from polytape._tape import encoding
from polytape._tape.contents import Contents
from polytape._tape.listing import listing
from polytape._tape.verify import verify

_MAP_FROM = 64 << 20


class Tape(Contents):
    """Recorded work together with its state: plain data that any backend can run."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """A name for each tensor of the result: its key, or `output`, `output.0` and so on."""
        return tuple(leaf_names(portable(self._result)))

    def to_bytes(self, *, origins: bool = True) -> bytes:
        """The bytes that `save` writes."""
        return b"".join(encoding.encode(self, origins=origins))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Tape:
        """Decode and verify a tape."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TapeError(f"a tape is made from bytes, not {type(data).__name__}")
        return _open(memoryview(bytes(data)))

    def save(self, path: str | os.PathLike[str], *, origins: bool = True) -> None:
        """Write the tape to a file. If that fails, a file that was there stays whole.

        With `origins`, it keeps the file name, line and function that recorded each command.
        """
        write_atomically(path, encoding.encode(self, origins=origins))

    def __reduce__(self) -> tuple[Callable[[bytes], Tape], tuple[bytes]]:
        """It is pickled as its bytes, which name the ops and hold no code."""
        return Tape.from_bytes, (self.to_bytes(),)

    def __str__(self) -> str:
        return listing(self)

    def __repr__(self) -> str:
        return f"<Tape: {len(self.graph.commands)} commands, {len(self.state)} state tensors>"


def load(path: str | os.PathLike[str]) -> Tape:
    """Read and verify a tape file. A large one is mapped into memory, not copied."""
    with Path(path).open("rb") as file:
        # Windows would not let a later save replace a file that is mapped.
        large = os.fstat(file.fileno()).st_size >= _MAP_FROM and os.name != "nt"
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
    try:
        return _open(memoryview(data))
    except TapeError as error:
        raise TapeError(f"{os.fspath(path)}: {error}") from None


def _open(data: memoryview) -> Tape:
    contents = encoding.decode(data)
    verify(contents)
    return Tape(contents.graph, contents.arguments, contents.state, contents._result)
