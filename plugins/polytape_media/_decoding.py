"""Demuxes and decodes one stream, and detects the corruption that FFmpeg skips or conceals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from polytape_media import _nal
from polytape_media._integrity import ContainerCheck, Damage

# These store no timestamps, and usually have a constant bit rate.
_UNTIMED_FORMATS = ("ac3", "eac3", "mp3")
_CBR_PACKETS = 8  # This many consecutive packets of one size indicate a constant bit rate.


def presentation_time(frame: Any) -> Fraction | None:
    """Return the presentation time in seconds of a frame from a `Decoder`, or None."""
    if frame.pts is None or not frame.time_base:
        return None
    return Fraction(frame.pts * frame.time_base.numerator, frame.time_base.denominator)


def has_discontinuities(container: Any) -> bool:
    """Return whether timestamps may jump or restart, as in broadcasts and concatenated files."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class Decoder:
    """One pass over a stream. Corruption is passed to `report`, and skipped if that returns."""

    def __init__(
        self, path: Path, container: Any, stream: Any, report: Callable[[Damage], None]
    ) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._on_damage, self._is_damaged = report, False
        context = stream.codec_context
        self._codec, self._is_video = context.codec.canonical_name, stream.type == "video"
        # AVI stores only decoding timestamps, and FFmpeg's guess at the presentation timestamps
        # depends on where decoding started.
        self._uses_dts = container.format.name == "avi" and self._is_video
        self._slices = None
        if self._codec in _nal.CODECS:
            self._slices = _nal.SliceCheck(self._codec, context.extradata or b"")
        context.thread_type = "SLICE"  # Frame threading would swallow errors.
        if self._codec == "h264":
            # The decoder flags concealed frames only when it is single-threaded. With "explode", it
            # would also fail on a valid stream that is entered at an open GOP.
            context.thread_count = 1
        else:
            context.options = {"err_detect": "crccheck+explode", "flags": "+output_corrupt"}

    def frames(self, time: Fraction | None = None) -> Iterator[Any]:
        """Yield the frames from the beginning, or from approximately `time`."""
        packets = self._packets(time)
        if self._container.format.name in _UNTIMED_FORMATS:
            packets = self._fix_timestamps(packets)
        frames = self._decode(packets)
        return self._check_contiguous(frames) if self._container.format.name == "flac" else frames

    def _report(self, damage: Damage) -> None:
        self._is_damaged = True
        self._on_damage(damage)

    def _fix_timestamps(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Correct the timestamps after corrupt data, which FFmpeg counts as a single frame.

        At a constant bit rate, the size of the corrupt data gives its duration.
        """
        bytes_per_tick = (self._stream.bit_rate or 0) / 8 * self._stream.time_base
        regular, shift = 0, 0
        irregular: list[Any] = []  # The packets since the last one of the expected size.
        for packet in packets:
            expected_size = bytes_per_tick * (packet.duration or 0)
            if expected_size and abs(packet.size - expected_size) <= 2:
                if (
                    irregular
                    and self._is_damaged
                    and regular >= _CBR_PACKETS
                    and not _has_tags(irregular)
                ):
                    lost = round(sum(x.size for x in irregular) / expected_size) - len(irregular)
                    shift += max(lost, 0) * packet.duration
                elif irregular:
                    regular = 0
                regular, irregular = regular + 1, []
            elif len(irregular) < _CBR_PACKETS:
                irregular.append(packet)
            else:
                regular = 0
            if shift and packet.pts is not None:
                packet.pts = packet.dts = packet.pts + shift
            yield packet

    def _decode(self, packets: Iterator[Any]) -> Iterator[Any]:
        """Decode packets. A stream may start mid-GOP, so errors before a keyframe are ignored."""
        keyframe, has_packets, has_frames, missing_frames = None, False, False, 0
        for packet in packets:
            has_packets |= packet.size > 0 and not packet.is_discard
            if keyframe is None and (packet.is_keyframe or not self._is_video):
                keyframe = packet
            # H.264 and H.265 decoders wait for a random access point. Others would output noise.
            if keyframe is None and self._codec not in _nal.CODECS:
                continue
            missing_frames += packet.size > 0 and not packet.is_discard
            try:
                if self._slices and packet.size:
                    self._slices.check(bytes(packet))
            except Damage as damage:
                self._report(Damage(f"{damage}{_at(packet)}"))
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                may_start_mid_frame = not self._is_video and has_discontinuities(self._container)
                if has_frames or not (may_start_mid_frame or _precedes(packet, keyframe)):
                    self._report(Damage(f"cannot be decoded{_at(packet)} ({error.strerror})"))
                continue
            missing_frames -= len(frames)
            for frame in frames:
                if not frame.is_corrupt:
                    has_frames = True
                    frame.pts = frame.dts if self._uses_dts else frame.best_effort_timestamp
                    yield frame
                elif has_frames or not _precedes(frame, keyframe):
                    self._report(Damage(f"has a damaged frame{_at(frame)}"))
        if has_packets and not has_frames and self._is_video:
            self._report(Damage("has no frame that can be decoded"))
        # Each AV1 packet shows one frame, and PyAV drops an error that directly follows a frame.
        if self._codec == "av1" and missing_frames > 0:
            self._report(Damage(f"has {missing_frames} frames that cannot be decoded"))

    def _check_contiguous(self, frames: Iterator[Any]) -> Iterator[Any]:
        """Detect the bad frames that FLAC's parser drops, from sample numbers and the total."""
        expected = None
        for frame in frames:
            if expected is not None and frame.pts != expected:
                self._report(Damage(f"is missing samples at {expected / frame.rate:.2f} s"))
            expected = None if frame.pts is None else frame.pts + frame.samples
            yield frame
        # An excerpt made by stream copy starts later, and keeps the original file's header.
        if not self._stream.start_time and (expected or 0) < (self._stream.duration or 0):
            self._report(Damage("is truncated: it has fewer samples than its header says"))

    def _packets(self, time: Fraction | None) -> Iterator[Any]:
        """Yield the packets, ending with an empty one that flushes the decoder."""
        with self._path.open("rb") as file:
            structure = None
            for packet in self._demux(time):
                if structure is None:
                    begin = 0 if time is None else packet.pos or 0
                    structure = ContainerCheck(file, self._container, self._stream, begin)
                is_last = not packet.size and packet.dts is None
                try:
                    structure.check_up_to(math.inf if is_last else packet.pos or 0)
                except Damage as damage:
                    self._report(damage)
                if packet.size or is_last:  # Theora uses an empty packet to repeat a frame.
                    yield packet
                # PyAV would continue with spurious streams from corrupt data, and fail.
                if is_last:
                    return

    def _demux(self, time: Fraction | None) -> Iterator[Any]:
        container, stream = self._container, self._stream
        packets = container.demux(stream)
        if time is not None and has_discontinuities(container):
            packets = _scan_to_keyframe(packets, int(time / stream.time_base))
        elif time is not None:
            container.seek(int(time / stream.time_base), stream=stream)
        try:
            yield from packets
        except av.InvalidDataError as error:
            self._report(Damage(f"cannot be read to its end ({error.strerror})"))
            last: Any = av.Packet()
            last.stream, last.time_base = stream, stream.time_base
            yield last


def _scan_to_keyframe(packets: Iterator[Any], ticks: int) -> Iterator[Any]:
    """Seek by linear scan to the last keyframe before `ticks`. Yield nothing at a clock reset.

    FFmpeg's own seek bisects such a file, and could land in a later part with the same timestamps.
    """
    gop: list[Any] = []
    for packet in packets:
        if packet.dts is not None and gop and packet.dts < (gop[-1].dts or 0):
            return
        if packet.is_keyframe and packet.pts is not None and packet.pts <= ticks:
            gop.clear()
        gop.append(packet)
        if not packet.size or (packet.dts is not None and packet.dts >= ticks):
            break
    yield from gop
    yield from packets


def _has_tags(packets: list[Any]) -> bool:
    """Detect ID3 tags, which lie between concatenated files and have no duration."""
    return any(tag in bytes(packet) for packet in packets for tag in (b"ID3", b"TAG"))


def _precedes(item: Any, keyframe: Any) -> bool:
    """Return whether a packet or a frame is presented before the first keyframe."""
    return keyframe is None or (None not in (item.pts, keyframe.pts) and item.pts < keyframe.pts)


def _at(item: Any) -> str:
    time = presentation_time(item)
    return "" if time is None else f" at {float(time):.2f} s"
