"""Image preprocessing, as timm and transformers do it."""

from __future__ import annotations

import io
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._folder import ModelError, Settings, import_optional

_FILTERS = "nearest", "lanczos", "bilinear", "bicubic"  # In the order of Pillow's numbers.
_MAX_SIDE = 4096


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Resizes, center-crops and normalizes an image.

    A ResNet's settings are in `model.config.preprocessing`. A folder without preprocessing settings
    gets the usual ImageNet ones, at 224 pixels.

    Attributes:
        size: The side of the square result, in pixels.
        crop: The fraction of the shorter side that is kept. That side is resized to `size / crop`,
            which can be at most 4,096.
        floor: Whether an offset between two pixels is rounded down, as in transformers, instead of
            to the even pixel, as in torchvision.
        stretch: Whether to resize the whole image to the square, without cropping.
        interpolation: "nearest", "lanczos", "bilinear" or "bicubic".
        mean: Subtracted from each channel, after scaling to [0, 1].
        std: Divides each channel.

    Example:
        >>> from polytape_models import Preprocessing
        >>> Preprocessing(size=32)(np.zeros((48, 64, 3), np.uint8)).shape
        (3, 32, 32)
    """

    size: int = 224
    crop: float = 0.875
    floor: bool = False
    stretch: bool = False
    interpolation: str = "bilinear"
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    def __post_init__(self) -> None:
        if not 0 < self.crop <= 1 or min(self.std) <= 0 or self.interpolation not in _FILTERS:
            raise pt.ArgumentError(
                "crop must be above 0 and at most 1, std must be positive, and interpolation must "
                f"be one of {', '.join(_FILTERS)}, but got {self}"
            )
        if not 1 <= self.size <= self.crop * _MAX_SIDE:
            raise pt.ArgumentError(
                f"size / crop must be from 1 to {_MAX_SIDE} pixels, but got {self}"
            )

    def __call__(self, image: Any) -> np.ndarray:
        """Return the image as a float32 array of shape `(3, size, size)`.

        Args:
            image: A file, a Pillow image, or a uint8 array of shape `(height, width, 3)`. EXIF
                orientation is applied.
        """
        rgb = _to_rgb(image)
        short, box = int(self.size / self.crop), []
        for side in rgb.size:
            scaled = self.size if self.stretch else short * side // min(rgb.size)
            start = (math.floor if self.floor else round)((scaled - self.size) / 2)
            box.append((start * side / scaled, (start + self.size) * side / scaled))
        corners = [*zip(*box, strict=True)]
        square = rgb.resize(
            (self.size, self.size), _FILTERS.index(self.interpolation), corners[0] + corners[1]
        )
        pixels = (np.asarray(square) / 255 - self.mean) / self.std
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def _to_rgb(image: Any) -> Any:
    images = import_optional("PIL.Image")
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            return _to_rgb(file)
    if isinstance(image, io.IOBase):
        try:
            opened = images.open(image)
            opened.load()
        except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
            detail = "" if isinstance(error, images.UnidentifiedImageError) else f": {error}"
            name = getattr(image, "name", "the file")
            raise pt.ArgumentError(f"{name} is damaged, or is not an image{detail}") from None
        return _to_rgb(opened)
    if not isinstance(image, images.Image):
        try:
            array = np.asarray(image)
        except ValueError:
            raise pt.ShapeError("the rows of an image must have the same length") from None
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise pt.DTypeError(
                "an image must be a file, a Pillow image or uint8 (height, width, 3), "
                f"not {array.dtype} {array.shape}"
            )
        image = images.fromarray(array)
    if 0 in image.size:
        raise pt.ShapeError("the image is empty")
    is_16_bit = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = import_optional("PIL.ImageOps").exif_transpose(image)
    if is_16_bit:  # Pillow would clip 16 bits, not scale them.
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise pt.DTypeError(
            "an image with 32 bits per pixel has no known range: convert it to uint8"
        )
    return image.convert("RGB")


def from_timm(settings: Settings) -> Preprocessing:
    settings.choice("crop_mode", ["center"])
    channels, height, width = settings.get_list("input_size", int, 3, [3, 224, 224])
    if channels != 3 or height != width:
        raise ModelError(f"{settings.where}: only square images with three channels are supported")
    return Preprocessing(
        size=height,
        crop=settings.get("crop_pct", float, 0.875),
        interpolation=settings.get("interpolation", str, "bicubic"),
        mean=settings.get_list("mean", float, 3, Preprocessing.mean),
        std=settings.get_list("std", float, 3, Preprocessing.std),
    )


def from_transformers(settings: Settings) -> Preprocessing:
    """Without any settings, use those that Microsoft's ResNets were trained with."""
    if not settings.values:
        return Preprocessing(floor=True, interpolation="bicubic")
    for key in ("image_processor_type", "feature_extractor_type"):
        kind = settings.get(key, str, "ConvNext")
        if not kind.startswith("ConvNext"):
            raise ModelError(
                f"{settings.where}: only ConvNext's image processor is supported, not {kind}"
            )
    for step in ("do_resize", "do_rescale", "do_normalize"):
        settings.choice(step, [True])
    for step in ("do_center_crop", "do_pad", "default_to_square"):
        settings.choice(step, [False])
    settings.choice("rescale_factor", [1 / 255])
    if isinstance(settings.values.get("size"), dict):
        size = settings.section("size").get("shortest_edge", int)
    else:
        size = settings.get("size", int, 384)
    return Preprocessing(
        size=size,
        crop=settings.get("crop_pct", float, 0.875),
        floor=True,
        stretch=size >= 384,
        interpolation=_FILTERS[settings.choice("resample", [3, 2, 1, 0])],
        mean=_per_channel(settings, "image_mean"),
        std=_per_channel(settings, "image_std"),
    )


def _per_channel(settings: Settings, key: str) -> tuple[float, ...]:
    if isinstance(settings.values.get(key), int | float):
        return (settings.get(key, float),) * 3
    return settings.get_list(key, float, 3, [0.5] * 3)
