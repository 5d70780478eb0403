"""Reading and writing sound."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np

import polytape as pt
from polytape_media._channels import layout_of, mixed, samples_of
from polytape_media._decoding import has_clock_changes, time_of
from polytape_media._errors import MediaError, array_of, whole
from polytape_media._files import FilePath, Seconds, seconds
from polytape_media._reading import Input
from polytape_media._writing import Output

_LEAD = Fraction(1, 2)  # A decoder and a resampler each need some sound before the start.
_JITTER = Fraction(1, 50)  # Containers round times, so a smaller gap is none.
_VORBIS_JITTER = Fraction(1, 10)  # Its times are off by a part of a block where the size changes.
_CLOCK_CHANGE = 10  # Seconds. In a broadcast, a longer gap is a new clock, as it is to ffmpeg.
# A seek is exact where times count samples, and where the decoder soon forgets what came before.
# AAC, AC-3 and Opus do not: each carries the state of a noise generator or of a predictor.
_EXACT_FORMATS = ("aiff", "flac", "mp3", "w64", "wav")
_STATELESS_CODECS = ("flac", "mp3", "pcm_")
_HEADROOM = math.sqrt(2)  # Lossy codecs and resampling overshoot full scale, by up to 3 dB.
_PIECE = 1 << 16
_HIGHEST_RATE = 1 << 20


@dataclass(frozen=True, eq=False)
class Audio:
    """`samples` is float32 of (channels, count), from -1 to 1. `time` is the first one's."""

    samples: Any
    rate: int
    time: Seconds | None = None


class AudioReader(Input):
    """Iterates over a file's sound in pieces, from `start` seconds on, at any rate and channels.

    A gap in the times becomes silence. Damage is a `MediaError`, unless `skip_damage` is set.
    """

    rate: int
    channels: int

    def __init__(
        self,
        path: FilePath,
        *,
        rate: int | None = None,
        channels: int | None = None,
        start: Seconds | None = None,
        skip_damage: bool = False,
    ) -> None:
        super().__init__(path, "audio", start, skip_damage)
        self.rate = self.rate if rate is None else checked_rate(rate)
        if channels is not None and channels != self.channels:
            self.channels, self._layout = channels, layout_of(channels)

    def _describe(self, container: Any, stream: Any) -> None:
        context = stream.codec_context
        self.rate, self.channels, self._layout = context.rate, context.channels, context.layout.name
        first = self._first_frame(container, stream)
        self._origin = (first and time_of(first)) or Fraction(0)
        self._has_clock_changes = has_clock_changes(container)
        self._can_seek = container.format.name in _EXACT_FORMATS and self.codec.startswith(
            _STATELESS_CODECS
        )
        if self._skip_damage and container.format.name == "mp3":
            self._can_seek = False  # A seek would not count the time that damage has taken.

    def __iter__(self) -> Iterator[Audio]:
        first = 0 if self._start is None else round((self._start - self._origin) * self.rate)
        for position, time, samples in self._pieces():
            early = max(first - position, 0)
            if early < samples.shape[1]:
                yield Audio(samples[:, early:], self.rate, time + Fraction(early, self.rate))

    def read(self) -> Audio:
        """All of it in one piece."""
        pieces = list(self) or [Audio(np.empty((self.channels, 0), np.float32), self.rate)]
        return Audio(np.concatenate([x.samples for x in pieces], 1), self.rate, pieces[0].time)

    def _pieces(self) -> Iterator[tuple[int, Fraction, np.ndarray]]:
        """Samples, with their position in a whole read and their time."""
        position, origin = None, self._origin
        for run, frames in itertools.groupby(self._runs(), key=lambda pair: pair[0]):
            due = round((run.time - origin) * self.rate)
            if position is None:
                position = due if self._start else 0
            gap = due - position
            if gap < 0 or (self._has_clock_changes and gap > _CLOCK_CHANGE * self.rate):
                origin, gap = run.time - Fraction(position, self.rate), 0
            converted = self._converted((frame for _, frame in frames), run.layout)
            for samples in itertools.chain(_silence(self.channels, gap), converted):
                yield position, origin + Fraction(position, self.rate), samples
                position += samples.shape[1]

    def _runs(self) -> Iterator[tuple[_Run, Any]]:
        """Each frame with its run. Within a run, samples are counted: containers round times."""
        jitter = _VORBIS_JITTER if self.codec == "vorbis" else _JITTER
        run, following = None, self._origin
        for frame in self._frames():
            time, kind = time_of(frame), (frame.format.name, frame.layout.name, frame.rate)
            has_jumped = time is not None and (run is None or abs(time - following) > jitter)
            if time is not None and has_jumped:
                following = time
            if run is None or has_jumped or kind != (run.format, run.layout, run.rate):
                run = _Run(following, *kind)
            yield run, frame
            following += Fraction(frame.samples, frame.rate)

    def _frames(self) -> Iterator[Any]:
        """From the beginning, unless a seek gives the same samples."""
        if self._start is None or not self._can_seek or self._start - self._origin <= _LEAD:
            yield from (frame for frame, _ in self._decoded(None))
            return
        # Whole seconds after the origin, the resampler has the phase that it has in a whole read.
        begin = self._origin + math.floor(self._start - self._origin - _LEAD)
        for frame, _ in self._decoded(begin - _LEAD):
            early = round((begin - (time_of(frame) or 0)) * frame.rate)
            if early <= 0:
                yield frame
            elif early < frame.samples:
                yield _without_first(frame, early, begin)

    def _converted(self, frames: Iterable[Any], layout: str) -> Iterator[np.ndarray]:
        resampler = av.AudioResampler("fltp", None, self.rate)
        for frame in itertools.chain(frames, [None]):
            for samples in map(samples_of, resampler.resample(frame)):
                yield mixed(samples, layout, self._layout)


