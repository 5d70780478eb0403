"""The writers' base class, which replaces a file atomically."""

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
from polytape_media._io import FilePath, absolute_path, translate_errors

log = logging.getLogger("polytape")

_MAX_STEM = 48  # A temporary file keeps this much of the name, so that its own is not too long.


class Writer:
    """Writes to a temporary file next to `path`, and renames it on `close`."""

    def __init__(self, path: FilePath) -> None:
        self.path = absolute_path(path)
        self._target = self.path.resolve()
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder")
        self._partial = self._target.with_name(
            f"{self._target.stem[:_MAX_STEM]}.{uuid.uuid4().hex[:8]}.partial{self.path.suffix}"
        )
        try:
            self._container: Any = av.open(f"file:{self._partial}", "w")
        except ValueError:
            raise MediaError(
                f"no container format has the suffix {self.path.suffix!r}: try .mp4, .mkv or .wav"
            ) from None
        if self._container.format.no_file:
            raise MediaError(
                f"{self.path.suffix} is for images or playlists, but a writer produces one file "
                "of video or audio: try .mp4, .mkv or .wav"
            )
        try:
            self._partial.touch()  # FFmpeg would notice a missing folder only at the first packet.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._closed = self._written = False
        self._failure: str | None = None
        self._unclosed = self._warn_if_unclosed()

    def close(self) -> None:
        """Finish the file and move it to `path`. Calling this again does nothing.

        Raises:
            MediaError: If nothing was written or a write failed. `path` is left unchanged.
        """
        if self._closed:
            return
        try:
            self._finish()
            if self._failure or not self._written:
                reason = self._failure or "nothing was written"
                raise MediaError(f"{reason}, so {self.path} was not created")
            with self._partial.open("r+b") as file:
                os.fsync(file.fileno())  # Some file systems report a full disk only here.
            # There may be no old file, or its file system may have no permissions.
            with suppress(OSError):
                shutil.copymode(self._target, self._partial)
            self._partial.replace(self._target)
        except BaseException as error:
            self._add_partial_note(error)
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the writer. After an exception, keep both the old file and the partial one."""
        if error is None:
            self.close()
        elif not self._closed:
            with suppress(MediaError, OSError):
                self._finish()
            self._add_partial_note(error)

    def _warn_if_unclosed(self) -> weakref.finalize:
        """Warn if the writer is garbage collected, since only `close` marks a file as complete."""
        state = self._partial, self.path, self._written, os.getpid()
        return weakref.finalize(self, _warn_unclosed, *state)

    def _add_partial_note(self, error: BaseException) -> None:
        if self._written:
            error.add_note(f"What was written before this is in {self._partial}")

    def _finish(self) -> None:
        self._closed = True
        self._unclosed.detach()
        try:
            with translate_errors(self.path, "written"):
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
                f"the encoder {context.name} for {self.path} rejected the size, the rate or the "
                f"options {options}: {error.strerror}"
            ) from None
        if context.options:
            raise MediaError(f"the encoder {context.name} has no option {min(context.options)!r}")

    def _mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            try:
                self._container.mux(packet)
            except av.FFmpegError as error:  # The packet is lost, and later ones may depend on it.
                self._failure = f"a write failed ({error.strerror})"
                raise
            if not self._written:
                self._written = True
                if self._unclosed.detach():
                    self._unclosed = self._warn_if_unclosed()

    def _writing(self) -> AbstractContextManager[None]:
        if self._closed:
            raise pt.ArgumentError(f"{self.path} has been closed")
        return translate_errors(self.path, "written")

    @contextmanager
    def _constructing(self) -> Iterator[None]:
        """Remove the temporary file if the constructor fails."""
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
            raise MediaError(f"a {self.path.suffix} file cannot hold {kind}")
        try:
            if av.Codec(codec, "w").type != kind:
                raise ValueError(f"it does not encode {kind}")
            options = {str(name): str(value) for name, value in (options or {}).items()}
            return self._container.add_stream(codec, rate, options)
        except ValueError as error:
            reason = ("FFmpeg has no encoder of that name") if str(error) == codec else error
            raise MediaError(
                f"cannot write {self.path} with the encoder {codec!r}: {reason}"
            ) from None


def _warn_unclosed(partial: Path, path: Path, written: bool, process: int) -> None:
    """Warn about an unclosed writer. The container stays open, as a thread may still use it."""
    if process != os.getpid():  # This is a forked child's copy of the writer.
        return
    if written:
        log.warning("the writer of %s was not closed: what it wrote is in %s", path, partial)
    else:
        log.warning("the writer of %s was not closed, and created no file", path)
        partial.unlink(missing_ok=True)
