"""Cropping, resizing and normalizing images of shape (..., H, W, C) or (H, W).

A frame is treated as its float32 RGB image. Under `jit`, a chain of these functions is one kernel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import is_recording
from polytape_media._errors import check_aspect, check_choice, check_integer
from polytape_media._frame import Frame
from polytape_media._fused import fused
from polytape_media._ops import resample
from polytape_media._pixels import swap_channels
from polytape_media._planes import MAX_SIDE, to_image

Image = Frame | pt.Tensor | np.ndarray
Colour = float | Sequence[float] | np.ndarray | pt.Tensor
_METHODS = ("bilinear", "nearest")
_LAYOUTS = ("hwc", "chw", "nhwc", "nchw")


def crop(
    image: Image, left: int | pt.Tensor, top: int | pt.Tensor, width: int, height: int
) -> pt.Tensor:
    """Cut a rectangle out of an image.

    `left` and `top` may be integer tensors, so that a moving box needs no new recording. A box
    outside the image then raises at the next read, and the crop is not fused with its neighbours.

    Args:
        image: A tensor or an array of shape (..., H, W, C) or (H, W), or a `Frame`, which is
            treated as float32 RGB.
        left: The first column.
        top: The first row.
        width: The number of columns.
        height: The number of rows.

    Example:
        >>> from polytape_media import crop
        >>> crop(np.uint8([[1, 2, 3], [4, 5, 6]]), 1, 0, 2, 1).tolist()
        [[2, 3]]
    """
    image = _as_image(image)
    shape, corner = _image_shape(image, "crop"), list[Any]()
    sizes = check_integer(height, "crop: the height", 1), check_integer(width, "crop: the width", 1)
    for name, start, count, size in zip(
        ("top", "left"), (top, left), sizes, shape[-3:-1], strict=True
    ):
        is_tensor = isinstance(start, pt.Tensor)
        if isinstance(start, pt.Tensor) and (start.size != 1 or start.dtype.kind not in "ui"):
            raise pt.DTypeError(f"crop: {name} must be one integer, not {start.spec}")
        first = 0 if is_tensor else check_integer(start, f"crop: {name}", 0)
        if first + count > size:
            raise pt.ShapeError(
                f"crop: {count} pixels from {name} = {first} do not lie within {size}"
            )
        # Outside a recording, pass the position as a run-time input, or each position would compile
        # its own kernel.
        corner.append(start if is_tensor else first if is_recording() else np.int32(first))
    return _run(_crop, image, tuple(corner), sizes)


def _crop(x: pt.Tensor, corner: Sequence[Any], sizes: Sequence[int]) -> pt.Tensor:
    for axis, start, count in zip((x.ndim - 3, x.ndim - 2), corner, sizes, strict=True):
        if isinstance(start, pt.Tensor):
            size, start = x.shape[axis], start.reshape(())
            inside = (start >= 0) & (start <= min(size - count, np.iinfo(start.dtype).max))
            first = pt.where(inside, start.astype(pt.int32), size)  # `size` makes `take` raise.
            x = pt.take(x, pt.arange(count) + first, axis=axis)
        else:
            x = x[(*[slice(None)] * axis, slice(start, start + count))]
    return x


def resize(image: Image, width: int, height: int, method: str = "bilinear") -> pt.Tensor:
    """Resize an image, keeping its dtype. Integer results are rounded.

    Sampling uses half-pixel centres, as OpenCV and `align_corners=False` do, with no antialiasing.

    Args:
        image: A tensor, an array or a `Frame`, as for `crop`.
        width: The new width.
        height: The new height.
        method: `"bilinear"` or `"nearest"`. Integers wider than 16 bits need `"nearest"`.

    Example:
        >>> from polytape_media import resize
        >>> resize(np.uint8([[0, 100]]), 4, 1).tolist()
        [[0, 25, 75, 100]]
    """
    image = _as_image(image)
    size = _check_size(image, width, height, method, "resize")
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
    """Resize an image to fit while keeping its aspect ratio, and pad it evenly to full size.

    The result has square pixels.

    Args:
        image: A tensor, an array or a `Frame`, as for `crop`.
        width: The result's width.
        height: The result's height.
        fill: The padding, as one number or one for each channel.
        method: `"bilinear"` or `"nearest"`, as for `resize`.
        pixel_aspect: The image's sample aspect ratio, by default a frame's own or else 1. Pass it
            for a tensor that comes from anamorphic video.

    Example:
        >>> from polytape_media import letterbox
        >>> letterbox(np.uint8([[1, 2]]), 2, 3, fill=9).tolist()
        [[9, 9], [1, 2], [9, 9]]
    """
    image = _as_image(image)
    size = _check_size(image, width, height, method, "letterbox")
    shape = _image_shape(image, "letterbox")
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
    """Return where `letterbox` places an image, as (left, top, width, height).

    Use it to map positions in the result, such as detected boxes, back to the original image.

    Example:
        >>> from polytape_media import letterbox_area
        >>> letterbox_area(1920, 1080, 640, 640)
        (0, 140, 640, 360)
    """
    sizes = [
        check_integer(n, "letterbox_area: a size", 1)
        for n in (image_width, image_height, width, height)
    ]
    displayed = sizes[0] * float(check_aspect(pixel_aspect)), sizes[1]
    scale = min(sizes[2] / displayed[0], sizes[3] / displayed[1])
    fit_width, fit_height = (max(round(n * scale), 1) for n in displayed)
    return (sizes[2] - fit_width) // 2, (sizes[3] - fit_height) // 2, fit_width, fit_height


def _check_size(image: Image, width: int, height: int, method: str, name: str) -> tuple[int, int]:
    if max(_image_shape(image, name)[-3:-1]) > MAX_SIDE:
        raise pt.ShapeError(f"{name}: an image may have at most {MAX_SIDE} pixels on a side")
    check_choice(method, _METHODS, f"{name}: the method")
    width = check_integer(width, f"{name}: the width", 1, MAX_SIDE)
    return width, check_integer(height, f"{name}: the height", 1, MAX_SIDE)


def _resize(
    x: pt.Tensor, size: Sequence[int], area: Sequence[int], method: str, fill: Any = None
) -> pt.Tensor:
    """Resize into `area`. The taps are views, so the source is computed only where it is read."""
    is_integer = x.dtype.kind in "uib"
    if method == "bilinear" and (x.dtype.kind in "bc" or (is_integer and x.dtype.itemsize > 2)):
        raise pt.DTypeError(f"{x.dtype} can be resized only with the method 'nearest'")
    taps, fractions, inside = [x], [], []
    for axis, total, start, count in zip(
        (x.ndim - 2, x.ndim - 3), size, area, area[2:], strict=False
    ):
        source_size, trailing = x.shape[axis], [1] * (x.ndim - 1 - axis)
        # In source coordinates, the centre of new pixel i is at (i * scale + shift) / divisor.
        scale, shift, divisor = 2 * source_size, source_size * (1 - 2 * start) - count, 2 * count
        fraction = (np.arange(total) * scale + shift) % divisor / divisor
        steps = [count] if method == "nearest" else [0, divisor] if fraction.any() else [0]
        if len(steps) == 2:
            fractions.append(fraction.reshape(-1, *trailing))
        lines = [_reduce_fraction(scale, shift + step, divisor) for step in steps]
        taps = [
            resample.apply(t, axis=axis, count=total, line=line) for line in lines for t in taps
        ]
        if count < total:
            band = pt.asarray([False, True, False]).reshape(-1, *trailing)
            inside.append(resample.apply(band, axis=0, count=total, line=(1, count - start, count)))
    wide = pt.float64 if x.dtype == pt.float64 else pt.float32
    taps = [tap.astype(wide) for tap in taps] if fractions else taps
    for fraction in fractions:
        taps = [
            a + (b - a) * fraction.astype(wide) for a, b in zip(taps[::2], taps[1::2], strict=True)
        ]
    result = (pt.round(taps[0]) if is_integer and fractions else taps[0]).astype(x.dtype)
    for mask in inside:
        result = pt.where(mask, result, fill.astype(x.dtype))
    return result


def _reduce_fraction(scale: int, shift: int, divisor: int) -> tuple[int, int, int]:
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
    """Compute `(image * scale - mean) / std` for each channel.

    Args:
        image: A tensor, an array or a `Frame`, as for `crop`.
        mean: One number, or one for each channel.
        std: One number, or one for each channel.
        scale: The factor applied first. The default maps 0 to 255 onto 0 to 1.
        dtype: The floating-point dtype of the result.

    Example:
        >>> from polytape_media import normalize
        >>> normalize(np.uint8([[0, 255]]), 0.5, 0.5).tolist()
        [[-1.0, 1.0]]
    """
    image = _as_image(image)
    shape, dtype = _image_shape(image, "normalize"), pt.result_type(dtype)
    if not pt.isdtype(dtype, "real floating"):
        raise pt.DTypeError(f"normalize: dtype must be a floating-point type, not {dtype}")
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
    """Reorder an image's axes. A single image counts as a batch of one.

    Args:
        image: A tensor, an array or a `Frame`, as for `crop`.
        layout: The result's layout: `"hwc"`, `"chw"`, `"nhwc"` or `"nchw"`.
        source: The image's layout, by default with the channels last.
        swap_red_blue: Also convert between RGB and BGR.

    Example:
        >>> from polytape_media import change_layout
        >>> change_layout(np.zeros((48, 64, 3), np.uint8), "nchw").shape
        (1, 3, 48, 64)
    """
    image = _as_image(image)
    shape = _image_shape(image, "change_layout")
    source = check_choice(
        source or "nhwc"[-min(len(shape), 4) :], _LAYOUTS, "change_layout: the source"
    )
    check_choice(layout, _LAYOUTS, "change_layout: the layout")
    sizes = dict(zip(source, shape, strict=False))
    if len(source) != len(shape) or ("n" not in layout and sizes.get("n", 1) != 1):
        raise pt.ShapeError(
            f"change_layout: cannot convert the shape {shape} from {source} to {layout}"
        )
    if swap_red_blue and sizes["c"] not in (3, 4):
        raise pt.ShapeError(f"change_layout: swap_red_blue needs 3 or 4 channels, not {sizes['c']}")
    arguments = image, source, layout, bool(swap_red_blue)
    return fused(_change_layout, _buffers(image))(*arguments)


def _change_layout(image: Frame | pt.Tensor, source: str, layout: str, swap: bool) -> pt.Tensor:
    x = _as_tensor(image)
    x, source = (x, source) if "n" in source else (x[None], f"n{source}")
    x = pt.permute_dims(x, [source.index(axis) for axis in "nhwc"])
    order = ["nhwc".index(axis) for axis in f"n{layout.removeprefix('n')}"]
    x = pt.permute_dims(swap_channels(x) if swap else x, order)
    return x if "n" in layout else x[0]


def _as_image(image: Any) -> Image:
    return image if isinstance(image, Frame) else to_image(image)


def _buffers(image: Image) -> Sequence[object]:
    return image.buffers if isinstance(image, Frame) else [image]


def _image_shape(image: Image, name: str) -> tuple[int, ...]:
    """Return the image's shape, always with a channel axis."""
    if isinstance(image, Frame):
        return image.height, image.width, 3
    shape = image.shape
    if len(shape) < 2 or 0 in shape[-3:]:
        raise pt.ShapeError(
            f"{name}: an image must have a non-empty shape (..., H, W, C) or (H, W), not {shape}"
        )
    return (*shape, 1) if len(shape) == 2 else shape


def _per_channel(given: Colour, shape: Sequence[int], what: str) -> np.ndarray | pt.Tensor:
    try:
        found = given if isinstance(given, pt.Tensor) else np.asarray(given, np.float32)
    except (TypeError, ValueError):
        raise pt.DTypeError(f"{what} takes numbers, not {given!r:.60}") from None
    if found.shape not in ((), (1,), (shape[-1],)):
        raise pt.ShapeError(
            f"{what} must be one number or {shape[-1]}, but has the shape {found.shape}"
        )
    return found


def _as_tensor(image: Frame | pt.Tensor) -> pt.Tensor:
    if isinstance(image, Frame):
        return image.to_rgb(pt.float32)
    return image[..., None] if image.ndim == 2 else image


def _run(function: Callable[..., pt.Tensor], image: Image, *arguments: Any) -> pt.Tensor:
    return fused(_on_image, _buffers(image))(function, image, *arguments)


def _on_image(
    function: Callable[..., pt.Tensor], image: Frame | pt.Tensor, *arguments: Any
) -> pt.Tensor:
    result = function(_as_tensor(image), *arguments)
    return result[..., 0] if isinstance(image, pt.Tensor) and image.ndim == 2 else result
