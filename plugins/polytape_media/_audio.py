"""Reading and writing audio files."""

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
from polytape_media._channels import layout_of, remix, samples_of
from polytape_media._decoding import has_discontinuities, presentation_time
from polytape_media._errors import MediaError, check_integer, to_array
from polytape_media._io import FilePath, Seconds, check_seconds
from polytape_media._reading import Reader
from polytape_media._writing import Writer

# Seconds of pre-roll that the decoder and the resampler each need after a seek.
_PREROLL = Fraction(1, 2)
# Containers round timestamps, so a gap of fewer seconds than this is ignored.
_JITTER = Fraction(1, 50)
# Vorbis timestamps are off by part of a block wherever the block size changes.
_VORBIS_JITTER = Fraction(1, 10)
# In a broadcast stream, a gap of more seconds than this is a timestamp discontinuity, as in ffmpeg.
_DISCONTINUITY = 10
# A seek is sample-accurate if timestamps count samples and the decoder has no long-lived state.
# AAC, AC-3 and Opus do have such state, in a noise generator or a predictor.
_EXACT_FORMATS = ("aiff", "flac", "mp3", "w64", "wav")
_STATELESS_CODECS = ("flac", "mp3", "pcm_")
_HEADROOM = math.sqrt(2)  # Lossy codecs and resampling overshoot full scale by up to 3 dB.
_CHUNK_SAMPLES = 1 << 16
_MAX_RATE = 1 << 20


@dataclass(frozen=True, eq=False)
class Audio:
    """A chunk of audio.

    Attributes:
        samples: float32 samples of shape (channels, count), from -1 to 1.
        rate: The sample rate in hertz.
        time: The timestamp of the first sample in seconds, or None.
    """

    samples: Any
    rate: int
    time: Seconds | None = None


