"""Pixel format conversion, written in tensor ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import polytape as pt
from polytape_media import _colour
from polytape_media._ops import FRACTION_BITS, mix_colours, resample, strided_rows
from polytape_media._planes import FORMATS, YUV, PlaneLocation

_OPAQUE = [0, 0, 0, 255]


class Layout(NamedTuple):
    """The static description of a frame, on which its kernels are specialized."""

    format: str
    width: int
    height: int
    matrix: str
    range: str
    locations: tuple[PlaneLocation, ...]


def plane(data: pt.Tensor, location: PlaneLocation) -> pt.Tensor:
    _, offset, stride, shape = location
    return strided_rows.apply(data.reshape(-1), offset=offset, stride=stride, shape=shape)


def convert_planes(
    buffers: Sequence[pt.Tensor], source: Layout, format: str, matrix: str, range: str
) -> list[pt.Tensor]:
    """Return the planes in another format, each of shape (rows, columns, channels)."""
    planes = [plane(buffers[location.buffer], location) for location in source.locations]
    if source.format in ("rgba32", "bgra32") and format in ("rgba32", "bgra32"):
        return [planes[0] if format == source.format else swap_channels(planes[0])]
    colours, to_rgb = _components(planes, source)
    if format not in (*YUV, "gray8"):
        rows = to_rgb[[2, 1, 0] if format.startswith("bgr") else [0, 1, 2]].tolist()
        if FORMATS[format][0].channels == 4:
            rows.append(_OPAQUE)
        return [_apply_matrix(colours, rows)]
    to_yuv = _colour.encoding(matrix, range) @ to_rgb
    luma = _apply_matrix(colours, to_yuv[:1])
    if format == "gray8":
        return [luma]
    sums, to_chroma = [_block_sums(x) for x in colours], to_yuv[1:3] / [4, 4, 4, 1]
    parts = [to_chroma] if format == "nv12" else [to_chroma[:1], to_chroma[1:]]
    return [luma, *(_apply_matrix(sums, part) for part in parts)]


def unrounded_rgb(buffers: Sequence[pt.Tensor], source: Layout) -> pt.Tensor:
    colours, to_rgb = _components([plane(buffers[p.buffer], p) for p in source.locations], source)
    return _apply_matrix(colours, to_rgb[:3], rounded=False)


def swap_channels(image: pt.Tensor) -> pt.Tensor:
    """Swap the red and blue channels of an image with three or four channels last."""
    return pt.roll(pt.flip(image, axis=-1), 3 - image.shape[-1], axis=-1)


def _components(planes: list[pt.Tensor], source: Layout) -> tuple[list[pt.Tensor], np.ndarray]:
    """Return three full-resolution components of shape (H, W, 1), and their matrix to RGB."""
    if source.format == "gray8":
        return planes * 3, _colour.from_gray(source.range)
    channels = [x[..., i : i + 1] for x in planes for i in range(x.shape[-1])][:3]
    if source.format not in YUV:
        return channels[:: -1 if source.format.startswith("bgr") else 1], np.eye(4)
    for axis, count in enumerate((source.height, source.width)):
        channels[1:] = [
            resample.apply(x, axis=axis, count=count, line=(1, 0, 2)) for x in channels[1:]
        ]
    return channels, _colour.decoding(source.matrix, source.range)


def _block_sums(x: pt.Tensor) -> pt.Tensor:
    """Sum each 2x2 block. At an odd size, the last row or column counts twice."""
    parts = [x]
    for axis in (0, 1):
        count = (x.shape[axis] + 1) // 2
        parts = [
            resample.apply(p, axis=axis, count=count, line=(2, i, 1)) for p in parts for i in (0, 1)
        ]
    first, *rest = (part.astype(pt.uint16) for part in parts)
    return sum(rest, first)


def _apply_matrix(
    colours: Sequence[pt.Tensor], rows: Sequence | np.ndarray, *, rounded: bool = True
) -> pt.Tensor:
    weights = tuple(map(tuple, np.rint(np.multiply(rows, 1 << FRACTION_BITS)).astype(int).tolist()))
    return mix_colours.apply(*colours, pt.arange(len(weights)), weights=weights, rounded=rounded)
