"""Verifies a container's structure and checksums.

FFmpeg's demuxers silently skip what they cannot parse, and treat a truncated file as complete.
Timestamps cannot reveal lost frames, because a variable frame rate has gaps too. The framing is
therefore checked here, as the demuxer advances.

Each check is a generator. It receives the position of the first packet after a seek, or else 0. It
yields the position of each unit before examining it, and raises `Damage` at a bad one.
"""

from __future__ import annotations

import math
import os
import re
import struct
import uuid
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

_BLOCK = 1 << 20


class Damage(Exception):
    """Corruption in a file. The message is a predicate that follows the file's name."""


class ContainerCheck:
    """Checks one open file incrementally."""

    def __init__(self, file: BinaryIO, container: Any, stream: Any, begin: int) -> None:
        check = _CHECKS.get(container.format.name.partition(",")[0])
        self._units = check(_Bytes(file), stream, begin) if check else iter(())
        self._position: float = -1

    def check_up_to(self, position: float) -> None:
        """Examine the units that begin at or before a byte position."""
        while self._position <= position:
            self._position = next(self._units, math.inf)
            if self._position == math.inf:
                return


class _Bytes:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.size = file, file.seek(0, os.SEEK_END)

    def peek(self, position: int, count: int) -> bytes:
        self._file.seek(position)
        return self._file.read(count)

    def read(self, position: int, count: int) -> bytes:
        self.require(position + count)
        return self.peek(position, count)

    def require(self, end: int) -> None:
        if end > self.size:
            raise Damage(f"is truncated: it has {self.size} bytes, but needs at least {end}")


def _expect(condition: object, unit: str, position: int) -> None:
    if not condition:
        raise Damage(f"has a damaged {unit} at byte {position}")


def _is_fourcc(name: bytes) -> bool:
    return name.isascii() and name.decode().isprintable()


