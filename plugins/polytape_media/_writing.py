"""Writing a file so that the old one lasts until the new one is whole."""

from __future__ import annotations

import logging
import os
import shutil
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

import polytape as pt
from polytape_media._errors import MediaError
from polytape_media._files import FilePath, explained, path_of

log = logging.getLogger("polytape")

_STEM = 48  # Characters of the name that a partial file keeps, so that its own is not too long.


class Output:
    """It is written beside its path, and takes that when it is closed."""

    def __init__(self, path: FilePath) -> None:
        self.path = path_of(path)
        self._target = self.path.resolve()
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder")
        self._partial = self._target.with_name(
            f"{self._target.stem[:_STEM]}.{uuid.uuid4().hex[:8]}.partial{self.path.suffix}"
        )
        try:
            self._container: Any = av.open(f"file:{self._partial}", "w")
        except ValueError:
            raise MediaError(
                f"no kind of file has the suffix {self.path.suffix!r}: try .mp4, .mkv or .wav"
            ) from None
        if self._container.format.no_file:
            raise MediaError(
                f"{self.path.suffix} is for pictures or playlists, and a writer makes one file of "
                "video or sound: try .mp4, .mkv or .wav"
            )
        try:
            self._partial.touch()  # FFmpeg would find a missing folder only at the first packet.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._closed = self._written = False
        self._failure: str | None = None
        self._unclosed = self._watch()

    def close(self) -> None:
        """Finish the file. With nothing written, or after a write that failed, there is none."""
        if self._closed:
            return
        try:
            self._finish()
            if self._failure or not self._written:
                reason = self._failure or "nothing was written"
                raise MediaError(f"{reason}, so {self.path} has not been made")
            with self._partial.open("r+b") as file:
                os.fsync(file.fileno())  # Some file systems tell only now that they are full.
            with suppress(OSError):  # There may be no old file, or no permissions on its disk.
                shutil.copymode(self._target, self._partial)
            self._partial.replace(self._target)
        except BaseException as error:
            self._note(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, the old file stays, and what was written is kept beside it."""
        if error is None:
            self.close()
        elif not self._closed:
            with suppress(MediaError, OSError):
                self._finish()
            self._note(error)

    def _watch(self) -> weakref.finalize:
        """Only `close` says that the file is whole, so a writer that is dropped just warns."""
        state = self._partial, self.path, self._written, os.getpid()
        return weakref.finalize(self, _abandon, *state)

    def _note(self, error: BaseException) -> None:
        if self._written:
            error.add_note(f"What was written before this is in {self._partial}")

    def _finish(self) -> None:
        self._closed = True
        self._unclosed.detach()
        try:
            with explained(self.path, "written"):
                try:
                    self._flush()
                finally:
                    self._container.close()
        finally:
            if not self._written:
                self._partial.unlink(missing_ok=True)

    def _flush(self) -> None:
        raise NotImplementedError

    def _open_encoder(self, stream: Any) -> None:
        context = stream.codec_context
        options = dict(context.options)
        try:
            context.open(strict=False)
        except av.FFmpegError as error:
            raise MediaError(
                f"the encoder {context.name} for {self.path} does not take its size, rate or "
                f"options {options}: {error.strerror}"
            ) from None
        if context.options:
            raise MediaError(f"the encoder {context.name} has no option {min(context.options)!r}")

    def _mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            try:
                self._container.mux(packet)
            except av.FFmpegError as error:  # The packet is lost, and later ones may build on it.
                self._failure = f"a write has failed ({error.strerror})"
                raise
            if not self._written:
                self._written = True
                if self._unclosed.detach():
                    self._unclosed = self._watch()

    def _writing(self) -> AbstractContextManager[None]:
        if self._closed:
            raise pt.ArgumentError(f"{self.path} has been closed")
        return explained(self.path, "written")

    @contextmanager
    def _setting_up(self) -> Iterator[None]:
        """A writer that cannot be made leaves no file."""
        try:
            with self._writing():
                yield
        except BaseException:
            self._closed = True
            self._unclosed.detach()
            self._partial.unlink(missing_ok=True)
            raise

    def _stream(self, kind: str, codec: str | None, rate: Fraction | int, options: Any) -> Any:
        codec = codec or getattr(self._container, f"default_{kind}_codec")
        if codec == "none":
            raise MediaError(f"a {self.path.suffix} file holds no {kind}")
        try:
            if av.Codec(codec, "w").type != kind:
                raise ValueError(f"it is not for {kind}")
            options = {str(name): str(value) for name, value in (options or {}).items()}
            return self._container.add_stream(codec, rate, options)
        except ValueError as error:
            reason = "FFmpeg has none of that name" if str(error) == codec else error
            raise MediaError(f"{self.path} cannot take the encoder {codec!r}: {reason}") from None


def _abandon(partial: Path, path: Path, written: bool, process: int) -> None:
    """The container is left to PyAV, since at exit another thread may still be writing to it."""
    if process != os.getpid():  # A forked child's copy.
        return
    if written:
        log.warning("the writer of %s was not closed: what it wrote is in %s", path, partial)
    else:
        log.warning("the writer of %s was not closed, and has made no file", path)
        partial.unlink(missing_ok=True)
