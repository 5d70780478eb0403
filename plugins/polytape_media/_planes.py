"""Pixel formats, and where a frame's planes lie in its buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape_media._errors import array_of, whole

LARGEST = 16384  # Pixels on a side.
Data = np.ndarray | pt.Tensor
# Pillow's modes whose channels are not gray, RGB or RGBA as they are.
_OTHER_MODES = "1", "P", "PA", "LA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa"


@dataclass(frozen=True, eq=False)
class Plane:
    """Rows that start `stride` bytes apart, from `offset` on, in bytes, a uint8 array or a tensor.

    With no stride, they are the rows of an array that has some, and else have no padding.
    """

    data: Any
    stride: int | None = None
    offset: int = 0


class Kind(NamedTuple):
    """A plane of a format. It has a sample for every `step` pixels on each axis."""

    name: str
    channels: int
    step: int = 1

    def shape(self, width: int, height: int) -> tuple[int, int, int]:
        return -(-height // self.step), -(-width // self.step), self.channels


FORMATS = {
    "rgba32": (Kind("RGBA", 4),),
    "bgra32": (Kind("BGRA", 4),),
    "rgb24": (Kind("RGB", 3),),
    "bgr24": (Kind("BGR", 3),),
    "gray8": (Kind("gray", 1),),
    "nv12": (Kind("luma", 1), Kind("chroma", 2, 2)),
    "yuv420p": (Kind("luma", 1), Kind("Cb", 1, 2), Kind("Cr", 1, 2)),
}
YUV = ("nv12", "yuv420p")


class Place(NamedTuple):
    """A plane in one of a frame's buffers."""

    buffer: int
    offset: int
    stride: int
    shape: tuple[int, int, int]

    @property
    def end(self) -> int:
        """The last row needs no padding."""
        rows, columns, channels = self.shape
        return self.offset + (rows - 1) * self.stride + columns * channels


def placed(
    format: str, width: int, height: int, planes: Sequence[Plane]
) -> tuple[tuple[Data, ...], tuple[Place, ...]]:
    """The distinct buffers behind the planes, and each plane's place. Nothing is copied."""
    kinds = FORMATS[format]
    if not isinstance(planes, list | tuple) or not all(isinstance(p, Plane) for p in planes):
        raise pt.DTypeError("planes is a list of Plane(data, stride); see also Frame.from_array")
    if len(planes) != len(kinds):
        names = ", ".join(kind.name for kind in kinds)
        raise pt.ArgumentError(f"{format} has {len(kinds)} planes ({names}), and got {len(planes)}")
    buffers: list[Data] = []
    places, known = [], dict[tuple[int, bool], int]()
    for number, (kind, plane) in enumerate(zip(kinds, planes, strict=True)):
        what, shape = f"plane {number} ({kind.name}) of {format}", kind.shape(width, height)
        data, stride, is_span = _bytes(plane, what, kind.channels)
        row = shape[1] * shape[2]
        stride = row if stride is None else whole(stride, f"the stride of {what}", 0)
        if stride < row:
            raise pt.ShapeError(
                f"{what} has a stride of {stride}, and a row of {width} pixels needs {row} bytes"
            )
        if (buffer := known.setdefault((id(plane.data), is_span), len(buffers))) == len(buffers):
            buffers.append(data)
        place = Place(buffer, whole(plane.offset, f"the offset of {what}", 0), stride, shape)
        if data.size < place.end:
            raise pt.ShapeError(
                f"{what} is too short: it has {data.size} bytes, and {shape[0]} rows of {row}, "
                f"{stride} apart from offset {place.offset}, need {place.end}"
            )
        places.append(place)
    return _trimmed(buffers, places)


def _bytes(plane: Plane, what: str, channels: int) -> tuple[Data, int | None, bool]:
    """The data, its stride if anything tells it, and whether that takes in the gaps of a view."""
    data, stride = imported(plane.data), plane.stride
    if not isinstance(data, np.ndarray | pt.Tensor):
        raise pt.DTypeError(f"{what} takes bytes, an array or a tensor, not {type(data).__name__}")
    if data.dtype != np.uint8:
        raise pt.DTypeError(f"{what} takes uint8, not {data.dtype}")
    if data.ndim == 3 and data.shape[2] != channels:
        raise pt.ShapeError(f"{what} has {channels} channels, and got the shape {data.shape}")
    row = math.prod(data.shape[1:]) if data.ndim > 1 else None
    if isinstance(data, pt.Tensor):
        return data, row if stride is None else stride, False
    if row and len(data) and not data.flags.c_contiguous and data[0].flags.c_contiguous:
        step = data.strides[0]
        if step > row and stride in (None, step):
            size = (len(data) - 1) * step + row
            return np.lib.stride_tricks.as_strided(data, (size,), (1,), writeable=False), step, True
    return np.ascontiguousarray(data).reshape(-1), row if stride is None else stride, False


def imported(data: Any) -> Any:
    """An array over any buffer, or a tensor of another library's array. The rest is left."""
    if isinstance(data, np.ndarray | pt.Tensor):
        return data
    try:
        return np.asarray(memoryview(data))
    except (TypeError, BufferError, ValueError):
        is_array = hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")
        return pt.from_dlpack(data) if is_array else data


def image_of(given: Any) -> Data:
    """An array or a tensor. A Pillow image gives its colours, whatever its mode."""
    if isinstance(mode := getattr(given, "mode", None), str) and mode in _OTHER_MODES:
        given = given.convert("RGBA" if given.has_transparency_data else "RGB")
    data = imported(given)
    if not isinstance(data, pt.Tensor) and (data := array_of(data, "an image")).dtype.kind in "OUS":
        hint = ": see Frame.from_av" * (type(given).__name__ == "VideoFrame")
        raise pt.DTypeError(f"an image is an array or a tensor, not {type(given).__name__}{hint}")
    return data


def _trimmed(
    buffers: list[Data], places: list[Place]
) -> tuple[tuple[Data, ...], tuple[Place, ...]]:
    """Host buffers are cut to their planes: less to upload, and one kernel wherever those lie."""
    for number, data in enumerate(buffers):
        if isinstance(data, np.ndarray):
            own = [place for place in places if place.buffer == number]
            start = min(place.offset for place in own)
            buffers[number] = data[start : max(place.end for place in own)]
            places = [
                p._replace(offset=p.offset - start) if p.buffer == number else p for p in places
            ]
    return tuple(buffers), tuple(places)
