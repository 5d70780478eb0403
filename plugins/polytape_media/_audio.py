"""Reading and writing sound."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np

import polytape as pt
from polytape_media._errors import MediaError, array_of, whole
from polytape_media._files import FilePath, Seconds, seconds
from polytape_media._reading import Input
from polytape_media._writing import Output

_LAYOUTS = ("mono", "stereo", "2.1", "4.0", "5.0", "5.1", "6.1", "7.1")
_LEAD = Fraction(1, 2)  # A decoder needs some sound before the start to settle.
_JITTER = Fraction(1, 50)  # Containers round times, so a smaller gap is none.
_PIECE = 1 << 16
_HIGHEST_RATE = 1 << 20


@dataclass(frozen=True, eq=False)
class Audio:
    """`samples` is float32 of (channels, count), from -1 to 1. `time` is the first one's."""

    samples: Any
    rate: int
    time: Seconds | None = None


class AudioReader(Input):
    """Iterates over a file's sound in pieces, from `start` seconds on, at any rate and channels."""

    rate: int
    channels: int

    def __init__(
        self,
        path: FilePath,
        *,
        rate: int | None = None,
        channels: int | None = None,
        start: Seconds | None = None,
    ) -> None:
        super().__init__(path, "audio", start)
        self.rate = self.rate if rate is None else checked_rate(rate)
        if channels is not None:
            self.channels, self._layout = channels, layout_of(channels)

    def _describe(self, container: Any, stream: Any) -> None:
        context = stream.codec_context
        self.rate, self.channels, self._layout = context.rate, context.channels, context.layout

    def __iter__(self) -> Iterator[Audio]:
        for frame in self._resampled():
            samples = np.stack([np.frombuffer(p, np.float32, frame.samples) for p in frame.planes])
            time = None if frame.pts is None else frame.pts * frame.time_base
            if time is not None and self._start is not None and time < self._start:
                early = round((self._start - time) * self.rate)
                samples, time = samples[:, early:], time + Fraction(early, self.rate)
            if samples.size:
                yield Audio(samples, self.rate, time)

    def read(self) -> Audio:
        """All of it in one piece."""
        pieces = list(self) or [Audio(np.empty((self.channels, 0), np.float32), self.rate)]
        return Audio(np.concatenate([x.samples for x in pieces], 1), self.rate, pieces[0].time)

    def _resampled(self) -> Iterator[Any]:
        resampler, source = None, None
        for frame in self._decoded(_LEAD):
            if source != (source := (frame.format.name, frame.layout.name, frame.rate)):
                yield from resampler.resample(None) if resampler else ()
                resampler = av.AudioResampler("fltp", self._layout, self.rate)
            assert resampler is not None
            yield from resampler.resample(frame)
        yield from resampler.resample(None) if resampler else ()


class Track:
    """An audio stream of a file that is written. A gap in the times becomes silence."""

    def __init__(self, stream: Any, rate: int, channels: int) -> None:
        self._stream, self._rate, self._channels = stream, rate, channels
        context = stream.codec_context
        context.layout = layout_of(channels)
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
        return samples

    def _encoded(self, samples: np.ndarray) -> Iterator[Any]:
        for start in range(0, samples.shape[1], _PIECE):
            piece = np.ascontiguousarray(samples[:, start : start + _PIECE].T)
            frame = av.AudioFrame.from_ndarray(
                piece.reshape(1, -1), "flt", layout_of(self._channels)
            )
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


def layout_of(channels: int) -> str:
    return _LAYOUTS[whole(channels, "the channels", 1, len(_LAYOUTS)) - 1]
