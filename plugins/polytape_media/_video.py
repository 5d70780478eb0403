"""Reading and writing video files."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fractions import Fraction
from typing import Any

import polytape as pt
from polytape_media import _av
from polytape_media._audio import Audio, AudioTrack, check_rate
from polytape_media._colour import MATRICES, RANGES
from polytape_media._decoding import presentation_time
from polytape_media._errors import MediaError, check_aspect, check_choice
from polytape_media._frame import Frame
from polytape_media._geometry import (
    Orientation,
    orientation_of,
    sample_aspect,
    square_size,
    stores_aspect,
)
from polytape_media._images import resize
from polytape_media._io import FilePath, Seconds, check_seconds
from polytape_media._planes import YUV
from polytape_media._reading import Reader
from polytape_media._writing import Writer

_TICKS = 90_000  # Ticks per second. MPEG's 90 kHz clock represents the common frame rates exactly.
_COARSE_CLOCKS = {"mpeg4": 60_000, "mpeg1video": 1, "mpeg2video": 1}
_BITS_PER_PIXEL = 0.5
_DEFAULT_FPS = Fraction(25)
_PLACEHOLDER_COUNT = 1 << 30  # The frame count in an AVI file that was written to a pipe.
_EVEN_ONLY = ("libx264", "libx265", "libopenh264", "libsvtav1")
# These encoders store colour tags in the bitstream.
_TAGGING = ("libx264", "libx265", "libvpx-vp9", "libsvtav1", "prores")


class VideoReader(Reader):
    """Iterates over a file's video as upright `Frame` objects in presentation order.

    Each frame's `time` is a `Fraction` of seconds. These are the file's own timestamps, which need
    not start at 0, as in MP3 and MPEG-TS. A frame whose timestamp is missing or does not increase
    is placed one frame after the previous one.

    The reader applies the file's display matrix, which is one of eight rotations and reflections.
    An angle that is not a multiple of 90° raises `MediaError`. Anamorphic video keeps its stored
    pixels, and its frames have a `pixel_aspect`.

    A corrupt, missing or truncated frame raises `MediaError` when the iteration reaches it. Both
    this reader and `AudioReader` check:

    - the container's structure and length in MP4, MOV, Matroska, WebM, AVI, MPEG-TS, FLV, ASF, GIF,
      Y4M, Ogg and MP3;
    - the length in the header of WAV, AIFF, AU, CAF, W64 and FLAC;
    - checksums in Ogg, FLAC, AC-3, and Matroska files that have them;
    - decoding errors and concealed frames, for every decoder that reports them;
    - lost reference frames and zeroed bytes in H.264 and H.265.

    A variable frame rate, an edit list and AVI's null frames are not errors. A stream that starts
    between keyframes begins at its first decodable frame. Without a checksum, changed bytes that
    still form valid data go unnoticed: any in PCM, and some within a VP9, H.264 or MP3 frame. So
    does a frame that was dropped before muxing, except as listed above.

    Args:
        path: A local file. For a camera or a network stream, decode with PyAV and use
            `Frame.from_av`.
        start: The time to start at, in seconds. The reader returns exactly the frames that a full
            read has from there on. It seeks to a keyframe, which in MPEG-TS, MPEG-PS and Ogg means
            scanning the file up to that point.
        skip_damage: Log one warning and skip what cannot be decoded, instead of raising. Pictures
            may show artifacts until the next keyframe.

    Attributes:
        width: The width of the upright picture.
        height: The height of the upright picture.
        pixel_aspect: The sample aspect ratio of the upright picture.
        fps: The frame rate, or None if the file does not state it.
        frames: The number of frames, or None if the file does not state it.
        duration: The length in seconds, or None if the file does not state it.
        codec: The codec's name.
        has_audio: Whether the file has an audio stream.
        path: The file's absolute path.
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
        self.pixel_aspect = sample_aspect(stream.sample_aspect_ratio)
        # PyAV exposes a stream's display matrix only on its frames.
        first = self._first_frame(container, stream)
        self._orientation = Orientation()
        with suppress(MediaError):  # An iteration reports an unsupported angle.
            self._orientation = (first and orientation_of(first)) or Orientation()
        # A container's ratio overrides the codec's, which may change within a broadcast.
        is_overridden = self.pixel_aspect != sample_aspect(context.sample_aspect_ratio)
        self._aspect = self.pixel_aspect if is_overridden else None
        if self._orientation.transpose:
            self.width, self.height = self.height, self.width
            self.pixel_aspect = 1 / self.pixel_aspect

    def __iter__(self) -> Iterator[Frame]:
        last: Any = None
        for decoded, decoder in self._frames_from(self._start):
            time = presentation_time(decoded)
            if time is None or (last is not None and time <= last):
                time = Fraction(0) if last is None else last + 1 / (self.fps or _DEFAULT_FPS)
            last = time
            if self._start is None or time >= self._start:
                aspect = self._aspect or sample_aspect(decoder.sample_aspect_ratio)
                frame = _av.from_av(decoded, aspect, self._orientation)
                frame.time = time
                yield frame


