"""Colour conversion matrices, as 4x4 affine maps to and from RGB in the range 0 to 255."""

from __future__ import annotations

import numpy as np

# The luma coefficients Kr and Kb.
MATRICES = {
    "bt601": (0.299, 0.114),
    "bt709": (0.2126, 0.0722),
    "bt2020": (0.2627, 0.0593),
    "smpte240m": (0.212, 0.087),
    "fcc": (0.30, 0.11),
}
# The black level, the luma excursion and the chroma excursion.
RANGES = {"full": (0, 255, 255), "limited": (16, 219, 224)}


def encoding(matrix: str, range: str) -> np.ndarray:
    """Return the matrix from RGB to YCbCr."""
    (kr, kb), (black, luma_steps, chroma_steps) = MATRICES[matrix], RANGES[range]
    luma = np.array([kr, 1 - kr - kb, kb])
    cb, cr = ([0, 0, 1] - luma) / (2 - 2 * kb), ([1, 0, 0] - luma) / (2 - 2 * kr)
    affine = np.eye(4)
    affine[:3, :3] = np.array([luma * luma_steps, cb * chroma_steps, cr * chroma_steps]) / 255
    affine[:3, 3] = black, 128, 128
    return affine


def decoding(matrix: str, range: str) -> np.ndarray:
    return np.linalg.inv(encoding(matrix, range))


def from_gray(range: str) -> np.ndarray:
    """Return the matrix from gray to RGB, which reads only the first component."""
    black, steps, _ = RANGES[range]
    return np.array([[255 / steps, 0, 0, -255 * black / steps]] * 3 + [[0, 0, 0, 1]])
