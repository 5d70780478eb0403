"""Transcodes a media file through a network, for `polytape pipeline run`."""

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
from polytape_pipeline._errors import join_names, unknown_name
from polytape_pipeline._pipeline import Pipeline
from polytape_pipeline._results import Result
from polytape_pipeline._streams import IterableStream
from polytape_pipeline._values import Value

if TYPE_CHECKING:
    from polytape_pipeline._json.network import Network

_DEFAULT_FPS = 25


def autorun_chain(network: Network, id: str | None) -> list[Pipeline]:
    """Return the pipeline that reads the clip, followed by its chain of autorun targets."""
    successors: dict[str, set[str]] = {x: set() for x in network.pipelines}
    for link in network._network.inter_pipeline_links:
        if link.autorun:
            successors[link.from_pipeline].add(link.to_pipeline)
    if id is None:
        run = set().union(*successors.values())
        roots = [x for x in network.pipelines if x not in run]
        if len(roots) != 1:
            raise pt.ArgumentError(
                f"choose one of the pipelines with --pipeline: {join_names(roots)}"
            )
        id = roots[0]
    if id not in network.pipelines:
        raise pt.ArgumentError(unknown_name("pipeline", id, network.pipelines))
    ids = [id]
    while successors[ids[-1]]:
        targets = sorted(successors[ids[-1]])
        if len(targets) > 1:
            raise pt.ArgumentError(
                f"the autorun links of {ids[-1]!r} branch to {join_names(targets)}, but only one "
                "chain of pipelines can be written to the output"
            )
        ids += targets
    return [network.pipelines[id] for id in ids]


class Clip:
    """Processes a file's video and passes its audio through, or processes an audio-only file."""

    def __init__(
        self, path: Path, *, skip_damage: bool, keeps_audio: bool, pixel_aspect: Fraction | None
    ) -> None:
        self._pixel_aspect = pixel_aspect
        self._video: Any = None
        self._audio: Any = None
        try:
            self._video = media.VideoReader(path, skip_damage=skip_damage)
        except media.MediaError:
            if not _is_audio_only(path):
                raise
        if self._video is None or (self._video.has_audio and keeps_audio):
            self._audio = media.AudioReader(path, skip_damage=skip_damage)
        self._audio_chunks: Iterator[Any] = iter(())
        self._audio_time = -math.inf  # The timestamp of the last audio chunk written.

    def run(self, chain: Sequence[Pipeline], name: str | None, target: Path) -> int:
        """Write the output `name` to `target`, and return the number of frames or audio chunks."""
        try:
            return self._run(chain, name, target)
        except media.MediaError as error:
            if "skip_damage" in str(error):
                error.add_note("On the command line, use --skip-damage.")
            raise

    def _run(self, chain: Sequence[Pipeline], name: str | None, target: Path) -> int:
        kind = "video" if self._video else "audio"
        # Frames go through one at a time, so that a store-only link cannot overtake the autorun
        # links.
        gate = threading.Semaphore(0) if len(chain) > 1 else None
        frames_in = _one_at_a_time(self._video or self._audio, gate, lambda: stream.active)
        stream: IterableStream = chain[0].add_stream(IterableStream("clip", frames_in, kind))
        if gate is not None:
            chain[-1].on("run_complete", lambda event: gate.release())
        failures: list[Any] = []
        for pipeline in chain:
            pipeline.on("error", lambda event: failures.append(event.error))
            pipeline.on("error", lambda event: chain[0].stop(drain=False))
        for source, successors in itertools.pairwise(chain):
            source.on("pipeline_stop", lambda event, successors=successors: successors.stop())  # type: ignore[misc]
        frames, writer = 0, None
        with ExitStack() as stack:
            results = stack.enter_context(chain[-1].results())
            bar = stack.enter_context(_progress_bar())
            task = bar.add_task(escape(target.name), total=self._video and self._video.frames)
            for pipeline in reversed(chain):
                pipeline.start()
            for result in itertools.takewhile(lambda result: not failures, results):
                writer = writer or stack.enter_context(self._writer(target, result, name))
                result.write(writer, name)
                self._copy_audio(writer, result.time)
                frames += 1
                bar.update(task, completed=frames)
            if failures or writer is None:
                raise failures[0] if failures else media.MediaError("the clip has no frames")
            self._copy_audio(writer, math.inf)
            bar.update(task, total=frames)
        return frames

    def _writer(self, path: Path, first: Result, name: str | None) -> Any:
        video, audio = self._video, self._audio
        if video is None:
            return media.AudioWriter(path, audio.rate, len(np.atleast_2d(first.numpy(name))))
        aspect = self._pixel_aspect or self._output_aspect(first._value(name))
        make = functools.partial(
            media.VideoWriter, path, video.fps or _DEFAULT_FPS, pixel_aspect=aspect
        )
        if audio is None:
            return make()
        try:
            writer = make(audio_rate=audio.rate, audio_channels=audio.channels)
        except media.MediaError as error:
            error.add_note("If the output format cannot hold the clip's audio, pass --no-audio.")
            raise
        self._audio_chunks = iter(audio)
        return writer

    def _output_aspect(self, image: Value) -> Fraction:
        """Return the output's pixel aspect, which is the clip's if the size is unchanged."""
        video = self._video
        if image.pixel_aspect is None and image.spec.shape[:2] != (video.height, video.width):
            raise media.MediaError(
                f"the clip has the pixel aspect {video.pixel_aspect}, and the network changes its "
                f"size: give the output's pixel aspect with --pixel-aspect ({video.pixel_aspect} "
                "after a crop)"
            )
        return video.pixel_aspect

    def _copy_audio(self, writer: Any, until: Any) -> None:
        while self._audio_time < until and (chunk := next(self._audio_chunks, None)) is not None:
            writer.write_audio(chunk)
            self._audio_time = chunk.time or 0


def _is_audio_only(path: Path) -> bool:
    """Check the streams, so that an undecodable video is not mistaken for an audio file."""
    try:
        with av.open(f"file:{path}") as container:
            return bool(container.streams.audio) and not container.streams.video
    except av.FFmpegError:
        return False


def _one_at_a_time(
    items: Iterable[Any], gate: threading.Semaphore | None, is_wanted: Callable[[], bool]
) -> Iterator[Any]:
    for item in items:
        yield item
        while gate is not None and not gate.acquire(timeout=0.1):
            if not is_wanted():
                return


def _progress_bar() -> progress.Progress:
    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    return progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