def _frame_count(container: Any, stream: Any) -> int | None:
    """Count the visible frames. The header also counts AVI's null frames and edited-out ones."""
    index, format = stream.index_entries, container.format.name
    if not stream.frames or not format.startswith(("avi", "mov")):
        return stream.frames or None
    if not len(index) or (format == "avi" and index[-1].timestamp < stream.frames - 1):
        return stream.frames if stream.frames < _PLACEHOLDER_COUNT else None
    shown = itertools.dropwhile(lambda entry: not entry.is_keyframe, index)
    return sum(not entry.is_discard for entry in shown) or None


class VideoWriter(Writer):
    """Writes a video file, optionally with audio.

    The first frame sets the size, the colour tags and the pixel aspect, and a later frame with
    another aspect is refused. RGB input is written in the limited range. If the codec and container
    cannot store colour tags, as with MPEG-4 in AVI, the colours are converted to what an untagged
    file is read as. If they cannot store the pixel aspect, as with WebM, one side is enlarged to
    make the pixels square. H.264 and H.265 need even sizes. AVI and MPEG-2 round timestamps to
    whole frames.

    The writer writes to a temporary file next to `path`, and renames it on `close` or at the end of
    a `with` block. After an exception an existing file is left unchanged, and a note on the
    exception names the partial file. The existing file also survives Ctrl-C, a kill, a full disk,
    and a writer that is never closed, which logs a warning.

    Args:
        path: The file. Its suffix selects the container and the default codecs.
        fps: The frame rate, which places frames that have no timestamp.
        codec: The name of an FFmpeg video encoder.
        options: The encoder's FFmpeg options, including `pix_fmt`. Alpha is written if `pix_fmt`
            has it. B-frames are off unless `bf` is given, because they break the timestamps of some
            containers.
        matrix: The YCbCr matrix, by default the first frame's.
        range: `"full"` or `"limited"`, by default the first frame's.
        pixel_aspect: The sample aspect ratio, by default the first frame's. A tensor has none, so
            pass `reader.pixel_aspect` when writing tensors from anamorphic video.
        audio_rate: Add an audio stream with this sample rate, for `write_audio`.
        audio_channels: The number of audio channels.
        audio_codec: The name of an FFmpeg audio encoder.

    Raises:
        MediaError: If the file cannot be written as requested.

    Example:
        >>> from polytape_media import VideoReader, VideoWriter
        >>> with VideoWriter("gray.mp4", fps=25) as writer:
        ...     for level in (0, 128, 255):
        ...         writer.write(np.full((48, 64, 3), level, np.uint8))
        >>> [float(frame.time) for frame in VideoReader("gray.mp4")]
        [0.0, 0.04, 0.08]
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
        self.fps = check_seconds(fps, "fps").limit_denominator(1001)
        if not 0 < self.fps <= _TICKS:
            raise pt.ArgumentError(f"fps must be above 0 and at most {_TICKS}, not {fps}")
        self._matrix = matrix and check_choice(matrix, MATRICES, "the matrix")
        self._range = range and check_choice(range, RANGES, "the range")
        self.pixel_aspect = None if pixel_aspect is None else check_aspect(pixel_aspect)
        self._track: AudioTrack | None = None
        self._last: Fraction | None = None
        # Audio packets that wait for the first video frame, which determines the header.
        self._pending_audio: list[Any] = []
        super().__init__(path)
        with self._constructing():
            options = dict(options or {})
            self._pix_fmt = options.pop("pix_fmt", None)
            self._video = self._stream("video", codec, self.fps, options)
            if audio_rate is not None:
                rate = check_rate(audio_rate, "audio_rate")
                stream = self._stream("audio", audio_codec, rate, None)
                self._track = AudioTrack(stream, rate, audio_channels)
                self._open_encoder(stream)

    def write(self, frame: Frame | Any, time: Seconds | None = None) -> None:
        """Encode one frame.

        Args:
            frame: A `Frame`, or a uint8 image that `Frame.from_array` accepts.
            time: The timestamp in seconds. By default it is the frame's own, or else one frame
                after the previous one.
        """
        has_aspect = isinstance(frame, Frame) and self.pixel_aspect is None
        frame = frame if isinstance(frame, Frame) else Frame.from_array(frame)
        time = frame.time if time is None else time
        next_time = Fraction(0) if self._last is None else self._last + 1 / self.fps
        time = next_time if time is None else check_seconds(time, "the time")
        if time < 0:
            raise MediaError(
                f"a frame at {float(time):.4f} s would not be shown: timestamps start at 0"
            )
        with self._writing():
            context = self._video.codec_context
            if not context.is_open:
                self._configure(frame)
            if (frame.width, frame.height) != self._size:
                raise pt.ShapeError(
                    f"{self.path} is {self._size[0]}x{self._size[1]}, but got {frame!r}: resize it"
                )
            if has_aspect and frame.pixel_aspect != self._aspect:
                raise MediaError(
                    f"{self.path} has the pixel aspect {self._aspect}, but got a frame with "
                    f"{frame.pixel_aspect}: letterbox the frames, or give the writer pixel_aspect"
                )
            tick = round(time / context.time_base)
            if self._last is not None and tick <= round(self._last / context.time_base):
                raise MediaError(
                    f"a frame at {float(time):.4f} s does not come after the previous one at "
                    f"{float(self._last):.4f} s, in this file's time base of {context.time_base} "
                    "s: pass a later time"
                )
            encoded = self._to_encoder_format(frame)
            encoded.pts, encoded.time_base = tick, context.time_base
            self._mux_video(self._video.encode(encoded))
            self._last = time

    def write_audio(self, audio: Audio | Any) -> None:
        """Encode audio, as `AudioWriter.write` does. The writer must have an `audio_rate`."""
        if self._track is None:
            raise pt.ArgumentError("this writer has no audio stream: create it with audio_rate")
        with self._writing():
            self._pending_audio += self._track.packets(audio)
            if self._last is not None:
                self._mux_video([])

    def _configure(self, frame: Frame) -> None:
        context = self._video.codec_context
        if context.name in _EVEN_ONLY and (frame.width % 2 or frame.height % 2):
            raise MediaError(
                f"{context.name} needs an even width and height, but got {frame!r}: crop it, or "
                "choose a codec such as 'libvpx-vp9' or 'ffv1'"
            )
        known = [format.name for format in context.codec.video_formats or ()] or ["yuv420p"]
        default = next((name for name in ("yuv420p", "rgb24") if name in known), known[0])
        context.pix_fmt = (
            check_choice(self._pix_fmt, known, "pix_fmt") if self._pix_fmt else default
        )
        # With B-frames, AVI loses timestamps, and MP4 loses the duration of variable-rate video.
        context.max_b_frames = 0
        context.width, context.height = self._size = frame.width, frame.height
        suffix = self.path.suffix.lower()
        if context.name == "mjpeg":
            self._colours = "bt601", "full"  # JPEG supports only this.
        elif context.name in _TAGGING or (suffix == ".mkv" and context.name != "libvpx"):
            own = frame.range if frame.format in YUV else "limited"
            range = "limited" if context.name == "prores" else self._range or own
            self._colours = self._matrix or frame.matrix, range
        else:
            self._colours = "bt601", "limited"  # This is how an untagged file is read.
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
        # These encoders default to a constant quality, but the others to only 200 kbit/s.
        if context.name not in _TAGGING:
            context.bit_rate = min(
                int(_BITS_PER_PIXEL * context.width * context.height * self.fps), 1 << 27
            )
        ticks = (
            1 if suffix in (".avi", ".ogv", ".y4m") else _COARSE_CLOCKS.get(context.name, _TICKS)
        )
        # Make a frame last a whole number of ticks.
        self._video.time_base = context.time_base = 1 / (self.fps * max(ticks // self.fps, 1))
        self._open_encoder(self._video)

    def _to_encoder_format(self, frame: Frame) -> Any:
        """Convert a frame to the encoder's format. The usual yuv420p is produced on the device."""
        context = self._video.codec_context
        target = context.format
        if (context.width, context.height) != self._size:
            frame = Frame.from_array(resize(frame.to_rgba(), context.width, context.height))
        if target.name != "yuv420p":
            has_alpha = any(component.is_alpha for component in target.components)
            colours = frame.convert("rgba32" if has_alpha else "rgb24")
            return _av.reformat_on_host(colours.to_av(), target.name, *self._colours)
        if (frame.format, frame.matrix, frame.range) != ("yuv420p", *self._colours):
            frame = frame.convert("yuv420p", *self._colours)
        return frame.to_av()

    def _mux_video(self, packets: list[Any]) -> None:
        # Without a duration, the file would end where its last frame starts.
        for packet in packets:
            packet.duration = packet.duration or round(1 / self.fps / packet.time_base)
        packets, self._pending_audio = packets + self._pending_audio, []
        self._mux(packets)

    def _flush(self) -> None:
        if self._last is not None:
            self._pending_audio += self._track.flush() if self._track else []
            self._mux_video(self._video.encode(None))
