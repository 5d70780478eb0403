"""The public `Tape` class, and loading it from a file."""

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

_MMAP_MIN_BYTES = 64 << 20


class Tape(Contents):
    """A recorded computation and its state, as plain data that any backend can run.

    Get one from a `jit` function's `tape` method or from `polytape.load`, and run it with
    `Engine.compile`. It contains no pickle and no kernel source. `print(tape)` lists its commands.

    Loading verifies every command against its op's shape inference before anything is allocated. A
    tape that uses a plugin's op loads only where that op is registered. Device-side checks are
    commands without results, such as `check_range`, so a tape makes exactly the checks that it was
    recorded with.

    A file of 64 MiB or more is memory-mapped, except on Windows. While its tape or a program
    compiled from it is in use, replace the file with `save` or a rename, and never write into it.

    Attributes:
        arguments: The names of the run-time inputs.
        state: The stored tensors, each with a `name` and `data`.
        graph: The computation, as compiler passes see it.

    Example:
        >>> tape = pt.jit(lambda x: x * 2).tape(pt.ones(2))
        >>> tape.arguments, tape.outputs
        (('x',), ('output',))
        >>> tape.save("double.tape")
        >>> pt.current_engine().run(pt.load("double.tape"), [1.0, 2.0]).tolist()
        [2.0, 4.0]
    """

    @property
    def outputs(self) -> tuple[str, ...]:
        """The name of each result tensor: its dict key, or `output`, `output.0` and so on."""
        return tuple(leaf_names(portable(self.result_tree)))

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names of the dimensions, also those read from data. `print(tape)` has the bounds."""
        return tuple(variable.name for variable in self.graph.variables)

    def to_bytes(self, *, origins: bool = True) -> bytes:
        """Return the bytes that `save` would write."""
        return b"".join(encoding.encode(self, origins=origins))

    @classmethod
    def from_bytes(cls, data: bytes | bytearray | memoryview) -> Tape:
        """Decode and verify a tape.

        Raises:
            TapeError: If the data is damaged, or uses an op that is not registered.
        """
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TapeError(f"a tape is made from bytes, not {type(data).__name__}")
        return _open(memoryview(bytes(data)))

    def save(self, path: str | os.PathLike[str], *, origins: bool = True) -> None:
        """Write the tape to a file atomically, so that a failure leaves an existing file intact.

        Args:
            path: The file to write.
            origins: Keep the file name, line and function that recorded each command. Listings,
                profiles and error messages show them.
        """
        write_atomically(path, encoding.encode(self, origins=origins))

    def __reduce__(self) -> tuple[Callable[[bytes], Tape], tuple[bytes]]:
        """Pickle the tape as its bytes, which name the ops and contain no code."""
        return Tape.from_bytes, (self.to_bytes(),)

    def __str__(self) -> str:
        return listing(self)

    def __repr__(self) -> str:
        return f"<Tape: {len(self.graph.commands)} commands, {len(self.state)} state tensors>"


def load(path: str | os.PathLike[str]) -> Tape:
    """Read and verify a tape file. A large one is memory-mapped instead of copied."""
    with Path(path).open("rb") as file:
        # Windows would not let a later save replace a file that is mapped.
        large = os.fstat(file.fileno()).st_size >= _MMAP_MIN_BYTES and os.name != "nt"
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if large else file.read()
    try:
        return _open(memoryview(data))
    except TapeError as error:
        raise TapeError(f"{os.fspath(path)}: {error}") from None


def _open(data: memoryview) -> Tape:
    contents = encoding.decode(data)
    verify(contents)
    return Tape(contents.graph, contents.arguments, contents.state, contents.result_tree)
