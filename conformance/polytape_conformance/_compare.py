"""Compares results within the suite's tolerance, and reports the worst element.

Every element is compared separately. Integers, bools, NaNs, infinities and the results of exact
ops must be equal, though +0 equals -0. Any other element y may differ by the sum of:

- 16 * eps * |y|, where eps is that of float32, or of float64 for that dtype;
- the smallest normal number, because devices may flush subnormals to zero;
- for a sum of n terms, 4 * sqrt(n) * eps * s, where s is the sample's scale, or else the result's
  largest element;
- for fp16 and bf16, that dtype's epsilon times |y|, or times |y| + s for a sum.

A complex number is measured by its modulus. If it should not be finite, any non-finite value
passes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import polytape as pt
from polytape_conformance._harness import Mismatch

ULPS = 16  # The error that OpenCL allows in its least accurate functions.
HALF_ULPS = 1  # fp16 and bf16 are computed in float32 and rounded once.


def is_inexact(dtype: np.dtype) -> bool:
    return pt.isdtype(dtype, ("real floating", "complex floating"))


def widened(x: np.ndarray) -> np.ndarray:
    """Convert floats to float64 and complex numbers to complex128. Other dtypes are unchanged."""
    return x.astype(pt.result_type(x.dtype, pt.float64)) if is_inexact(x.dtype) else x


def compare(
    what: str,
    found: np.ndarray,
    expected: ArrayLike,
    terms: int = 0,
    *,
    scale: ArrayLike | None = None,
    exact: bool = False,
    operands: Sequence[np.ndarray] = (),
) -> None:
    """Raise Mismatch unless every element is within the tolerance.

    Args:
        what: The start of the error message.
        found: The device's result.
        expected: The correct result, preferably in 64 bits.
        terms: The number of terms in the longest sum behind an element.
        scale: The magnitude of those terms. The default is the largest expected element.
        exact: Allow no rounding error.
        operands: An elementwise op's operands, to report with the worst element.
    """
    expected = np.asarray(expected)
    if found.shape != expected.shape:
        raise Mismatch(f"{what}: the shape is {found.shape}, and should be {expected.shape}")
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype)
        if is_inexact(found.dtype):
            target = rounded if exact or not is_inexact(expected.dtype) else expected
            excess = _excess(found, widened(target), widened(rounded), terms, scale, exact)
        else:  # Compare bools as bytes, so that poisoned memory does not count as True.
            excess = (found.view(np.uint8) if found.dtype == bool else found) != rounded
    if excess.any():
        worst = tuple(map(int, np.unravel_index(excess.argmax(), found.shape)))
        given = ", ".join(str(np.broadcast_to(x, found.shape)[worst]) for x in operands)
        factor = f", {excess[worst]:.3g} times the tolerance" if 1 < excess[worst] < 1e6 else ""
        raise Mismatch(
            f"{what}: {np.count_nonzero(excess)} of {found.size} elements are wrong; the worst, "
            f"at {worst}, is {found[worst]!s} and should be {expected[worst]!s}{factor}"
            + (f", for {given}" if given else "")
        )


def _excess(
    found: np.ndarray,
    expected: np.ndarray,
    rounded: np.ndarray,
    terms: int,
    scale: Any,
    exact: bool,
) -> np.ndarray:
    """Return each error as a multiple of the tolerance, or 0 where it is within the tolerance."""
    stored, computed = pt.finfo(found.dtype), pt.finfo(pt.result_type(found.dtype, pt.float32))
    found, finite = widened(found), np.isfinite(rounded)
    size = np.where(finite, np.abs(expected), 0)
    scale = size.max(initial=0) if scale is None else scale
    allowed = computed.eps * (ULPS * size + 4 * math.sqrt(terms) * scale)
    if stored.bits == 16:
        magnitude = size + stored.smallest_normal + (scale if terms else 0)
        allowed += stored.eps * HALF_ULPS * magnitude
    allowed = computed.smallest_normal if exact else allowed + computed.smallest_normal
    error = np.nan_to_num(np.abs(found - expected), nan=np.inf)
    if found.dtype.kind == "c":  # Either part of a non-finite complex number may be the NaN.
        nonfinite_matches = ~np.isfinite(found)
    else:
        nonfinite_matches = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    return np.where(
        finite,
        np.where(error > allowed, error / allowed, 0),
        np.where(nonfinite_matches, 0, np.inf),
    )


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)
