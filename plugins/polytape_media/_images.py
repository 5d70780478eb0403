"""Cropping, resizing and normalizing images of (..., H, W, C), or of (H, W).

A frame counts as its float32 RGB. Under `jit`, a chain of these is one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import is_recording
from polytape_media._errors import checked_aspect, choice, whole
from polytape_media._frame import Frame
from polytape_media._fused import fused
from polytape_media._ops import resample
from polytape_media._pixels import swapped
from polytape_media._planes import LARGEST, image_of

Image = Frame | pt.Tensor | np.ndarray
Colour = float | Sequence[float] | np.ndarray | pt.Tensor
_METHODS = ("bilinear", "nearest")
_LAYOUTS = ("hwc", "chw", "nhwc", "nchw")


def crop(
    image: Image, left: int | pt.Tensor, top: int | pt.Tensor, width: int, height: int
) -> pt.Tensor:
    """A part of the image. A corner in tensors is checked on the device."""
    image = _data(image)
    shape, corner = _shape(image, "crop"), list[Any]()
    sizes = whole(height, "crop: the height", 1), whole(width, "crop: the width", 1)
    for name, start, count, size in zip(
        ("top", "left"), (top, left), sizes, shape[-3:-1], strict=True
    ):
        is_tensor = isinstance(start, pt.Tensor)
        if isinstance(start, pt.Tensor) and (start.size != 1 or start.dtype.kind not in "ui"):
            raise pt.DTypeError(f"crop: {name} is one integer, not {start.spec}")
        first = 0 if is_tensor else whole(start, f"crop: {name}", 0)
        if first + count > size:
            raise pt.ShapeError(
                f"crop: {count} pixels from {name} = {first} do not lie within {size}"
            )
        # Outside a recording it is a run-time input, or each position would cost a kernel.
        corner.append(start if is_tensor else first if is_recording() else np.int32(first))
    return _run(_crop, image, tuple(corner), sizes)


def _crop(x: pt.Tensor, corner: Sequence[Any], sizes: Sequence[int]) -> pt.Tensor:
    for axis, start, count in zip((x.ndim - 3, x.ndim - 2), corner, sizes, strict=True):
        if isinstance(start, pt.Tensor):
            size, start = x.shape[axis], start.reshape(())
            inside = (start >= 0) & (start <= min(size - count, np.iinfo(start.dtype).max))
            first = pt.where(inside, start.astype(pt.int32), size)  # Then `take` raises.
            x = pt.take(x, pt.arange(count) + first, axis=axis)
        else:
            x = x[(*[slice(None)] * axis, slice(start, start + count))]
    return x


def resize(image: Image, width: int, height: int, method: str = "bilinear") -> pt.Tensor:
    """By pixels' centres, as in OpenCV and PyTorch, with no antialiasing. Integers are rounded."""
    size = _checked_size(image := _data(image), width, height, method, "resize")
    return _run(_resize, image, size, (0, 0, *size), method)


def letterbox(
    image: Image,
    width: int,
    height: int,
    fill: Colour = 0,
    method: str = "bilinear",
    *,
    pixel_aspect: Fraction | float | None = None,
) -> pt.Tensor:
    """The image as large as fits with its proportions kept, in the middle of a field of `fill`.

    A frame's proportions are those that it is shown in, so the result has square pixels. For a
    tensor of anamorphic video, give its `pixel_aspect`.
    """
    size = _checked_size(image := _data(image), width, height, method, "letterbox")
    shape = _shape(image, "letterbox")
    if pixel_aspect is None:
        pixel_aspect = image.pixel_aspect if isinstance(image, Frame) else 1
    area = letterbox_area(shape[-2], shape[-3], *size, pixel_aspect=pixel_aspect)
    colour = _per_channel(fill, shape, "letterbox: fill")
    if isinstance(colour, np.ndarray) and not isinstance(image, Frame):
        dtype = image.dtype
        with np.errstate(invalid="ignore"):
            if dtype.kind in "uib" and not np.array_equal(colour.astype(dtype), colour):
                raise pt.ArgumentError(f"letterbox: {dtype} cannot hold the fill {fill}")
        colour = colour.astype(dtype)
    return _run(_resize, image, size, area, method, colour)


