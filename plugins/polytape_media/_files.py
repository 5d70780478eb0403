"""Containers: opening one to read, and writing one so that the old file lasts until it is whole."""

from __future__ import annotations

import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

import polytape as pt
from polytape_media._errors import MediaError

FilePath = str | os.PathLike[str]
Seconds = Fraction | float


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


class Input:
    """The main stream of one kind in a file. Each iteration opens it anew."""

    def __init__(self, path: FilePath, kind: str, start: Seconds | None) -> None:
        self.path, self._kind = Path(path), kind
        self._start = None if start is None else seconds(start, "start")
        with self._opened() as (container, stream):
            self.codec: str = stream.codec_context.codec.canonical_name
            self.duration: float | None = None
            if stream.duration:
                self.duration = float(stream.duration * stream.time_base)
            elif container.duration:
                self.duration = container.duration / av.time_base
            self._describe(container, stream)

    def _describe(self, container: Any, stream: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        # The prefix keeps FFmpeg from reading a name with a colon as an address.
        with explained(self.path, "read"), av.open(f"file:{self.path}") as container:
            stream = container.streams.best(self._kind)  # type: ignore[arg-type]
            if stream is None or stream.codec_context is None:
                raise MediaError(f"{self.path} has no {self._kind} that can be decoded")
            yield container, stream

    def _decoded(self, lead: Fraction = Fraction(0)) -> Iterator[Any]:
        """From some way before the start on."""
        with self._opened() as (container, stream):
            # A decoder's threads for whole frames would swallow its errors.
            stream.codec_context.thread_type = "SLICE"
            if self._start and self._start > lead:
                container.seek(int((self._start - lead) / stream.time_base), stream=stream)
            yield from container.decode(stream)


class Output:
    """It is written beside its path, and takes that when it is closed."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self._partial = self.path.with_name(
            f"{self.path.stem}.{uuid.uuid4().hex[:8]}.partial{self.path.suffix}"
        )
        if self.path.is_dir():
            raise IsADirectoryError(f"{self.path} is a folder")
        try:
            self._container: Any = av.open(f"file:{self._partial}", "w")
        except ValueError:
            raise MediaError(
                f"no kind of file has the suffix {self.path.suffix!r}: try .mp4, .mkv or .wav"
            ) from None
        try:
            self._partial.touch()  # FFmpeg would find a missing folder only at the first packet.
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        self._closed = self._written = False

    def close(self) -> None:
        """Finish the file. With nothing written there is none."""
        if not self._closed:
            self._finish()
            if not self._written:
                raise MediaError(f"nothing was written, so {self.path} has not been made")
            self._partial.replace(self.path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """After an error, the old file stays, and what was written is kept beside it."""
        if error is None:
            self.close()
        elif not self._closed:
            with suppress(MediaError, OSError):
                self._finish()
            if self._written:
                error.add_note(f"What was written before this is in {self._partial}")

    def _finish(self) -> None:
        self._closed = True
        try:
            with self._writing(closing=True):
                try:
                    self._flush()
                finally:
                    self._container.close()
        finally:
            if not self._written:
                self._partial.unlink(missing_ok=True)

    def _flush(self) -> None:
        raise NotImplementedError

    def _mux(self, packets: Iterable[Any]) -> None:
        for packet in packets:
            self._container.mux(packet)
            self._written = True

    def _writing(self, *, closing: bool = False) -> Any:
        if self._closed and not closing:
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