def _mp4(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Check the boxes. The index locates every sample, unless a whole fragment is lost."""
    position, previous, is_fragmented = 0, b"", False
    while position + 8 <= data.size:
        yield position
        header = data.peek(position, 16)
        size, name = int.from_bytes(header[:4]), header[4:8]
        if not _is_fourcc(name):
            _expect(not is_fragmented, "fragment", position)
            break  # Phones append proprietary data.
        size = int.from_bytes(header[8:]) if size == 1 else size or data.size - position
        is_fragmented |= name == b"moof"
        if is_fragmented:
            _expect(size >= 8 and (name != b"mdat" or previous != b"mdat"), "fragment", position)
        if name in (b"moov", b"moof"):
            data.require(position + size)
        if name == b"moof":
            _check_boxes(data, position + 8, position + size)
        position, previous = position + max(size, 8), name
    yield data.size
    if is_fragmented and previous in (b"moof", b"mdat"):
        data.require(position + (previous == b"moof"))
    data.require(max((x.pos + x.size for x in stream.index_entries), default=0))


def _check_boxes(data: _Bytes, position: int, end: int) -> None:
    while position < end:
        header = data.read(position, 8)
        size = int.from_bytes(header[:4])
        _expect(_is_fourcc(header[4:]) and 8 <= size <= end - position, "fragment", position)
        if header[4:] == b"traf":
            _check_boxes(data, position + 8, position + size)
        position += size


def _avi(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Walk the chunks, descending into lists. A null frame is a chunk too."""
    position, end = max(begin - 8, 0), _riff_end(data, 0)
    while position < min(end or data.size, data.size) or data.peek(position, 4) == b"RIFF":
        yield position
        header = data.read(position, 8)
        name, size = header[:4], int.from_bytes(header[4:], "little")
        _expect(_is_fourcc(name), "chunk", position)
        if name == b"RIFF":
            end = _riff_end(data, position)
        if name == b"RIFF" or (
            name == b"LIST" and data.read(position + 8, 4) in (b"movi", b"rec ")
        ):
            position += 12
        else:
            data.require(position + 8 + size)
            position += 8 + size + size % 2
    yield data.size
    data.require(end or 0)


def _riff_end(data: _Bytes, position: int) -> int | None:
    """Return a chunk's end, or None for the placeholder size that writing to a pipe leaves."""
    size = int.from_bytes(data.read(position + 4, 4), "little")
    is_near_2_gib = 0x7FFFE000 <= size <= 0x80000000
    is_placeholder = size == 0 or is_near_2_gib or size >= 0xFFFFF000
    return None if is_placeholder else position + 8 + size


def _wav(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    yield data.size
    if data.peek(0, 4) in (b"RF64", b"BW64"):
        data.require(int.from_bytes(data.read(20, 8), "little", signed=True))
    position = 12
    while data.peek(0, 4) == b"RIFF" and (end := _riff_end(data, position)):
        if data.peek(position, 4) == b"data":
            data.require(end)
            return
        position = end + end % 2


_SEGMENT, _CLUSTER, _BLOCK_GROUP, _CRC = 0x18538067, 0x1F43B675, 0xA0, 0xBF
_SIMPLE_BLOCK = 0xA3
# The others are Timestamp, SilentTracks, Position, PrevSize, EncryptedBlock and Void.
_IN_CLUSTER = (0xE7, 0x5854, 0xA7, 0xAB, _SIMPLE_BLOCK, _BLOCK_GROUP, 0xAF, 0xEC, _CRC)


def _matroska(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Descend into segments and clusters, because a live recording does not give their sizes."""
    position, end, cluster_end = 0, None, 0
    while position < (end or data.size):
        yield position
        id, start, stop = _element(data, position)
        if id == _SEGMENT:
            position, end = start, stop
        elif id == _CLUSTER and (stop is None or stop > begin):
            position, cluster_end = start, stop or 0
        elif stop is None:
            _expect(False, "element", position)
        else:
            if position < cluster_end:
                _expect(id in _IN_CLUSTER and stop <= cluster_end, "cluster", position)
                # A truncated cluster fails at its first missing block instead.
                if id == _CRC and cluster_end <= data.size:
                    stored = int.from_bytes(data.read(start, 4), "little")
                    _expect(_crc32(data, stop, cluster_end) == stored, "cluster", position)
            if id == _SIMPLE_BLOCK:  # A block starts with its track number.
                _expect(data.read(start, 1) != b"\0", "block", position)
            data.require(stop)
            if id == _BLOCK_GROUP:
                _check_group(data, start, stop)
            position = stop


def _check_group(data: _Bytes, position: int, end: int) -> None:
    while position < end:
        stop = _element(data, position)[2]
        _expect(stop is not None and stop <= end, "block", position)
        position = stop or end


def _element(data: _Bytes, position: int) -> tuple[int, int, int | None]:
    """Return an EBML element's ID and its content's start and end, which may be unknown."""
    id_length = 9 - data.read(position, 1)[0].bit_length()
    _expect(id_length <= 4, "element", position)
    size_length = 9 - data.read(position + id_length, 1)[0].bit_length()
    _expect(size_length <= 8, "element", position)
    header, unknown = data.read(position, id_length + size_length), (1 << 7 * size_length) - 1
    start, size = position + len(header), int.from_bytes(header[id_length:]) & unknown
    return int.from_bytes(header[:id_length]), start, None if size == unknown else start + size


def _crc32(data: _Bytes, start: int, stop: int) -> int:
    crc = 0
    for position in range(start, stop, _BLOCK):
        crc = zlib.crc32(data.read(position, min(_BLOCK, stop - position)), crc)
    return crc


_TS_PACKET, _TS_SYNC = 188, 0x47


def _mpegts(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Check each packet's sync byte and its stream's continuity counter."""
    head = data.peek(0, 8192)
    # Blu-ray and DVB add bytes to each packet, and a capture can begin inside one.
    grids = ((start, step) for start in range(204) for step in (_TS_PACKET, 192, 204))
    grid = next(((a, b) for a, b in grids if set(head[a::b][:8]) == {_TS_SYNC}), None)
    if grid is None:
        raise Damage("has damaged packets at its start")
    first, step = grid
    last = None
    for position in range(first + max(begin - first, 0) // step * step, data.size, step):
        yield position
        packet = data.read(position, _TS_PACKET)
        _expect(packet[0] == _TS_SYNC, "packet", position)
        if int.from_bytes(packet[1:3]) & 0x1FFF != stream.id:
            continue
        _expect(not packet[1] & 0x80 and packet[3] & 0x30, "packet", position)
        counter, flags = packet[3] & 15, packet[5] if packet[3] & 0x20 and packet[4] else 0
        # The counter may restart at a flagged discontinuity, or at a random access point where
        # files were concatenated.
        restarts = flags & 0x80 or (flags & 0x40 and counter == 0)
        if last is not None and not restarts and (counter - last) % 16 > 1:
            raise Damage(f"has lost packets before byte {position}")
        last = counter


_REVERSED_BITS = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _ogg(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Check each page's CRC and sequence number."""
    position, numbers = begin, dict[bytes, int]()
    while position < data.size and data.peek(position, 3) != b"TAG":  # An ID3v1 tag ends it.
        yield position
        header = data.read(position, 27)
        _expect(header[:4] == b"OggS", "page", position)
        lengths = data.read(position + 27, header[26])
        body = data.read(position + 27 + len(lengths), sum(lengths))
        page = header[:22] + bytes(4) + header[26:] + lengths + body
        # Ogg's CRC is zlib's with the bits in the other order, and with no inversions.
        crc = zlib.crc32(page.translate(_REVERSED_BITS), 0xFFFFFFFF) ^ 0xFFFFFFFF
        stored = int.from_bytes(header[22:26].translate(_REVERSED_BITS))
        _expect(crc == stored, "page", position)
        serial, number = header[14:18], int.from_bytes(header[18:22], "little")
        if numbers.pop(serial, number) != number:
            raise Damage(f"has lost pages before byte {position}")
        # A recorded broadcast may jump from the headers, at granule 0, to any page.
        if any(header[6:14]) and not header[5] & 4:
            numbers[serial] = number + 1
        position += len(page)


def _flv(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    position = begin or int.from_bytes(data.read(5, 4)) + 4
    while position < data.size:
        yield position
        header = data.read(position, 11)
        _expect(header[0] & 0x1F in (8, 9, 15, 18), "tag", position)
        position += len(header) + int.from_bytes(header[1:4]) + 4
        data.require(position - 4)


_ID3V1 = 128
# Bit rates in kbit/s for MPEG-1 layer 2, MPEG-1 layer 3, and both layers of MPEG-2.
_MP2_RATES = (0, 32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 0)
_MP3_RATES = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_LOW_RATES = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)


def _mp3(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Check that the frames are contiguous. Tags or padding may come before and after them."""
    position, declared_size = begin, 0
    if not begin:
        while (tag := data.peek(position, 10)).startswith(b"ID3"):
            position += 10 + sum(byte << 7 * i for i, byte in enumerate(reversed(tag[6:])))
        # A Xing header, in the first frame, may give the count of frames and then of bytes.
        found = re.search(
            rb"(?:Xing|Info)\0\0\0[\3\7\13\17].{4}(.{4})", data.peek(position, 56), re.S
        )
        declared_size = int.from_bytes(found[1]) if found else 0
    first = position
    while size := _mp3_frame_size(data.peek(position, 4)):
        yield position
        position += size
        data.require(position)
    yield position
    # The decoder rejects other bytes between frames, but skips zeros.
    if position > first and data.peek(position, 1) == b"\0":
        rest = data.peek(position, _BLOCK).lstrip(b"\0")
        _expect(
            not rest or rest.startswith((b"TAG", b"APETAG", b"LYRICS", b"ID3")), "frame", position
        )
    yield data.size
    data.require(
        declared_size - _ID3V1
    )  # Some encoders count that tag, which may have been removed.


def _mp3_frame_size(header: bytes) -> int:
    """Return the size of a layer 2 or 3 frame, or 0 for a free-format or invalid header."""
    bits = int.from_bytes(header)
    version, layer, clock = bits >> 19 & 3, 4 - (bits >> 17 & 3), bits >> 10 & 3
    if bits >> 21 != 0x7FF or version == 1 or layer not in (2, 3) or clock == 3:
        return 0
    rates = _LOW_RATES if version != 3 else _MP2_RATES if layer == 2 else _MP3_RATES
    samples = 576 if version != 3 and layer == 3 else 1152
    rate = (44100, 48000, 32000)[clock] // {3: 1, 2: 2, 0: 4}[version]
    size = samples * 125 * rates[bits >> 12 & 15] // rate
    return size and size + (bits >> 9 & 1)


def _gif(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    position = 13 + _palette_size(data.read(10, 1)[0])
    # Some encoders leave out the trailer.
    while (kind := data.peek(position, 1)) not in (b";", b""):
        yield position
        _expect(kind in b",!", "block", position)
        position += 2 if kind == b"!" else 11 + _palette_size(data.read(position + 9, 1)[0])
        while size := data.read(position, 1)[0]:
            position += 1 + size
        position += 1


def _palette_size(flags: int) -> int:
    return 3 << (flags & 7) + 1 if flags & 0x80 else 0


_ASF_FILE_PROPERTIES = uuid.UUID("8CABDCA1-A947-11CF-8EE4-00C00C205365").bytes_le


def _asf(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Check that each fixed-size packet starts with flags that are not all zero."""
    header = data.read(0, int.from_bytes(data.read(16, 8), "little"))
    properties = header.partition(_ASF_FILE_PROPERTIES)[2]
    count, flags, size = struct.unpack_from("<Q24xII", properties, 40)
    first = len(header) + 50
    is_broadcast = flags & 1  # A broadcast has no packet count.
    for position in range(begin or first, first + (0 if is_broadcast else count * size), size or 1):
        yield position
        _expect(any(data.read(position, size)[:5]), "packet", position)


def _y4m(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    """Detect an incomplete last frame, which FFmpeg drops. It checks the headers itself."""
    yield data.size
    head = data.peek(0, 4096)
    first = head.index(b"\n") + 1
    planes = stream.codec_context.format.components
    size = sum(x.width * x.height * -(-x.bits // 8) for x in planes) + len(b"FRAME\n")
    # Otherwise frame headers may have parameters of any length.
    if head.startswith(b"FRAME\n", first):
        data.require(data.size + (first - data.size) % size)


def _aiff(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    yield data.size
    data.require(int.from_bytes(data.read(4, 4)))


def _au(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    yield data.size
    data.require(sum(struct.unpack(">ii", data.read(4, 8))))  # An unknown size is -1.


def _w64(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    yield data.size
    data.require(int.from_bytes(data.read(16, 8), "little", signed=True))


def _caf(data: _Bytes, stream: Any, begin: int) -> Iterator[int]:
    yield data.size
    position, name = 8, b""
    while name != b"data":
        name, size = struct.unpack(">4sq", data.read(position, 12))
        position += 12 + max(size, 0)
    data.require(position)


_CHECKS: dict[str, Callable[[_Bytes, Any, int], Iterator[int]]] = {
    "aiff": _aiff,
    "asf": _asf,
    "au": _au,
    "avi": _avi,
    "caf": _caf,
    "flv": _flv,
    "gif": _gif,
    "matroska": _matroska,
    "mov": _mp4,
    "mp3": _mp3,
    "mpegts": _mpegts,
    "ogg": _ogg,
    "w64": _w64,
    "wav": _wav,
    "yuv4mpegpipe": _y4m,
}