@dataclass(frozen=True, eq=False)
class _Run:
    """Frames of one kind that follow one another with no gap."""

    time: Fraction
    format: str
    layout: str
    rate: int


def _without_first(frame: Any, count: int, time: Fraction) -> Any:
    rest = av.AudioFrame(frame.format, frame.layout, frame.samples - count)
    width = frame.format.bytes * (1 if frame.format.is_planar else frame.layout.nb_channels)
    for source, target in zip(frame.planes, rest.planes, strict=True):
        kept = memoryview(source)[count * width : frame.samples * width]
        memoryview(target)[: len(kept)] = kept
    rest.rate, rest.time_base = frame.rate, frame.time_base
    rest.pts = round(time / frame.time_base)
    return rest


def _silence(channels: int, count: int) -> Iterator[np.ndarray]:
    for start in range(0, count, _PIECE):
        yield np.zeros((channels, min(_PIECE, count - start)), np.float32)


class Track:
    """An audio stream of a file that is written. A gap in the times becomes silence."""

    def __init__(self, stream: Any, rate: int, channels: int) -> None:
        self._stream, self._rate, self._channels = stream, rate, channels
        context = stream.codec_context
        is_quad = channels == 4 and context.codec.canonical_name in ("opus", "vorbis")
        context.layout = self._layout = "quad" if is_quad else layout_of(channels)
        if context.name == "libopus" and channels > 2:
            # With FFmpeg's default mapping, five or seven channels come back in another order.
            context.options = {"mapping_family": "1", **context.options}
        self._position, self._has_begun = 0, False
        rates = context.codec.audio_rates
        if rates and rate not in rates:  # PyAV resamples on the way in.
            context.rate = min(rates, key=lambda known: (known < rate, abs(known - rate)))
        context.time_base = Fraction(1, context.rate)

    def packets(self, audio: Audio | Any) -> Iterator[Any]:
        audio = audio if isinstance(audio, Audio) else Audio(audio, self._rate)
        samples = self._checked(audio)
        due = None if audio.time is None else round(seconds(audio.time, "the time") * self._rate)
        if not self._has_begun:
            self._position, self._has_begun = due or 0, True
        gap = 0 if due is None else due - self._position
        if gap < -_JITTER * self._rate:
            raise MediaError(
                f"sound at {float(audio.time or 0):.3f} s overlaps what is written, up to "
                f"{self._position / self._rate:.3f} s: to append it, give only its samples"
            )
        if gap > _JITTER * self._rate:
            yield from self._encoded(np.broadcast_to(np.float32(0), (self._channels, gap)))
        yield from self._encoded(samples)

    def last_packets(self) -> list[Any]:
        return self._stream.encode(None) if self._has_begun else []

    def _checked(self, audio: Audio) -> np.ndarray:
        samples = array_of(audio.samples, "the samples")
        if samples.dtype.kind != "f" and samples.dtype.name != "bfloat16":
            raise pt.DTypeError(f"samples are floats from -1 to 1, not {samples.dtype}")
        if np.atleast_2d(samples).shape[:-1] != (self._channels,):
            raise pt.ShapeError(f"samples are ({self._channels}, count) here, not {samples.shape}")
        if audio.rate != self._rate:
            raise pt.ArgumentError(f"the file has the rate {self._rate}, and got {audio.rate}")
        if not np.isfinite(samples := np.atleast_2d(samples).astype(np.float32)).all():
            raise pt.ArgumentError("the samples are not all finite")
        peak, context = np.abs(samples).max(initial=0), self._stream.codec_context
        if peak > _HEADROOM and not context.format.name.startswith(("flt", "dbl")):
            raise pt.ArgumentError(
                f"the samples reach {peak:.3g}, and {context.name} would clip them: scale or "
                "clip them to -1 to 1, or choose a codec of floats such as 'pcm_f32le'"
            )
        return samples

    def _encoded(self, samples: np.ndarray) -> Iterator[Any]:
        for start in range(0, samples.shape[1], _PIECE):
            piece = np.ascontiguousarray(samples[:, start : start + _PIECE].T)
            frame = av.AudioFrame.from_ndarray(piece.reshape(1, -1), "flt", self._layout)
            frame.rate, frame.time_base = self._rate, Fraction(1, self._rate)
            frame.pts = self._position
            self._position += len(piece)
            yield from self._stream.encode(frame)


class AudioWriter(Output):
    """Writes sound to a file of the kind that its suffix names. `options` are the encoder's."""

    def __init__(
        self,
        path: FilePath,
        rate: int,
        channels: int = 1,
        *,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        rate = checked_rate(rate)
        super().__init__(path)
        with self._setting_up():
            stream = self._stream("audio", codec, rate, options)
            self._track = Track(stream, rate, channels)
            self._open_encoder(stream)

    def write(self, audio: Audio | Any) -> None:
        """Add a piece at its time, or an array or tensor of (channels, count) behind the last."""
        with self._writing():
            self._mux(self._track.packets(audio))

    def _flush(self) -> None:
        self._mux(self._track.last_packets())


def checked_rate(rate: int, what: str = "the rate") -> int:
    return whole(rate, what, 1, _HIGHEST_RATE)
