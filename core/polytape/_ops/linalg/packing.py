"""The formats of quantized weights, and packing and unpacking them on the host.

The codes of a row are packed into uint32 words, starting at the low bits, and each group of codes
has one scale. Tapes and checkpoints store this layout, so it must not change.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from polytape._base.dtypes import DType, float32, named, uint8, uint32

GROUP_STEP = 8  # A multiple of this many codes fills whole words in every format.
_CHUNK = 1 << 16  # Pack this many elements at a time, so that they stay in the CPU's cache.


@dataclass(frozen=True)
class Format:
    """A packed number format: two's complement integers, or small floats without infinities.

    Attributes:
        name: The name that tapes and checkpoints store.
        bits: The width of one code.
        peaks: The values that a group's largest weight may be scaled to. Packing tries each, and
            keeps the one with the least squared error.
        fraction: The number of mantissa bits, or 0 for an integer format.
        has_nan: Whether the code of the largest magnitude means NaN.
    """

    name: str
    bits: int
    peaks: tuple[float, ...]
    fraction: int = 0
    has_nan: bool = False

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @functools.cached_property
    def _numpy_dtype(self) -> DType:
        import ml_dtypes  # Imported here because it is slow to import.

        names = {"fp8": "float8_e4m3fn", "fp4": "float4_e2m1fn", "int4": "int4"}
        return np.dtype(getattr(ml_dtypes, names[self.name]) if self.name in names else self.name)

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """The value of each code."""
        return np.arange(1 << self.bits, dtype=uint8).view(self._numpy_dtype).astype(float32)

    def nearest(self, x: np.ndarray) -> np.ndarray:
        """Round to the nearest representable values, with ties to even."""
        x = np.clip(x, np.nanmin(self.numbers), np.nanmax(self.numbers))
        if not self.fraction:
            return np.rint(x)
        powers = (x.view(uint32) & 0x7F800000).view(float32)
        step = np.maximum(powers / (1 << self.fraction), self.numbers[1])
        return np.rint(x / step) * step

    def codes(self, nearest: np.ndarray) -> np.ndarray:
        """Encode values that are exactly representable."""
        encoded = nearest.astype(self._numpy_dtype if self.fraction else np.int8)
        return encoded.view(uint8) & ((1 << self.bits) - 1)


FORMATS = {
    format.name: format
    for format in (
        Format("int8", 8, (127,)),
        Format("int4", 4, (-8, -7, -7.5, -8.5)),
        Format("fp8", 8, (448,), fraction=3, has_nan=True),
        Format("fp4", 4, (6, 5.5, 6.5, 4), fraction=1),
    )
}


def pack(matrix: np.ndarray, format: Format, group: int) -> tuple[np.ndarray, np.ndarray]:
    """Quantize finite weights to packed words and bfloat16 scales, zero-padding the last group."""
    rows, columns = matrix.shape
    groups = -(-columns // group)
    words = np.empty((rows, groups * group // format.per_word), uint32)
    scales = np.empty((rows, groups), named("bfloat16"))
    step = max(1, _CHUNK // (groups * group))
    for first in range(0, rows, step):
        part = slice(first, first + step)
        x = np.pad(matrix[part].astype(float32), [(0, 0), (0, -columns % group)])
        nearest, scale = _fit(x.reshape(-1, group), format)
        codes = format.codes(nearest).reshape(len(x), -1)
        codes = codes if format.bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4
        words[part], scales[part] = codes.view("<u4"), scale.reshape(len(x), -1)
    return words, scales


def _fit(groups: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantized values and the scale with the least error, for each group."""
    largest = np.take_along_axis(groups, np.abs(groups).argmax(1, keepdims=True), 1)
    scales = np.stack([largest / peak for peak in format.peaks]).astype(named("bfloat16"))
    scales = scales.astype(float32)
    # A GPU may read a subnormal scale as zero.
    scales[np.abs(scales) < np.finfo(float32).smallest_normal] = 1
    scale = scales[0]
    if len(scales) > 1:
        errors = [_error(groups / s, format) * s.astype(float) ** 2 for s in scales]
        scale = np.take_along_axis(scales, np.argmin(errors, 0, keepdims=True), 0)[0]
    return format.nearest(groups / scale), scale


def _error(x: np.ndarray, format: Format) -> np.ndarray:
    difference = format.nearest(x) - x
    return np.einsum("ij,ij->i", difference, difference)[:, None]


def unpack(words: np.ndarray, scales: Any, format: Format) -> np.ndarray:
    """Dequantize whole groups, to float64 if the scales are float64 and otherwise to float32."""
    codes = np.ascontiguousarray(words, "<u4").view(uint8)
    table = format.numbers[:, None]
    if format.bits == 4:
        table = np.stack([np.tile(format.numbers, 16), np.repeat(format.numbers, 16)], -1)
    count = words.shape[-1] * format.per_word
    grouped = table.take(codes, 0).reshape(*scales.shape, count // scales.shape[-1])
    wide = scales if scales.dtype.itemsize > 2 else scales.astype(float32)
    return (grouped * wide[..., None]).reshape(*words.shape[:-1], count)
