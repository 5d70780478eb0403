"""The readers' base class, which opens a file, seeks, and handles corruption."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av

from polytape_media._decoding import Decoder, presentation_time
from polytape_media._errors import MediaError
from polytape_media._integrity import Damage
from polytape_media._io import FilePath, Seconds, absolute_path, check_seconds, translate_errors

log = logging.getLogger("polytape")


def _open(path: Path) -> Any:
    options: dict[str, Any] = {}
    if av.__version__.startswith("18."):  # PyAV 18 fails on metadata that is not UTF-8.
        options["metadata_errors"] = "replace"
    if "%" in str(path) and path.suffix[1:].lower() in av.ContainerFormat("image2", "w").extensions:
        # FFmpeg would treat a name with %d as a pattern for an image sequence.
        options |= {"format": "image2", "container_options": {"pattern_type": "none"}}
    return av.open(f"file:{path}", **options)  # Otherwise a name with a colon is a URL.


class Reader:
    """Reads the best stream of one kind from a file. Each iteration reopens the file."""

    def __init__(self, path: FilePath, kind: str, start: Seconds | None, skip_damage: bool) -> None:
        self.path, self._kind, self._skip_damage = absolute_path(path), kind, skip_damage
        self._start = None if start is None else check_seconds(start, "start")
        with self._open_stream() as (container, stream):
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
        """Do nothing, because the file is open only during an iteration."""

    def _describe(self, container: Any, stream: Any) -> None:
        raise NotImplementedError

    @contextmanager
    def _open_stream(self) -> Iterator[tuple[Any, Any]]:
        with translate_errors(self.path, "read"), _open(self.path) as container:
            stream = container.streams.best(self._kind)
            if stream is None or stream.codec_context is None:
                raise MediaError(f"{self.path} has no {self._kind} that can be decoded")
            yield container, stream

    def _first_frame(self, container: Any, stream: Any) -> Any:
        """Return the first frame, or None. Corruption is left for an iteration to report."""
        return next(Decoder(self.path, container, stream, lambda damage: None).frames(), None)

    def _frames_from(self, time: Fraction | None) -> Iterator[tuple[Any, Any]]:
        """Return an iterator of frames with their codec context, starting at or before `time`.

        A seek may fail or overshoot the keyframe, and is then retried from further back.
        """
        back = 0
        while time and time > back:
            frames = self._decode_from(time - back)
            try:
                first = next(frames)
            except (StopIteration, MediaError, PermissionError):
                pass
            else:
                found = presentation_time(first[0])
                if found is not None and found <= time:
                    return itertools.chain([first], frames)
            frames.close()
            back = 4 * back + 1
        return self._decode_from(None)

    def _decode_from(self, time: Fraction | None) -> Generator[tuple[Any, Any]]:
        has_warned = False

        def report(damage: Damage) -> None:
            nonlocal has_warned
            if not self._skip_damage:
                raise MediaError(
                    f"{self.path} {damage}. To read what is left of it, pass skip_damage=True"
                ) from None
            if not has_warned:
                has_warned = True
                log.warning("%s %s: the damage is skipped", self.path, damage)

        with self._open_stream() as (container, stream):
            for frame in Decoder(self.path, container, stream, report).frames(time):
                yield frame, stream.codec_context
