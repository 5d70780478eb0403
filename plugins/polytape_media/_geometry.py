"""Display matrices and pixel aspect ratios, which say how stored pixels are displayed."""

from __future__ import annotations

import io
import math
from fractions import Fraction
from typing import Any, NamedTuple

import av
import numpy as np

from polytape_media._errors import MediaError

_ANGLE_TOLERANCE = math.tan(math.radians(1))
_ASPECT_TOLERANCE = 1 / 400  # Some codecs round the ratio to a fraction of 8-bit integers.


class Orientation(NamedTuple):
    """One of the eight rotations and reflections, as a transpose followed by flips."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    def apply(self, plane: np.ndarray) -> np.ndarray:
        """Return an upright copy of a plane of shape (rows, columns, channels)."""
        plane = plane.swapaxes(0, 1) if self.transpose else plane
        axes = [axis for axis, flip in enumerate((self.flip_rows, self.flip_columns)) if flip]
        return np.ascontiguousarray(np.flip(plane, tuple(axes)))


def orientation_of(frame: Any) -> Orientation | None:
    """Return the orientation in a PyAV frame's display matrix, or None if it has none."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    # The stored pixel (x, y) is shown at (a x + c y, b x + d y), as in ISO/IEC 14496-12.
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    straight, across = abs(a) + abs(d), abs(b) + abs(c)
    if across <= straight * _ANGLE_TOLERANCE:
        return Orientation(False, d < 0, a < 0)
    if straight <= across * _ANGLE_TOLERANCE:
        return Orientation(True, b < 0, c < 0)
    raise MediaError(
        f"the video is shown rotated by {frame.rotation} degrees, and only multiples of 90 can be "
        "applied: re-encode it with ffmpeg, which applies any angle"
    )


def stores_aspect(format: str, encoder: Any, aspect: Fraction) -> bool:
    """Return whether a container format and an unopened encoder can store a pixel aspect.

    The answer depends on both, and for MPEG-2 also on the size, so one frame is written and read
    back.
    """
    file = io.BytesIO()
    try:
        with av.open(file, "w", format) as container:
            stream: Any = container.add_stream(encoder.name, encoder.framerate)
            for name in ("width", "height", "pix_fmt", "color_range"):
                setattr(stream.codec_context, name, getattr(encoder, name))
            stream.codec_context.sample_aspect_ratio = aspect
            blank = av.VideoFrame.from_ndarray(np.zeros((2, 2, 3), np.uint8))
            container.mux(stream.encode(blank) + stream.encode(None))
        file.seek(0)
        with av.open(file, "r") as written:
            found = [sample_aspect(x.sample_aspect_ratio) for x in written.streams.video]
    except av.FFmpegError:
        return False
    return any(abs(x / aspect - 1) <= _ASPECT_TOLERANCE for x in found)


def sample_aspect(ratio: Any) -> Fraction:
    """Convert PyAV's sample aspect ratio. An unknown ratio means square pixels."""
    return Fraction(ratio.numerator, ratio.denominator) if ratio else Fraction(1)


def square_size(width: int, height: int, aspect: Fraction) -> tuple[int, int]:
    """Return the size with square pixels. One side grows to an even length, losing no detail."""
    if aspect > 1:
        return 2 * round(width * aspect / 2), height
    return width, 2 * round(height / aspect / 2)
