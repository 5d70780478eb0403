"""Pixel formats, and the layout of a frame's planes in its buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape_media._errors import check_integer, to_array

MAX_SIDE = 16384  # Pixels on a side.
Data = np.ndarray | pt.Tensor
# The Pillow modes that must be converted to RGB or RGBA first.
_OTHER_MODES = "1", "P", "PA", "LA", "CMYK", "YCbCr", "HSV", "LAB", "RGBX", "RGBa"


@dataclass(frozen=True, eq=False)
class Plane:
    """One plane of a `Frame`: rows of bytes in a buffer.

    Several planes may share one buffer, which is then uploaded once. The last row needs no padding.
    `Frame` raises `ShapeError` with the plane's name if the buffer is too short.

    Attributes:
        data: Bytes or any other buffer, a uint8 array, a tensor, or another library's array.
        stride: The distance between rows in bytes. By default it is the array's own row stride, and
            flat data has no padding.
        offset: The position of the first row in bytes.
    """

    data: Any
    stride: int | None = None
    offset: int = 0


class PlaneFormat(NamedTuple):
    """One plane of a pixel format, subsampled by `step` on both axes."""

    name: str
    channels: int
    step: int = 1

    def shape(self, width: int, height: int) -> tuple[int, int, int]:
        return -(-height // self.step), -(-width // self.step), self.channels


FORMATS = {
    "rgba32": (PlaneFormat("RGBA", 4),),
    "bgra32": (PlaneFormat("BGRA", 4),),
    "rgb24": (PlaneFormat("RGB", 3),),
    "bgr24": (PlaneFormat("BGR", 3),),
    "gray8": (PlaneFormat("gray", 1),),
    "nv12": (PlaneFormat("luma", 1), PlaneFormat("chroma", 2, 2)),
    "yuv420p": (PlaneFormat("luma", 1), PlaneFormat("Cb", 1, 2), PlaneFormat("Cr", 1, 2)),
}
YUV = ("nv12", "yuv420p")


class PlaneLocation(NamedTuple):
    """The location of a plane in one of a frame's buffers."""

    buffer: int
    offset: int
    stride: int
    shape: tuple[int, int, int]

    @property
    def end(self) -> int:
        """The offset just past the last pixel. The last row needs no padding."""
        rows, columns, channels = self.shape
        return self.offset + (rows - 1) * self.stride + columns * channels


def locate_planes(
    format: str, width: int, height: int, planes: Sequence[Plane]
) -> tuple[tuple[Data, ...], tuple[PlaneLocation, ...]]:
    """Return the distinct buffers behind the planes, and each plane's location in them."""
    plane_formats = FORMATS[format]
    if not isinstance(planes, list | tuple) or not all(isinstance(p, Plane) for p in planes):
        raise pt.DTypeError(
            "planes must be a list of Plane(data, stride); see also Frame.from_array"
        )
    if len(planes) != len(plane_formats):
        names = ", ".join(plane_format.name for plane_format in plane_formats)
        raise pt.ArgumentError(
            f"{format} needs {len(plane_formats)} planes ({names}), but got {len(planes)}"
        )
    buffers: list[Data] = []
    locations, known = [], dict[tuple[int, bool], int]()
    for number, (plane_format, plane) in enumerate(zip(plane_formats, planes, strict=True)):
        what, shape = (
            f"plane {number} ({plane_format.name}) of {format}",
            plane_format.shape(width, height),
        )
        data, stride, is_span = _plane_bytes(plane, what, plane_format.channels)
        row = shape[1] * shape[2]
        stride = row if stride is None else check_integer(stride, f"the stride of {what}", 0)
        if stride < row:
            raise pt.ShapeError(
                f"{what} has a stride of {stride}, but a row of {width} pixels needs {row} bytes"
            )
        buffer = known.setdefault((id(plane.data), is_span), len(buffers))
        if buffer == len(buffers):
            buffers.append(data)
        location = PlaneLocation(
            buffer, check_integer(plane.offset, f"the offset of {what}", 0), stride, shape
        )
        if data.size < location.end:
            raise pt.ShapeError(
                f"{what} is too short: it has {data.size} bytes, but {shape[0]} rows of {row} "
                f"bytes with stride {stride} and offset {location.offset} need {location.end}"
            )
        locations.append(location)
    return _trim_buffers(buffers, locations)


def _plane_bytes(plane: Plane, what: str, channels: int) -> tuple[Data, int | None, bool]:
    """Return the data, its stride if known, and whether it spans the gaps of a strided view."""
    data, stride = import_data(plane.data), plane.stride
    if not isinstance(data, np.ndarray | pt.Tensor):
        raise pt.DTypeError(f"{what} takes bytes, an array or a tensor, not {type(data).__name__}")
    if data.dtype != np.uint8:
        raise pt.DTypeError(f"{what} takes uint8, not {data.dtype}")
    if data.ndim == 3 and data.shape[2] != channels:
        raise pt.ShapeError(f"{what} needs {channels} channels, but got the shape {data.shape}")
    row = math.prod(data.shape[1:]) if data.ndim > 1 else None
    if isinstance(data, pt.Tensor):
        return data, row if stride is None else stride, False
    if row and len(data) and not data.flags.c_contiguous and data[0].flags.c_contiguous:
        step = data.strides[0]
        if step > row and stride in (None, step):
            size = (len(data) - 1) * step + row
            return np.lib.stride_tricks.as_strided(data, (size,), (1,), writeable=False), step, True
    return np.ascontiguousarray(data).reshape(-1), row if stride is None else stride, False


def import_data(data: Any) -> Any:
    """View a buffer as an array, or import a foreign array. Return anything else unchanged."""
    if isinstance(data, np.ndarray | pt.Tensor):
        return data
    try:
        return np.asarray(memoryview(data))
    except (TypeError, BufferError, ValueError):
        is_array = hasattr(data, "__dlpack__") or hasattr(data, "__cuda_array_interface__")
        return pt.from_dlpack(data) if is_array else data


def to_image(image: Any) -> Data:
    """Convert an image to an array or a tensor. A Pillow image may have any mode."""
    mode = getattr(image, "mode", None)
    if isinstance(mode, str) and mode in _OTHER_MODES:
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    data = import_data(image)
    if isinstance(data, pt.Tensor):
        return data
    data = to_array(data, "an image")
    if data.dtype.kind in "OUS":
        name = type(image).__name__
        hint = ": see Frame.from_av" if name == "VideoFrame" else ""
        raise pt.DTypeError(f"an image must be an array or a tensor, not {name}{hint}")
    return data


def _trim_buffers(
    buffers: list[Data], locations: list[PlaneLocation]
) -> tuple[tuple[Data, ...], tuple[PlaneLocation, ...]]:
    """Trim host buffers to their planes, to upload less and share kernels across offsets."""
    for number, data in enumerate(buffers):
        if isinstance(data, np.ndarray):
            own = [location for location in locations if location.buffer == number]
            start = min(location.offset for location in own)
            buffers[number] = data[start : max(location.end for location in own)]
            locations = [
                p._replace(offset=p.offset - start) if p.buffer == number else p for p in locations
            ]
    return tuple(buffers), tuple(locations)
