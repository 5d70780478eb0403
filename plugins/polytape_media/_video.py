"""Reading and writing video."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import polytape as pt
from polytape_media import _av
from polytape_media._audio import Audio, Track, checked_rate
from polytape_media._colour import MATRICES, RANGES
from polytape_media._decoding import time_of
from polytape_media._errors import MediaError, checked_aspect, choice
from polytape_media._files import FilePath, Seconds, seconds
from polytape_media._frame import Frame
from polytape_media._geometry import (
    Orientation,
    aspect_of,
    orientation_of,
    square_size,
    stores_aspect,
)
from polytape_media._images import resize
from polytape_media._planes import YUV
from polytape_media._reading import Input
from polytape_media._writing import Output

_TICKS = 90_000  # In a second, at least. MPEG's clock holds the usual rates exactly.
_COARSE_CLOCKS = {"mpeg4": 60_000, "mpeg1video": 1, "mpeg2video": 1}
_BITS_A_PIXEL = 0.5
_USUAL_FPS = Fraction(25)
_PLACEHOLDER_COUNT = 1 << 30  # Of frames, in an AVI file that was written to a pipe.
_EVEN_ONLY = ("libx264", "libx265", "libopenh264", "libsvtav1")
_TAGGING = ("libx264", "libx265", "libvpx-vp9", "libsvtav1", "prores")  # They keep colour tags.


class VideoReader(Input):
    """Iterates over a file's frames, upright and in the order of their times, from `start` on.

    `frames`, `fps` and `duration` are None where the file does not tell. A frame with no time, or
    none after the last one's, is put one frame after that. Damage is a `MediaError`, unless
    `skip_damage` is set.
    """

    def __init__(
        self, path: FilePath, *, start: Seconds | None = None, skip_damage: bool = False
    ) -> None:
        super().__init__(path, "video", start, skip_damage)

    def _describe(self, container: Any, stream: Any) -> None:
        context = stream.codec_context
        self.width: int = context.width
        self.height: int = context.height
        self.fps: Fraction | None = stream.guessed_rate or stream.average_rate
        self.frames: int | None = _frame_count(container, stream)
        self.has_audio = bool(container.streams.audio)
        self.pixel_aspect = aspect_of(stream.sample_aspect_ratio)
        # PyAV shows a stream's display matrix only on its frames.
        first = self._first_frame(container, stream)
        self._orientation = Orientation()
        with suppress(MediaError):  # An iteration reports an angle that cannot be applied.
            self._orientation = (first and orientation_of(first)) or Orientation()
        # A container's ratio overrides the codec's, which may change within a broadcast.
        is_overridden = self.pixel_aspect != aspect_of(context.sample_aspect_ratio)
        self._aspect = self.pixel_aspect if is_overridden else None
        if self._orientation.transpose:
            self.width, self.height = self.height, self.width
            self.pixel_aspect = 1 / self.pixel_aspect

    def __iter__(self) -> Iterator[Frame]:
        last: Any = None
        for decoded, decoder in self._decoded(self._start):
            time = time_of(decoded)
            if time is None or (last is not None and time <= last):
                time = Fraction(0) if last is None else last + 1 / (self.fps or _USUAL_FPS)
            last = time
            if self._start is None or time >= self._start:
                aspect = self._aspect or aspect_of(decoder.sample_aspect_ratio)
                frame = _av.from_av(decoded, aspect, self._orientation)
                frame.time = time
                yield frame


def _frame_count(container: Any, stream: Any) -> int | None:
    """A header also counts AVI's null frames, and those that an edit list or a cut hides."""
    index, format = stream.index_entries, container.format.name
    if not stream.frames or not format.startswith(("avi", "mov")):
        return stream.frames or None
    if not len(index) or (format == "avi" and index[-1].timestamp < stream.frames - 1):
        return stream.frames if stream.frames < _PLACEHOLDER_COUNT else None
    shown = itertools.dropwhile(lambda entry: not entry.is_keyframe, index)
    return sum(not entry.is_discard for entry in shown) or None


