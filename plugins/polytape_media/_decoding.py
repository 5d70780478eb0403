"""Demuxes and decodes one stream, and notices the damage that FFmpeg skips or conceals."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from polytape_media import _nal
from polytape_media._integrity import Damage, Structure

_UNTIMED_FORMATS = ("ac3", "eac3", "mp3")  # They store no times, and mostly have one bit rate.
_STEADY = 8  # So many packets of one size in a row show a constant bit rate.


def time_of(frame: Any) -> Fraction | None:
    """In seconds, for a frame that a `Decoder` gave."""
    if frame.pts is None or not frame.time_base:
        return None
    return Fraction(frame.pts * frame.time_base.numerator, frame.time_base.denominator)


def has_clock_changes(container: Any) -> bool:
    """Whether times may jump or begin again, as they do in broadcasts and in joined files."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class Decoder:
    """One pass over a stream. `report` is told of any damage, which is skipped if it returns."""

    def __init__(
        self, path: Path, container: Any, stream: Any, report: Callable[[Damage], None]
    ) -> None:
        self._path, self._container, self._stream = path, container, stream
        self._on_damage, self._is_damaged = report, False
        context = stream.codec_context
        self._codec, self._is_video = context.codec.canonical_name, stream.type == "video"
        # AVI stores only decoding times, and FFmpeg's guess at the others depends on its start.
        self._uses_dts = container.format.name == "avi" and self._is_video
        self._slices = None
        if self._codec in _nal.CODECS:
            self._slices = _nal.Slices(self._codec, context.extradata or b"")
        context.thread_type = "SLICE"  # Threads for whole frames would swallow errors.
        if self._codec == "h264":
            # It flags the frames that it has concealed, but only with one thread. With "explode",
            # it would also fail on a healthy stream that is entered at an open GOP.
            context.thread_count = 1
        else:
            context.options = {"err_detect": "crccheck+explode", "flags": "+output_corrupt"}

    def frames(self, time: Fraction | None = None) -> Iterator[Any]:
        """From the beginning, or from about `time`."""
        packets = self._packets(time)
        if self._container.format.name in _UNTIMED_FORMATS:
            packets = self._retimed(packets)
        frames = self._decoded(packets)
        return self._contiguous(frames) if self._container.format.name == "flac" else frames

    def _report(self, damage: Damage) -> None:
        self._is_damaged = True
        self._on_damage(damage)

    def _retimed(self, packets: Iterator[Any]) -> Iterator[Any]:
        """FFmpeg counts damage as one frame. At a constant bit rate, its size gives its time."""
        bytes_per_tick = (self._stream.bit_rate or 0) / 8 * self._stream.time_base
        steady, shift = 0, 0
        odd: list[Any] = []  # The packets since the last one of the usual size.
        for packet in packets:
            usual = bytes_per_tick * (packet.duration or 0)
            if usual and abs(packet.size - usual) <= 2:
                if odd and self._is_damaged and steady >= _STEADY and not _has_tags(odd):
                    lost = round(sum(x.size for x in odd) / usual) - len(odd)
                    shift += max(lost, 0) * packet.duration
                elif odd:
                    steady = 0
                steady, odd = steady + 1, []
            elif len(odd) < _STEADY:
                odd.append(packet)
            else:
                steady = 0
            if shift and packet.pts is not None:
                packet.pts = packet.dts = packet.pts + shift
            yield packet

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        """A stream may be cut anywhere, so what needs frames from before its start is no damage."""
        key, has_packets, has_frames, owed = None, False, False, 0
        for packet in packets:
            has_packets |= packet.size > 0 and not packet.is_discard
            if key is None and (packet.is_keyframe or not self._is_video):
                key = packet
            # H.264 and H.265 wait for a point of entry by themselves. Others would show noise.
            if key is None and self._codec not in _nal.CODECS:
                continue
            owed += packet.size > 0 and not packet.is_discard
            try:
                if self._slices and packet.size:
                    self._slices.check(bytes(packet))
            except Damage as damage:
                self._report(Damage(f"{damage}{_at(packet)}"))
            try:
                frames = packet.decode()
            except av.FFmpegError as error:
                is_cut = not self._is_video and has_clock_changes(self._container)
                if has_frames or not (is_cut or _precedes(packet, key)):
                    self._report(Damage(f"cannot be decoded{_at(packet)} ({error.strerror})"))
                continue
            owed -= len(frames)
            for frame in frames:
                if not frame.is_corrupt:
                    has_frames = True
                    frame.pts = frame.dts if self._uses_dts else frame.best_effort_timestamp
                    yield frame
                elif has_frames or not _precedes(frame, key):
                    self._report(Damage(f"has a damaged frame{_at(frame)}"))
        if has_packets and not has_frames and self._is_video:
            self._report(Damage("has no frame that can be decoded"))
        # Each AV1 packet shows one frame. PyAV drops an error that comes just after a frame.
        if self._codec == "av1" and owed > 0:
            self._report(Damage(f"has {owed} frames that cannot be decoded"))

    def _contiguous(self, frames: Iterator[Any]) -> Iterator[Any]:
        """FLAC's parser drops bad frames, but frames are numbered and the header has their sum."""
        following = None
        for frame in frames:
            if following is not None and frame.pts != following:
                self._report(Damage(f"lacks samples at {following / frame.rate:.2f} s"))
            following = None if frame.pts is None else frame.pts + frame.samples
            yield frame
        # A part that was copied out of a file begins later, and keeps the header of the whole.
        if not self._stream.start_time and (following or 0) < (self._stream.duration or 0):
            self._report(Damage("is cut short: it has fewer samples than its header says"))

    def _packets(self, time: Fraction | None) -> Iterator[Any]:
        """The last is empty, and flushes the decoder."""
        with self._path.open("rb") as file:
            structure = None
            for packet in self._demuxed(time):
                if structure is None:
                    begin = 0 if time is None else packet.pos or 0
                    structure = Structure(file, self._container, self._stream, begin)
                is_last = not packet.size and packet.dts is None
                try:
                    structure.check_up_to(math.inf if is_last else packet.pos or 0)
                except Damage as damage:
                    self._report(damage)
                if packet.size or is_last:  # Theora repeats a frame by an empty packet.
                    yield packet
                if is_last:  # PyAV would go on to streams that damage has made up, and fail.
                    return

    def _demuxed(self, time: Fraction | None) -> Iterator[Any]:
        container, stream = self._container, self._stream
        packets = container.demux(stream)
        if time is not None and has_clock_changes(container):
            packets = _scanned(packets, int(time / stream.time_base))
        elif time is not None:
            container.seek(int(time / stream.time_base), stream=stream)
        try:
            yield from packets
        except av.InvalidDataError as error:
            self._report(Damage(f"cannot be read to its end ({error.strerror})"))
            last: Any = av.Packet()
            last.stream, last.time_base = stream, stream.time_base
            yield last


def _scanned(packets: Iterator[Any], ticks: int) -> Iterator[Any]:
    """From the last key frame before a time on, or nothing if the clock goes back before that.

    FFmpeg's seek bisects such a file, and could end up in a later part with the same times.
    """
    group: list[Any] = []
    for packet in packets:
        if packet.dts is not None and group and packet.dts < (group[-1].dts or 0):
            return
        if packet.is_keyframe and packet.pts is not None and packet.pts <= ticks:
            group.clear()
        group.append(packet)
        if not packet.size or (packet.dts is not None and packet.dts >= ticks):
            break
    yield from group
    yield from packets


def _has_tags(packets: list[Any]) -> bool:
    """Tags lie between files that were joined, and take no time."""
    return any(tag in bytes(packet) for packet in packets for tag in (b"ID3", b"TAG"))


def _precedes(item: Any, key: Any) -> bool:
    """Whether a packet or a frame is shown before the first key frame."""
    return key is None or (None not in (item.pts, key.pts) and item.pts < key.pts)


def _at(item: Any) -> str:
    time = time_of(item)
    return "" if time is None else f" at {float(time):.2f} s"
