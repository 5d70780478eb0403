"""Decoding one stream of a file."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

from polytape_media._errors import MediaError
from polytape_media._files import FilePath, Seconds, explained, path_of, seconds

log = logging.getLogger("polytape")

_SLACK = 0.5  # Seconds by which a whole file may end before its header says.


def _open(path: Path) -> Any:
    options: dict[str, Any] = {}
    if av.__version__.startswith("18."):  # It fails on old files' titles, which are seldom UTF-8.
        options["metadata_errors"] = "replace"
    if "%" in str(path) and path.suffix[1:].lower() in av.ContainerFormat("image2", "w").extensions:
        # FFmpeg would take a name with %d for many pictures.
        options |= {"format": "image2", "container_options": {"pattern_type": "none"}}
    return av.open(f"file:{path}", **options)  # Else a name with a colon is an address.


class Input:
    """The main stream of one kind in a file. Each iteration opens it anew."""

    def __init__(self, path: FilePath, kind: str, start: Seconds | None) -> None:
        self.path, self._kind = path_of(path), kind
        self._start = None if start is None else seconds(start, "start")
        with self._opened() as (container, stream):
            self.codec: str = stream.codec_context.codec.canonical_name
            self.duration: float | None = None
            if stream.duration:
                self.duration = float(stream.duration * stream.time_base)
            elif container.duration:
                self.duration = container.duration / av.time_base
            self._describe(container, stream)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Only an iteration holds the file open."""

    def _describe(self, container: Any, stream: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, Any]]:
        with explained(self.path, "read"), _open(self.path) as container:
            stream = container.streams.best(self._kind)
            if stream is None or stream.codec_context is None:
                raise MediaError(f"{self.path} has no {self._kind} that can be decoded")
            yield container, stream

    def _decoded(self, lead: Fraction = Fraction(0)) -> Iterator[Any]:
        """From `lead` seconds before the start on, or earlier.

        In a file with no index, a seek may fail or miss the key frame, and is tried further back.
        """
        back = lead
        while self._start and self._start > back:
            frames = self._from(self._start - back)
            with suppress(StopIteration, MediaError, PermissionError):
                first = next(frames)
                if first.pts is not None and first.pts * first.time_base <= self._start - lead:
                    return itertools.chain([first], frames)
            frames.close()
            back = 4 * back + 1
        return self._from(None)

    def _from(self, time: Fraction | None) -> Generator[Any]:
        with self._opened() as (container, stream):
            # A decoder's threads for whole frames would swallow its errors.
            stream.codec_context.thread_type = "SLICE"
            if time is not None:
                container.seek(int(time / stream.time_base), stream=stream)
            end = 0
            for packet in container.demux():
                if (at := packet.dts if packet.pts is None else packet.pts) is not None:
                    end = max(end, (at + (packet.duration or 0)) * packet.time_base)
                if packet.stream is stream:
                    yield from packet.decode()
            promised = (container.duration or 0) / av.time_base
            if container.format.name == "avi" and stream.type == "video":
                promised = stream.frames * stream.time_base
            if end and end < promised - _SLACK:
                message = "%s ends at %.2f s, and says that it has %.2f: it may have been cut short"
                log.warning(message, self.path, end, promised)