class VideoWriter(Output):
    """Writes frames, and sound if it has an `audio_rate`, to a file of its suffix's kind.

    The first frame gives the size, the colour tags and the pixel aspect, unless `matrix`, `range`
    and `pixel_aspect` do. A file that cannot store the pixel aspect is resized to square pixels.
    RGB is written in the limited range. `options` are the encoder's.
    """

    def __init__(
        self,
        path: FilePath,
        fps: Seconds = 30,
        *,
        codec: str | None = None,
        options: Mapping[str, Any] | None = None,
        matrix: str | None = None,
        range: str | None = None,
        pixel_aspect: Fraction | float | None = None,
        audio_rate: int | None = None,
        audio_channels: int = 2,
        audio_codec: str | None = None,
    ) -> None:
        self.fps = seconds(fps, "fps").limit_denominator(1001)
        if not 0 < self.fps <= _TICKS:
            raise pt.ArgumentError(f"fps must be above 0 and at most {_TICKS}, and is {fps}")
        self._matrix = matrix and choice(matrix, MATRICES, "the matrix")
        self._range = range and choice(range, RANGES, "the range")
        self.pixel_aspect = None if pixel_aspect is None else checked_aspect(pixel_aspect)
        self._track: Track | None = None
        self._last: Fraction | None = None
        self._early: list[Any] = []  # Sound that came before the first frame, and so the header.
        super().__init__(path)
        with self._setting_up():
            options = dict(options or {})
            self._pixels = options.pop("pix_fmt", None)
            self._video = self._stream("video", codec, self.fps, options)
            if audio_rate is not None:
                rate = checked_rate(audio_rate, "audio_rate")
                stream = self._stream("audio", audio_codec, rate, None)
                self._track = Track(stream, rate, audio_channels)
                self._open_encoder(stream)

    def write(self, frame: Frame | Any, time: Seconds | None = None) -> None:
        """Add a frame, or what `Frame.from_array` takes: at `time`, its own, or after the last."""
        has_aspect = isinstance(frame, Frame) and self.pixel_aspect is None
        frame = frame if isinstance(frame, Frame) else Frame.from_array(frame)
        time = frame.time if time is None else time
        following = Fraction(0) if self._last is None else self._last + 1 / self.fps
        time = following if time is None else seconds(time, "the time")
        if time < 0:
            raise MediaError(f"a frame at {float(time):.4f} s would be hidden: times begin at 0")
        with self._writing():
            if not (context := self._video.codec_context).is_open:
                self._begin(frame)
            if (frame.width, frame.height) != self._size:
                raise pt.ShapeError(
                    f"{self.path} is {self._size[0]}x{self._size[1]}, and got {frame!r}: resize it"
                )
            if has_aspect and frame.pixel_aspect != self._aspect:
                raise MediaError(
                    f"{self.path} has the pixel aspect {self._aspect}, and got a frame with "
                    f"{frame.pixel_aspect}: letterbox the frames, or give the writer pixel_aspect"
                )
            tick = round(time / context.time_base)
            if self._last is not None and tick <= round(self._last / context.time_base):
                raise MediaError(
                    f"a frame at {float(time):.4f} s does not come after the last, at "
                    f"{float(self._last):.4f} s, in this file's steps of {context.time_base} s: "
                    "give write a later time"
                )
            encoded = self._fitted(frame)
            encoded.pts, encoded.time_base = tick, context.time_base
            self._mux_video(self._video.encode(encoded))
            self._last = time

    def write_audio(self, audio: Audio | Any) -> None:
        """Add sound, as `AudioWriter.write` does."""
        if self._track is None:
            raise pt.ArgumentError("this writer has no sound: give it audio_rate")
        with self._writing():
            self._early += self._track.packets(audio)
            if self._last is not None:
                self._mux_video([])

    def _begin(self, frame: Frame) -> None:
        context = self._video.codec_context
        if context.name in _EVEN_ONLY and (frame.width % 2 or frame.height % 2):
            raise MediaError(
                f"{context.name} needs an even width and height, and got {frame!r}: crop it, or "
                "choose a codec such as 'libvpx-vp9' or 'ffv1'"
            )
        known = [format.name for format in context.codec.video_formats or ()] or ["yuv420p"]
        usual = next((name for name in ("yuv420p", "rgb24") if name in known), known[0])
        context.pix_fmt = choice(self._pixels, known, "pix_fmt") if self._pixels else usual
        context.max_b_frames = 0  # With them, AVI loses times, and MP4 a varying rate's duration.
        context.width, context.height = self._size = frame.width, frame.height
        suffix = self.path.suffix.lower()
        if context.name == "mjpeg":
            self._colours = "bt601", "full"  # JPEG has only this meaning.
        elif context.name in _TAGGING or (suffix == ".mkv" and context.name != "libvpx"):
            own = frame.range if frame.format in YUV else "limited"
            range = "limited" if context.name == "prores" else self._range or own
            self._colours = self._matrix or frame.matrix, range
        else:
            self._colours = "bt601", "limited"  # As a file with no tags is read.
        if _av.is_yuv(context.format):
            context.colorspace = _av.MATRIX_CODES[self._colours[0]]
            context.color_range = _av.RANGE_CODES[self._colours[1]]
        context.color_primaries, context.color_trc = frame.primaries, frame.transfer
        self._aspect = self.pixel_aspect or frame.pixel_aspect
        if self._aspect != 1:
            if stores_aspect(self._container.format.name, context, self._aspect):
                context.sample_aspect_ratio = self._aspect
            else:
                context.width, context.height = square_size(*self._size, self._aspect)
        if context.name not in _TAGGING:  # Those aim at a quality, and others at only 200 kbit/s.
            context.bit_rate = min(
                int(_BITS_A_PIXEL * context.width * context.height * self.fps), 1 << 27
            )
        ticks = (
            1 if suffix in (".avi", ".ogv", ".y4m") else _COARSE_CLOCKS.get(context.name, _TICKS)
        )
        # A whole number of ticks to a frame.
        self._video.time_base = context.time_base = 1 / (self.fps * max(ticks // self.fps, 1))
        self._open_encoder(self._video)

    def _fitted(self, frame: Frame) -> Any:
        """As the encoder takes it. That is nearly always yuv420p, which the device makes."""
        context = self._video.codec_context
        wanted = context.format
        if (context.width, context.height) != self._size:
            frame = Frame.from_array(resize(frame.to_rgba(), context.width, context.height))
        if wanted.name != "yuv420p":
            has_alpha = any(component.is_alpha for component in wanted.components)
            colours = frame.convert("rgba32" if has_alpha else "rgb24")
            return _av.reformatted(colours.to_av(), wanted.name, *self._colours)
        if (frame.format, frame.matrix, frame.range) != ("yuv420p", *self._colours):
            frame = frame.convert("yuv420p", *self._colours)
        return frame.to_av()

    def _mux_video(self, packets: list[Any]) -> None:
        for packet in packets:  # Else a file ends where its last frame begins.
            packet.duration = packet.duration or round(1 / self.fps / packet.time_base)
        packets, self._early = packets + self._early, []
        self._mux(packets)

    def _flush(self) -> None:
        if self._last is not None:
            self._early += self._track.last_packets() if self._track else []
            self._mux_video(self._video.encode(None))