def letterbox_area(
    image_width: int,
    image_height: int,
    width: int,
    height: int,
    *,
    pixel_aspect: Fraction | float = 1,
) -> tuple[int, int, int, int]:
    """Where `letterbox` puts an image of this size: left, top, width and height."""
    sizes = [
        whole(n, "letterbox_area: a size", 1) for n in (image_width, image_height, width, height)
    ]
    shown = sizes[0] * float(checked_aspect(pixel_aspect)), sizes[1]
    scale = min(sizes[2] / shown[0], sizes[3] / shown[1])
    across, down = (max(round(n * scale), 1) for n in shown)
    return (sizes[2] - across) // 2, (sizes[3] - down) // 2, across, down


def _checked_size(image: Image, width: int, height: int, method: str, name: str) -> tuple[int, int]:
    if max(_shape(image, name)[-3:-1]) > LARGEST:
        raise pt.ShapeError(f"{name}: an image has at most {LARGEST} pixels on a side")
    choice(method, _METHODS, f"{name}: the method")
    width = whole(width, f"{name}: the width", 1, LARGEST)
    return width, whole(height, f"{name}: the height", 1, LARGEST)


def _resize(
    x: pt.Tensor, size: Sequence[int], area: Sequence[int], method: str, fill: Any = None
) -> pt.Tensor:
    """The neighbours are views, so whatever makes the image is computed only where it is read."""
    is_integer = x.dtype.kind in "uib"
    if method == "bilinear" and (x.dtype.kind in "bc" or (is_integer and x.dtype.itemsize > 2)):
        raise pt.DTypeError(f"{x.dtype} is resized only by the method 'nearest'")
    taps, shares, inside = [x], [], []
    for axis, total, start, count in zip(
        (x.ndim - 2, x.ndim - 3), size, area, area[2:], strict=False
    ):
        old, behind = x.shape[axis], [1] * (x.ndim - 1 - axis)
        # The centre of new pixel i is at (i * scale + shift) / divisor, where old ones are whole.
        scale, shift, divisor = 2 * old, old * (1 - 2 * start) - count, 2 * count
        share = (np.arange(total) * scale + shift) % divisor / divisor
        steps = [count] if method == "nearest" else [0, divisor] if share.any() else [0]
        if len(steps) == 2:
            shares.append(share.reshape(-1, *behind))
        lines = [_reduced(scale, shift + step, divisor) for step in steps]
        taps = [
            resample.apply(t, axis=axis, count=total, line=line) for line in lines for t in taps
        ]
        if count < total:
            band = pt.asarray([False, True, False]).reshape(-1, *behind)
            inside.append(resample.apply(band, axis=0, count=total, line=(1, count - start, count)))
    wide = pt.float64 if x.dtype == pt.float64 else pt.float32
    taps = [tap.astype(wide) for tap in taps] if shares else taps
    for share in shares:
        taps = [
            a + (b - a) * share.astype(wide) for a, b in zip(taps[::2], taps[1::2], strict=True)
        ]
    result = (pt.round(taps[0]) if is_integer and shares else taps[0]).astype(x.dtype)
    for mask in inside:
        result = pt.where(mask, result, fill.astype(x.dtype))
    return result


def _reduced(scale: int, shift: int, divisor: int) -> tuple[int, int, int]:
    common = math.gcd(scale, divisor)
    return scale // common, shift // common, divisor // common


def normalize(
    image: Image,
    mean: Colour = 0.0,
    std: Colour = 1.0,
    *,
    scale: float = 1 / 255,
    dtype: Any = pt.float32,
) -> pt.Tensor:
    """`(image * scale - mean) / std`, with one number or one for each channel."""
    shape, dtype = _shape(image := _data(image), "normalize"), pt.result_type(dtype)
    if not pt.isdtype(dtype, "real floating"):
        raise pt.DTypeError(f"normalize gives floats, not {dtype}")
    given = {"mean": mean, "std": std, "scale": scale}
    centre, spread, factor = (_per_channel(x, shape, f"normalize: {n}") for n, x in given.items())
    if isinstance(spread, np.ndarray) and not spread.all():
        raise pt.ArgumentError("normalize: std cannot be 0")
    return _run(_normalize, image, centre, spread, factor, dtype)