class AudioReader(Reader):
    """Iterates over a file's audio as `Audio` chunks. A gap in the timestamps becomes silence.

    **Mixing.** Channels are mixed with FFmpeg's weights, scaled so that those of each output
    channel sum to 1. In a downmix, a signal that is in every channel therefore keeps its level, and
    no mix clips. Stereo to mono is the mean, and mono to stereo is a copy. From 5.1 to stereo, the
    centre and the surrounds are 3 dB below the front, and the LFE is dropped. An upmix to 5.1 puts
    mono in the centre and stereo in the front pair at an unchanged level, and leaves the other
    channels silent.

    **Seeking.** With `start`, the reader returns exactly the samples that a full read has from
    there on, at any `rate` and `channels`. It seeks in WAV, AIFF, FLAC and, without `skip_damage`,
    MP3. Other audio is decoded from the beginning, because its samples depend on all earlier ones
    or its container rounds timestamps. For many excerpts of such a file, `read` it once and slice
    the result.

    **Corrupt files.** `VideoReader` lists what is detected. With `skip_damage`, the result depends
    on the file:

    - In a container with timestamps, such as MP4, Matroska, Ogg or MPEG-TS, silence replaces the
      damage, so the rest stays in sync.
    - In a constant-bit-rate `.mp3` or `.ac3` file, silence replaces overwritten bytes. Removed
      bytes, or damage in the first eight frames, make the rest come early.
    - In an `.aac` file or a variable-bit-rate `.mp3`, the silence is shorter than what was lost, so
      the rest comes early. Nothing in the file gives the time.
    - If no readable audio follows the damage, the read is shorter.
    - Damaged headers, or an Ogg file truncated within its first audio page (about a second), still
      raise `MediaError`, because the file cannot be opened.

    Args:
        path: A local file.
        rate: The sample rate to resample to, by default the file's.
        channels: The number of channels to mix to, by default the file's.
        start: The time to start at, in seconds.
        skip_damage: Log one warning and continue at corrupt data, instead of raising `MediaError`.

    Attributes:
        rate: The sample rate of the chunks.
        channels: Their number of channels.
        path: The file's absolute path.
        codec: The codec's name.
        duration: The length in seconds, or None if the file does not state it.

    Example:
        >>> from polytape_media import AudioReader, AudioWriter
        >>> with AudioWriter("tone.wav", 8000) as writer:
        ...     writer.write(np.sin(np.arange(800) / 3))
        >>> AudioReader("tone.wav", channels=2).read().samples.shape
        (2, 800)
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
        self.rate = self.rate if rate is None else check_rate(rate)
        if channels is not None and channels != self.channels:
            self.channels, self._layout = channels, layout_of(channels)

    def _describe(self, container: Any, stream: Any) -> None:
        context = stream.codec_context
        self.rate, self.channels, self._layout = context.rate, context.channels, context.layout.name
        first = self._first_frame(container, stream)
        self._origin = (first and presentation_time(first)) or Fraction(0)
        self._has_discontinuities = has_discontinuities(container)
        self._can_seek = container.format.name in _EXACT_FORMATS and self.codec.startswith(
            _STATELESS_CODECS
        )
        if self._skip_damage and container.format.name == "mp3":
            self._can_seek = False  # A seek would not account for the time lost to corrupt data.

    def __iter__(self) -> Iterator[Audio]:
        first = 0 if self._start is None else round((self._start - self._origin) * self.rate)
        for position, time, samples in self._chunks():
            skipped = max(first - position, 0)
            if skipped < samples.shape[1]:
                yield Audio(samples[:, skipped:], self.rate, time + Fraction(skipped, self.rate))

    def read(self) -> Audio:
        """Return all of the audio as one chunk."""
        chunks = list(self) or [Audio(np.empty((self.channels, 0), np.float32), self.rate)]
        return Audio(np.concatenate([x.samples for x in chunks], 1), self.rate, chunks[0].time)

    def _chunks(self) -> Iterator[tuple[int, Fraction, np.ndarray]]:
        """Yield each chunk's sample offset in a full read, its timestamp and its samples."""
        position, origin = None, self._origin
        for segment, frames in itertools.groupby(self._segments(), key=lambda pair: pair[0]):
            target_position = round((segment.time - origin) * self.rate)
            if position is None:
                position = target_position if self._start else 0
            gap = target_position - position
            if gap < 0 or (self._has_discontinuities and gap > _DISCONTINUITY * self.rate):
                origin, gap = segment.time - Fraction(position, self.rate), 0
            converted = self._resample((frame for _, frame in frames), segment.layout)
            for samples in itertools.chain(_silence(self.channels, gap), converted):
                yield position, origin + Fraction(position, self.rate), samples
                position += samples.shape[1]

    def _segments(self) -> Iterator[tuple[_Segment, Any]]:
        """Yield each frame with its segment. Samples are counted, since timestamps are rounded."""
        jitter = _VORBIS_JITTER if self.codec == "vorbis" else _JITTER
        segment, expected = None, self._origin
        for frame in self._frames():
            time, kind = (
                presentation_time(frame),
                (frame.format.name, frame.layout.name, frame.rate),
            )
            has_jumped = time is not None and (segment is None or abs(time - expected) > jitter)
            if time is not None and has_jumped:
                expected = time
            if (
                segment is None
                or has_jumped
                or kind != (segment.format, segment.layout, segment.rate)
            ):
                segment = _Segment(expected, *kind)
            yield segment, frame
            expected += Fraction(frame.samples, frame.rate)

    def _frames(self) -> Iterator[Any]:
        """Decode from the beginning, unless a seek gives identical samples."""
        if self._start is None or not self._can_seek or self._start - self._origin <= _PREROLL:
            yield from (frame for frame, _ in self._frames_from(None))
            return
        # At a whole number of seconds after the origin, the resampler has the same phase as in a
        # full read.
        begin = self._origin + math.floor(self._start - self._origin - _PREROLL)
        for frame, _ in self._frames_from(begin - _PREROLL):
            skipped = round((begin - (presentation_time(frame) or 0)) * frame.rate)
            if skipped <= 0:
                yield frame
            elif skipped < frame.samples:
                yield _without_first(frame, skipped, begin)

    def _resample(self, frames: Iterable[Any], layout: str) -> Iterator[np.ndarray]:
        resampler = av.AudioResampler("fltp", None, self.rate)
        for frame in itertools.chain(frames, [None]):
            for samples in map(samples_of, resampler.resample(frame)):
                yield remix(samples, layout, self._layout)


@dataclass(frozen=True, eq=False)
class _Segment:
    """A gapless sequence of frames with the same format, layout and rate."""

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
    for start in range(0, count, _CHUNK_SAMPLES):
        yield np.zeros((channels, min(_CHUNK_SAMPLES, count - start)), np.float32)


