"""Conversion between `Frame` and PyAV's video frames."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import av
import numpy as np

import polytape as pt
from polytape_media._errors import MediaError
from polytape_media._frame import Frame
from polytape_media._geometry import Orientation, orientation_of
from polytape_media._planes import YUV, Plane

NAMES = {
    "rgba32": "rgba",
    "bgra32": "bgra",
    "gray8": "gray",
    **{n: n for n in (*YUV, "rgb24", "bgr24")},
}
_FORMATS = {av_format: format_name for format_name, av_format in NAMES.items()} | {
    "yuvj420p": "yuv420p"
}
# The code points of ITU-T H.273, which FFmpeg uses. It treats an untagged frame as BT.601.
MATRIX_CODES = {"bt709": 1, "fcc": 4, "bt601": 6, "smpte240m": 7, "bt2020": 9}
_MATRICES = {code: name for name, code in MATRIX_CODES.items()} | dict.fromkeys(
    (0, 2, 3, 5), "bt601"
)
RANGE_CODES = {"limited": 1, "full": 2}
_RANGES = {code: name for name, code in RANGE_CODES.items()}
_AS_STORED = Orientation()


def is_yuv(format: Any) -> bool:
    return not (format.is_rgb or format.has_palette) and len(format.components) > 2


def from_av(frame: Any, aspect: Fraction, orientation: Orientation = _AS_STORED) -> Frame:
    """Convert a frame. `aspect` is before rotation, and `orientation` is a fallback."""
    if not isinstance(frame, av.VideoFrame):
        raise pt.DTypeError(f"from_av takes an av.VideoFrame, not {type(frame).__name__}")
    av_format, matrix, range = frame.format, "bt709", "full"
    if is_yuv(av_format):
        if frame.colorspace not in _MATRICES:
            raise MediaError(
                f"the colour matrix {frame.colorspace} of ITU-T H.273 is not supported"
            )
        matrix, range = (
            _MATRICES[frame.colorspace],
            "full" if "yuvj" in av_format.name else "limited",
        )
    range = _RANGES.get(frame.color_range, range)
    time = None if frame.pts is None or not frame.time_base else frame.pts * frame.time_base
    tags: dict[str, Any] = {"primaries": frame.color_primaries, "transfer": frame.color_trc}
    orientation = orientation_of(frame) or orientation
    if orientation != _AS_STORED and is_yuv(av_format) and (frame.width % 2 or frame.height % 2):
        # Flipping an odd size would move pixels into different chroma blocks.
        frame = reformat_on_host(frame, "rgba", matrix, range)
    elif av_format.name not in _FORMATS or any(plane.line_size < 0 for plane in frame.planes):
        frame = reformat_on_host(frame, _closest_format(av_format), matrix, range)
    planes = [Plane(np.frombuffer(plane, np.uint8), plane.line_size) for plane in frame.planes]
    format, size = _FORMATS[frame.format.name], (frame.width, frame.height)
    if orientation != _AS_STORED:
        planes = [Plane(orientation.apply(x)) for x in Frame(format, *size, planes)._host_planes()]
        if orientation.transpose:
            size, aspect = (frame.height, frame.width), 1 / aspect
    return Frame(format, *size, planes, matrix, range, time=time, pixel_aspect=aspect, **tags)


def _closest_format(format: Any) -> str:
    """Return a supported format to convert to, which preserves the chroma and alpha."""
    is_opaque = not any(component.is_alpha for component in format.components)
    if is_yuv(format) and is_opaque and format.chroma_width(4) == format.chroma_height(4) == 2:
        return "nv12" if format.name in ("yuv420p", "yuvj420p") else "yuv420p"
    return "bgra" if format.name == "rgba" else "rgba"


def reformat_on_host(frame: Any, format: str, matrix: str, range: str) -> Any:
    """Convert with FFmpeg on the host. `matrix` and `range` describe the side that is not RGB."""
    space = "itu601" if matrix == "bt601" else MATRIX_CODES[matrix]
    sides = (x.is_rgb or x.has_palette for x in (frame.format, av.VideoFormat(format)))
    source, target = (RANGE_CODES["full" if is_rgb else range] for is_rgb in sides)
    spaces = {"src_colorspace": space, "dst_colorspace": space}
    return frame.reformat(format=format, src_color_range=source, dst_color_range=target, **spaces)


def to_av(frame: Frame) -> Any:
    av_frame = av.VideoFrame(frame.width, frame.height, NAMES[frame.format])
    for plane, rows in zip(av_frame.planes, frame._host_planes(), strict=True):
        target = np.frombuffer(plane, np.uint8).reshape(-1, plane.line_size)  # type: ignore[call-overload]
        target[: len(rows), : rows[0].size] = rows.reshape(len(rows), -1)
    is_rgb = frame.format not in (*YUV, "gray8")
    av_frame.colorspace = 0 if is_rgb else MATRIX_CODES[frame.matrix]
    av_frame.color_range = RANGE_CODES["full" if is_rgb else frame.range]
    av_frame.color_primaries, av_frame.color_trc = frame.primaries, frame.transfer
    if frame.time is not None:
        time = Fraction(frame.time).limit_denominator(1 << 30)
        av_frame.pts, av_frame.time_base = time.numerator, Fraction(1, time.denominator)
    return av_frame