def _normalize(
    x: pt.Tensor, mean: pt.Tensor, std: pt.Tensor, scale: pt.Tensor, dtype: Any
) -> pt.Tensor:
    return ((x * scale - mean) / std).astype(dtype)


def change_layout(
    image: Image, layout: str = "nchw", *, source: str | None = None, swap_red_blue: bool = False
) -> pt.Tensor:
    """The axes in another order, of "hwc", "chw", "nhwc" and "nchw". One image is a batch of one.

    Unless `source` says otherwise, the channels are last.
    """
    shape = _shape(image := _data(image), "change_layout")
    source = choice(source or "nhwc"[-min(len(shape), 4) :], _LAYOUTS, "change_layout: the source")
    choice(layout, _LAYOUTS, "change_layout: the layout")
    sizes = dict(zip(source, shape, strict=False))
    if len(source) != len(shape) or ("n" not in layout and sizes.get("n", 1) != 1):
        raise pt.ShapeError(f"change_layout: {shape} does not go from {source} to {layout}")
    if swap_red_blue and sizes["c"] not in (3, 4):
        raise pt.ShapeError(f"change_layout: {sizes['c']} channels have no red and blue")
    arguments = image, source, layout, bool(swap_red_blue)
    return fused(_change_layout, _buffers(image))(*arguments)


def _change_layout(image: Frame | pt.Tensor, source: str, layout: str, swap: bool) -> pt.Tensor:
    x = _tensor(image)
    x, source = (x, source) if "n" in source else (x[None], f"n{source}")
    x = pt.permute_dims(x, [source.index(axis) for axis in "nhwc"])
    order = ["nhwc".index(axis) for axis in f"n{layout.removeprefix('n')}"]
    x = pt.permute_dims(swapped(x) if swap else x, order)
    return x if "n" in layout else x[0]


def _data(image: Any) -> Image:
    return image if isinstance(image, Frame) else image_of(image)


def _buffers(image: Image) -> Sequence[object]:
    return image.buffers if isinstance(image, Frame) else [image]


def _shape(image: Image, name: str) -> tuple[int, ...]:
    """With an axis for the channels."""
    if isinstance(image, Frame):
        return image.height, image.width, 3
    shape = image.shape
    if len(shape) < 2 or 0 in shape[-3:]:
        raise pt.ShapeError(
            f"{name}: an image is (..., H, W, C) or (H, W), with pixels, not {shape}"
        )
    return (*shape, 1) if len(shape) == 2 else shape


def _per_channel(given: Colour, shape: Sequence[int], what: str) -> np.ndarray | pt.Tensor:
    try:
        found = given if isinstance(given, pt.Tensor) else np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise pt.DTypeError(f"{what} takes numbers, not {given!r:.60}") from None
    if found.shape not in ((), (1,), (shape[-1],)):
        raise pt.ShapeError(f"{what} is one number or {shape[-1]}, and has the shape {found.shape}")
    return found


def _tensor(image: Frame | pt.Tensor) -> pt.Tensor:
    if isinstance(image, Frame):
        return image.to_rgb(pt.float32)
    return image[..., None] if image.ndim == 2 else image


def _run(function: Callable[..., pt.Tensor], image: Image, *arguments: Any) -> pt.Tensor:
    return fused(_on_image, _buffers(image))(function, image, *arguments)


def _on_image(
    function: Callable[..., pt.Tensor], image: Frame | pt.Tensor, *arguments: Any
) -> pt.Tensor:
    result = function(_tensor(image), *arguments)
    return result[..., 0] if isinstance(image, pt.Tensor) and image.ndim == 2 else result
