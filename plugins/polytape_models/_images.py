"""From a picture to the array that a network was trained on."""

from __future__ import annotations

import io
import math
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

import polytape as pt
from polytape_models._folder import ModelError, Settings, library

_FILTERS = "nearest", "lanczos", "bilinear", "bicubic"  # In the order of Pillow's numbers.
_LARGEST = 4096


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """Scales the shorter side to `size / crop`, cuts out the middle square, and normalizes.

    A middle between two pixels goes to the even one as in torchvision or, with `floor`, the first.
    With `stretch`, the whole picture is scaled to the square, and nothing is cut.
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
                f"the crop is above 0 and at most 1, the deviations are positive, and the "
                f"interpolation is one of {', '.join(_FILTERS)}, unlike in {self}"
            )
        if not 1 <= self.size <= self.crop * _LARGEST:
            raise pt.ArgumentError(f"size / crop is from 1 to {_LARGEST} pixels, unlike in {self}")

    def __call__(self, image: Any) -> np.ndarray:
        """float32 (3, size, size), from a file, a Pillow image, or uint8 (height, width, 3)."""
        picture = _rgb(image)
        short, box = int(self.size / self.crop), []
        for side in picture.size:
            scaled = self.size if self.stretch else short * side // min(picture.size)
            start = (math.floor if self.floor else round)((scaled - self.size) / 2)
            box.append((start * side / scaled, (start + self.size) * side / scaled))
        corners = [*zip(*box, strict=True)]
        square = picture.resize(
            (self.size, self.size), _FILTERS.index(self.interpolation), corners[0] + corners[1]
        )
        pixels = (np.asarray(square) / 255 - self.mean) / self.std
        return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def _rgb(image: Any) -> Any:
    images = library("PIL.Image")
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            return _rgb(file)
    if isinstance(image, io.IOBase):
        try:
            (opened := images.open(image)).load()
        except (OSError, ValueError, SyntaxError, images.DecompressionBombError) as error:
            known = "" if isinstance(error, images.UnidentifiedImageError) else f": {error}"
            name = getattr(image, "name", "the file")
            raise pt.ArgumentError(f"{name} is damaged, or is no picture{known}") from None
        return _rgb(opened)
    if not isinstance(image, images.Image):
        try:
            array = np.asarray(image)
        except ValueError:
            raise pt.ShapeError("the rows of a picture must be of one length") from None
        if array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
            raise pt.DTypeError(
                "a picture is a file, a Pillow image or uint8 (height, width, 3), "
                f"not {array.dtype} {array.shape}"
            )
        image = images.fromarray(array)
    if 0 in image.size:
        raise pt.ShapeError("the picture is empty")
    deep = image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM")
    image = library("PIL.ImageOps").exif_transpose(image)
    if deep:  # Pillow would clip 16 bits, not scale them.
        image = images.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise pt.DTypeError("a picture of 32 bits a pixel has no known range: convert it to uint8")
    return image.convert("RGB")


def of_timm(settings: Settings) -> Preprocessing:
    settings.choice("crop_mode", ["center"])
    channels, height, width = settings.several("input_size", int, 3, [3, 224, 224])
    if channels != 3 or height != width:
        raise ModelError(f"{settings.where}: only square pictures of three channels are prepared")
    return Preprocessing(
        size=height,
        crop=settings.get("crop_pct", float, 0.875),
        interpolation=settings.get("interpolation", str, "bicubic"),
        mean=settings.several("mean", float, 3, Preprocessing.mean),
        std=settings.several("std", float, 3, Preprocessing.std),
    )


def of_transformers(settings: Settings) -> Preprocessing:
    """With no settings at all, those that Microsoft's ResNets were trained with."""
    if not settings.values:
        return Preprocessing(floor=True, interpolation="bicubic")
    for key in ("image_processor_type", "feature_extractor_type"):
        if not (kind := settings.get(key, str, "ConvNext")).startswith("ConvNext"):
            raise ModelError(f"{settings.where}: Polytape has only ConvNext's, and not {kind}")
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
    return settings.several(key, float, 3, [0.5] * 3)
