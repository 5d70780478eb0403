"""Detects corruption in H.264 and H.265 NAL units that FFmpeg decodes without reporting it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from polytape_media._integrity import Damage

_ZEROS = bytes(8)
# The offset of lengthSizeMinusOne in the decoder configuration record of MP4 and Matroska.
_LENGTH_SIZE_AT = {"h264": 4, "hevc": 21}
CODECS = tuple(_LENGTH_SIZE_AT)
_SLICE, _IDR, _SPS, _PPS = 1, 5, 7, 8
_PROFILES_WITH_CHROMA = (44, 83, 86, 100, 110, 118, 122, 128, 134, 135, 138, 139, 244)


class SliceCheck:
    """Checks one stream's packets, in decoding order."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        self._is_h264, self._length_size = codec == "h264", 0
        self._numbers = _FrameNumbers()
        units = extradata.split(b"\0\0\1")
        if extradata.startswith(b"\1") and len(extradata) > _LENGTH_SIZE_AT[codec]:
            self._length_size = (extradata[_LENGTH_SIZE_AT[codec]] & 3) + 1
            units = list(_parameter_sets(extradata)) if self._is_h264 else []
        for unit in filter(None, units) if self._is_h264 else ():
            self._numbers.follows(unit)

    def check(self, packet: bytes) -> None:
        # Some muxers leave Annex B start codes in place of the length prefixes.
        size = 0 if packet.startswith(b"\0\0\0\1") else self._length_size
        for unit in filter(
            None, _length_prefixed(packet, size) if size else packet.split(b"\0\0\1")
        ):
            is_slice = unit[0] & 0x1F in (_SLICE, _IDR) if self._is_h264 else unit[0] >> 1 < 32
            # Emulation prevention keeps a run of zeros out of a NAL unit, except as padding.
            if is_slice and _ZEROS in unit.rstrip(b"\0"):
                raise Damage("has a damaged frame")
            if self._is_h264 and not self._numbers.follows(unit):
                raise Damage("is missing a reference for the frame")


def _length_prefixed(data: bytes, size: int) -> Iterator[bytes]:
    position = 0
    while position + size < len(data):
        start = position + size
        position = start + int.from_bytes(data[position:start])
        # Otherwise a first keyframe lost in this way would look like a stream that starts later.
        if position > len(data) or position == size:
            raise Damage("has a damaged frame")
        yield data[start:position]


def _parameter_sets(record: bytes) -> Iterator[bytes]:
    """Yield the SPS and then the PPS units of an avcC record."""
    position = 5
    for mask in (0x1F, 0xFF):
        count, position = int.from_bytes(record[position : position + 1]) & mask, position + 1
        for _ in range(count):
            start = position + 2
            position = start + int.from_bytes(record[position:start])
            yield record[start:position]


class _BitReader:
    """A bit reader for the first `count` bytes of a NAL unit. Reading more raises ValueError."""

    def __init__(self, unit: bytes, count: int) -> None:
        data = unit[1:count].replace(b"\0\0\3", b"\0\0")
        self._value, self._left = int.from_bytes(data), 8 * len(data)

    def read(self, count: int) -> int:
        self._left -= count
        found, self._value = divmod(self._value, 1 << self._left)
        return found

    def read_golomb(self) -> int:
        return self.read(2 * (self._left - self._value.bit_length()) + 1) - 1


class _Sps(NamedTuple):
    number_bits: int
    allows_gaps: bool
    has_colour_planes: bool


class _FrameNumbers:
    """Tracks H.264's `frame_num`, in which a gap means a lost reference frame at any frame rate."""

    def __init__(self) -> None:
        self._sequences: dict[int, _Sps] = {}
        self._sequence_ids: dict[int, int] = {}
        self._last: int | None = None
        self._last_is_intra = False

    def follows(self, unit: bytes) -> bool:
        """Return False if a unit follows a gap. Leave unparsable units to the decoder."""
        kind = unit[0] & 0x1F
        with suppress(KeyError, ValueError):
            if kind == _SPS:
                id, sequence = _parse_sps(_BitReader(unit, len(unit)))
                self._sequences[id] = sequence
            elif kind == _PPS:
                bits = _BitReader(unit, 16)
                id = bits.read_golomb()
                self._sequence_ids[id] = bits.read_golomb()
            elif kind in (_SLICE, _IDR):
                return self._slice_follows(_BitReader(unit, 32), is_reference=unit[0] >> 5 > 0)
        return True

    def _slice_follows(self, bits: _BitReader, *, is_reference: bool) -> bool:
        bits.read_golomb()  # first_mb_in_slice
        is_intra = bits.read_golomb() % 5 in (2, 4)
        sequence = self._sequences[self._sequence_ids[bits.read_golomb()]]
        bits.read(2 if sequence.has_colour_planes else 0)
        number, last = bits.read(sequence.number_bits), self._last
        # An intra frame has no references, and may have reset the counter.
        may_jump = is_intra or sequence.allows_gaps or (self._last_is_intra and number == 1)
        follows = last is None or may_jump or (number - last) % (1 << sequence.number_bits) <= 1
        if is_reference:
            self._last, self._last_is_intra = number, is_intra
        return follows


def _parse_sps(bits: _BitReader) -> tuple[int, _Sps]:
    """Parse a sequence parameter set and its ID, following section 7.3.2.1.1 of H.264."""
    profile, id, has_colour_planes = bits.read(24) >> 16, bits.read_golomb(), False
    if profile in _PROFILES_WITH_CHROMA:
        is_444 = bits.read_golomb() == 3
        has_colour_planes = is_444 and bits.read(1) == 1
        bits.read_golomb(), bits.read_golomb(), bits.read(1)  # The bit depths, and lossless coding.
        if bits.read(1):
            for index in range(12 if is_444 else 8):
                if bits.read(1):
                    _skip_scaling_list(bits, 16 if index < 6 else 64)
    number_bits, order_type = bits.read_golomb() + 4, bits.read_golomb()
    if order_type == 0:
        bits.read_golomb()
    elif order_type == 1:
        bits.read(1), bits.read_golomb(), bits.read_golomb()
        for _ in range(bits.read_golomb()):
            bits.read_golomb()
    bits.read_golomb()  # max_num_ref_frames
    return id, _Sps(number_bits, bits.read(1) == 1, has_colour_planes)


def _skip_scaling_list(bits: _BitReader, size: int) -> None:
    scale = 8
    for _ in range(size):
        code = bits.read_golomb()
        scale = (scale + ((code + 1) // 2 if code % 2 else -code // 2)) % 256
        if scale == 0:
            return
