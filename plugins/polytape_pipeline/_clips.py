"""Runs a media file through a network into another, for the command line."""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import av
import numpy as np
from rich import progress
from rich.console import Console
from rich.markup import escape

import polytape as pt
import polytape_media as media
from polytape_pipeline._errors import listed, unknown
from polytape_pipeline._pipeline import Pipeline
from polytape_pipeline._results import Result
from polytape_pipeline._streams import IterableStream
from polytape_pipeline._values import Value

if TYPE_CHECKING:
    from polytape_pipeline._json.network import Network

_USUAL_FPS = 25


def chain_of(network: Network, id: str | None) -> list[Pipeline]:
    """The pipeline that takes the clip, and those that its autorun links lead to."""
    following: dict[str, set[str]] = {x: set() for x in network.pipelines}
    for link in network._network.inter_pipeline_links:
        if link.autorun:
            following[link.from_pipeline].add(link.to_pipeline)
    if id is None:
        run = set().union(*following.values())
        firsts = [x for x in network.pipelines if x not in run]
        if len(firsts) != 1:
            raise pt.ArgumentError(f"choose one of the pipelines by --pipeline: {listed(firsts)}")
        id = firsts[0]
    if id not in network.pipelines:
        raise pt.ArgumentError(unknown("pipeline", id, network.pipelines))
    ids = [id]
    while targets := sorted(following[ids[-1]]):
        if len(targets) > 1:
            raise pt.ArgumentError(f"{ids[-1]!r} runs {listed(targets)}, and there is one output")
        ids += targets
    return [network.pipelines[id] for id in ids]


class Clip:
    """A file's video, whose sound is only carried over, or else its sound."""

    def __init__(
        self, path: Path, *, skip_damage: bool, keeps_audio: bool, pixel_aspect: Fraction | None
    ) -> None:
        self._pixel_aspect = pixel_aspect
        self._video: Any = None
        self._sound: Any = None
        try:
            self._video = media.VideoReader(path, skip_damage=skip_damage)
        except media.MediaError:
            if not _is_only_sound(path):
                raise
        if self._video is None or (self._video.has_audio and keeps_audio):
            self._sound = media.AudioReader(path, skip_damage=skip_damage)
        self._pieces: Iterator[Any] = iter(())
        self._carried = -math.inf  # The time of the last piece of sound that has been written.

    def run(self, chain: Sequence[Pipeline], name: str | None, target: Path) -> int:
        """How many frames, or pieces of sound, it has written."""
        try:
            return self._run(chain, name, target)
        except media.MediaError as error:
            if "skip_damage" in str(error):
                error.add_note("On the command line, that is --skip-damage.")
            raise

    def _run(self, chain: Sequence[Pipeline], name: str | None, target: Path) -> int:
        kind = "video" if self._video else "audio"
        # A link that only stores must not get ahead of those that run, so frames go one by one.
        turn = threading.Semaphore(0) if len(chain) > 1 else None
        frames_in = _in_turn(self._video or self._sound, turn, lambda: stream.active)
        stream: IterableStream = chain[0].add_stream(IterableStream("clip", frames_in, kind))
        if turn is not None:
            chain[-1].on("run_complete", lambda event: turn.release())
        failures: list[Any] = []
        for pipeline in chain:
            pipeline.on("error", lambda event: failures.append(event.error))
            pipeline.on("error", lambda event: chain[0].stop(drain=False))
        for source, following in itertools.pairwise(chain):
            source.on("pipeline_stop", lambda event, following=following: following.stop())  # type: ignore[misc]
        frames, writer = 0, None
        with ExitStack() as stack:
            results = stack.enter_context(chain[-1].results())
            bar = stack.enter_context(_bar())
            task = bar.add_task(escape(target.name), total=self._video and self._video.frames)
            for pipeline in reversed(chain):
                pipeline.start()
            for result in itertools.takewhile(lambda result: not failures, results):
                writer = writer or stack.enter_context(self._writer(target, result, name))
                result.write(writer, name)
                self._carry(writer, result.time)
                bar.update(task, completed=(frames := frames + 1))
            if failures or writer is None:
                raise failures[0] if failures else media.MediaError("the clip has no frames")
            self._carry(writer, math.inf)
            bar.update(task, total=frames)
        return frames

    def _writer(self, path: Path, first: Result, name: str | None) -> Any:
        video, sound = self._video, self._sound
        if video is None:
            return media.AudioWriter(path, sound.rate, len(np.atleast_2d(first.numpy(name))))
        aspect = self._pixel_aspect or self._aspect_of(first._value(name))
        make = functools.partial(
            media.VideoWriter, path, video.fps or _USUAL_FPS, pixel_aspect=aspect
        )
        if sound is None:
            return make()
        try:
            writer = make(audio_rate=sound.rate, audio_channels=sound.channels)
        except media.MediaError as error:
            error.add_note("If the output cannot hold the clip's sound, give --no-audio.")
            raise
        self._pieces = iter(sound)
        return writer

    def _aspect_of(self, image: Value) -> Fraction:
        """A network sees only pixels, so an image of the clip's size has the clip's aspect."""
        video = self._video
        if image.pixel_aspect is None and image.spec.shape[:2] != (video.height, video.width):
            raise media.MediaError(
                f"the clip has the pixel aspect {video.pixel_aspect}, and the network changes its "
                f"size: give the output's by --pixel-aspect, which is {video.pixel_aspect} after "
                "a crop"
            )
        return video.pixel_aspect

    def _carry(self, writer: Any, until: Any) -> None:
        while self._carried < until and (piece := next(self._pieces, None)) is not None:
            writer.write_audio(piece)
            self._carried = piece.time or 0


def _is_only_sound(path: Path) -> bool:
    """A video that cannot be decoded must not pass for a file of sound."""
    try:
        with av.open(f"file:{path}") as container:
            return bool(container.streams.audio) and not container.streams.video
    except av.FFmpegError:
        return False


def _in_turn(
    items: Iterable[Any], turn: threading.Semaphore | None, is_wanted: Callable[[], bool]
) -> Iterator[Any]:
    for item in items:
        yield item
        while turn is not None and not turn.acquire(timeout=0.1):
            if not is_wanted():
                return


def _bar() -> progress.Progress:
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    return progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