class AudioTrack:
    """Encodes one audio stream of an output file, filling gaps in the timestamps with silence."""

    def __init__(self, stream: Any, rate: int, channels: int) -> None:
        self._stream, self._rate, self._channels = stream, rate, channels
        context = stream.codec_context
        is_quad = channels == 4 and context.codec.canonical_name in ("opus", "vorbis")
        context.layout = self._layout = "quad" if is_quad else layout_of(channels)
        if context.name == "libopus" and channels > 2:
            # With FFmpeg's default mapping, five or seven channels are decoded in a different
            # order.
            context.options = {"mapping_family": "1", **context.options}
        self._position, self._has_started = 0, False
        rates = context.codec.audio_rates
        if rates and rate not in rates:  # PyAV resamples the encoder's input.
            context.rate = min(rates, key=lambda known: (known < rate, abs(known - rate)))
        context.time_base = Fraction(1, context.rate)

    def packets(self, audio: Audio | Any) -> Iterator[Any]:
        audio = audio if isinstance(audio, Audio) else Audio(audio, self._rate)
        samples = self._check_samples(audio)
        target_position = (
            None
            if audio.time is None
            else round(check_seconds(audio.time, "the time") * self._rate)
        )
        if not self._has_started:
            self._position, self._has_started = target_position or 0, True
        gap = 0 if target_position is None else target_position - self._position
        if gap < -_JITTER * self._rate:
            raise MediaError(
                f"the audio at {float(audio.time or 0):.3f} s overlaps what has been written, up "
                f"to {self._position / self._rate:.3f} s: to append it, pass only its samples"
            )
        if gap > _JITTER * self._rate:
            yield from self._encode(np.broadcast_to(np.float32(0), (self._channels, gap)))
        yield from self._encode(samples)

    def flush(self) -> list[Any]:
        return self._stream.encode(None) if self._has_started else []

    def _check_samples(self, audio: Audio) -> np.ndarray:
        samples = to_array(audio.samples, "the samples")
        if samples.dtype.kind != "f" and samples.dtype.name != "bfloat16":
            raise pt.DTypeError(f"samples must be floats from -1 to 1, not {samples.dtype}")
        if np.atleast_2d(samples).shape[:-1] != (self._channels,):
            raise pt.ShapeError(
                f"samples must have the shape ({self._channels}, count), not {samples.shape}"
            )
        if audio.rate != self._rate:
            raise pt.ArgumentError(
                f"the file's sample rate is {self._rate}, but the audio's is {audio.rate}: "
                "resample it"
            )
        samples = np.atleast_2d(samples).astype(np.float32)
        if not np.isfinite(samples).all():
            raise pt.ArgumentError("the samples contain NaN or infinity")
        peak, context = np.abs(samples).max(initial=0), self._stream.codec_context
        if peak > _HEADROOM and not context.format.name.startswith(("flt", "dbl")):
            raise pt.ArgumentError(
                f"the samples reach {peak:.3g}, and {context.name} would clip them: scale or clip "
                "them to the range -1 to 1, or choose a floating-point codec such as 'pcm_f32le'"
            )
        return samples

    def _encode(self, samples: np.ndarray) -> Iterator[Any]:
        for start in range(0, samples.shape[1], _CHUNK_SAMPLES):
            chunk = np.ascontiguousarray(samples[:, start : start + _CHUNK_SAMPLES].T)
            frame = av.AudioFrame.from_ndarray(chunk.reshape(1, -1), "flt", self._layout)
            frame.rate, frame.time_base = self._rate, Fraction(1, self._rate)
            frame.pts = self._position
            self._position += len(chunk)
            yield from self._stream.encode(frame)


class AudioWriter(Writer):
    """Writes an audio file, and replaces `path` atomically as `VideoWriter` does.

    An integer codec holds samples from -1 to 1. It clips the overshoot of lossy sources, up to 3
    dB, and louder samples are an error.

    Args:
        path: The file. Its suffix selects the container and the default codec.
        rate: The sample rate in hertz.
        channels: The number of channels, which every write must have. Four channels are laid out as
            4.0, but as quadraphonic in Opus and Vorbis.
        codec: The name of an FFmpeg encoder.
        options: The encoder's FFmpeg options.
    """

    def __init__(
        self,
        path: FilePath,
        rate: int,
        channels: int = 1,
        *,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        rate = check_rate(rate)
        super().__init__(path)
        with self._constructing():
            stream = self._stream("audio", codec, rate, options)
            self._track = AudioTrack(stream, rate, channels)
            self._open_encoder(stream)

    def write(self, audio: Audio | Any) -> None:
        """Write an `Audio` chunk at its timestamp, or append samples of shape (channels, count).

        A gap in the timestamps is filled with silence.
        """
        with self._writing():
            self._mux(self._track.packets(audio))

    def _flush(self) -> None:
        self._mux(self._track.flush())


def check_rate(rate: int, what: str = "the rate") -> int:
    return check_integer(rate, what, 1, _MAX_RATE)
