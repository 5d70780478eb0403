"""The tolerance, and the report of the worst element."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

import polytape as pt
from polytape_conformance._harness import Mismatch

ULPS = 16  # What OpenCL allows its least accurate functions.
HALF_ULPS = 1  # A half is computed in float32, and then rounded.


def is_inexact(dtype: np.dtype) -> bool:
    return pt.isdtype(dtype, ("real floating", "complex floating"))


def widened(x: np.ndarray) -> np.ndarray:
    """Floats in float64, complex numbers in complex128, and all else as it is."""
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
    """Raises a Mismatch unless each element is within the tolerance of `docs/conformance.md`.

    The `operands` of an elementwise op are shown with the worst element.
    """
    expected = np.asarray(expected)
    if found.shape != expected.shape:
        raise Mismatch(f"{what}: the shape is {found.shape}, and should be {expected.shape}")
    with np.errstate(all="ignore"):
        rounded = expected.astype(found.dtype)
        if is_inexact(found.dtype):
            target = rounded if exact or not is_inexact(expected.dtype) else expected
            excess = _excess(found, widened(target), widened(rounded), terms, scale, exact)
        else:  # A bool that was never written must not pass for True.
            excess = (found.view(np.uint8) if found.dtype == bool else found) != rounded
    if excess.any():
        worst = tuple(map(int, np.unravel_index(excess.argmax(), found.shape)))
        given = ", ".join(str(np.broadcast_to(x, found.shape)[worst]) for x in operands)
        far = f", {excess[worst]:.3g} times the tolerance" if 1 < excess[worst] < 1e6 else ""
        raise Mismatch(
            f"{what}: {np.count_nonzero(excess)} of {found.size} elements are wrong; the worst, "
            f"at {worst}, is {found[worst]!s} and should be {expected[worst]!s}{far}"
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
    """Each error as a multiple of what is allowed, or 0 where it is allowed."""
    stored, computed = pt.finfo(found.dtype), pt.finfo(pt.result_type(found.dtype, pt.float32))
    found, finite = widened(found), np.isfinite(rounded)
    size = np.where(finite, np.abs(expected), 0)
    scale = size.max(initial=0) if scale is None else scale
    allowed = computed.eps * (ULPS * size + 4 * math.sqrt(terms) * scale)
    if stored.bits == 16:
        allowed += stored.eps * HALF_ULPS * (size + stored.smallest_normal + scale * bool(terms))
    allowed = allowed * (not exact) + computed.smallest_normal
    error = np.nan_to_num(np.abs(found - expected), nan=np.inf)
    if found.dtype.kind == "c":  # Which part of such a number is infinite or NaN is left open.
        special = ~np.isfinite(found)
    else:
        special = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
    return np.where(
        finite, np.where(error > allowed, error / allowed, 0), np.where(special, 0, np.inf)
    )


def expect(condition: object, message: str) -> None:
    if not condition:
        raise Mismatch(message)
