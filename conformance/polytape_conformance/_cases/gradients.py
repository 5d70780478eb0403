"""Checks an op's VJP against finite differences, and a device's gradients against the reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample
from polytape_conformance._cases.samples import apply_op, reference_of, specs_of
from polytape_conformance._compare import compare, expect, is_inexact, widened

_STEP = 1e-6


def check_gradients(
    op: Op, smooth: list[Sample], wide: list[Sample], reference: pt.Engine, device: pt.Engine
) -> None:
    """Check the gradients of `op` with respect to each floating-point operand.

    The `smooth` samples are checked along a random direction. The `wide` samples belong to an
    elementwise op, cover a wide range of magnitudes, and are checked element by element.
    """
    rng, samples = np.random.default_rng(0), [*smooth, *wide]
    cotangents = [[pt.op.random_array(rng, *spec) for spec in specs_of(op, s)] for s in smooth]
    cotangents += [[np.ones(*spec) for spec in specs_of(op, sample)] for sample in wide]

    def gradients(operands: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
        found = []
        for sample, row, weights in zip(samples, operands, cotangents, strict=True):
            row = [pt.asarray(x, requires_grad=is_inexact(x.dtype)) for x in row]
            loss = _weighted_sum(apply_op(op, sample, row), weights)
            found.append(pt.grad(loss, [x for x in row if x.requires_grad]))
        return found

    with reference.activate():
        on_reference = gradients(
            [list(map(widened, sample.operands)) for sample in samples], cotangents
        )
    with device.activate():
        on_device = pt.jit(gradients)([sample.operands for sample in samples], cotangents)
    for number, (sample, weights) in enumerate(zip(samples, cotangents, strict=True)):
        floats = [i for i, x in enumerate(sample.operands) if is_inexact(x.dtype)]
        for position, *pair in zip(floats, on_reference[number], on_device[number], strict=True):
            exact, found = (tensor.numpy() for tensor in pair)
            what = f"the sample {sample.name}: the gradient of operand {position}"
            if number >= len(smooth):
                _check_each_element(what, op, sample, position, exact, found)
                continue
            direction = pt.op.random_array(rng, exact.shape, exact.dtype)
            ends = [_perturbed(op, sample, position, sign * _STEP * direction) for sign in (1, -1)]
            slope = _weighted_sum([a - b for a, b in zip(*ends, strict=True)], weights) / (
                2 * _STEP
            )
            analytic = (exact.conj() * direction).real.sum()
            close = abs(analytic - slope) <= 1e-5 * (1 + abs(slope))
            expect(close, f"{what} gives a slope of {analytic}, and finite differences {slope}")
            terms = max(sample.terms, 4) * max(weights[0].size // max(exact.size, 1), 1)
            compare(what, found, exact, terms)


def _check_each_element(
    what: str, op: Op, sample: Sample, position: int, exact: np.ndarray, found: np.ndarray
) -> None:
    """Check that the VJP is correct, and the device's gradient is finite, at each element.

    Elements are left out where the op is not smooth, or is close to overflowing float32.
    """
    step = _STEP * np.abs(widened(sample.operands[position]))
    with np.errstate(all="ignore"):
        low, middle, high = (
            _perturbed(op, sample, position, sign * step)[0] for sign in (-1, 0, 1)
        )
        left, right = (middle - low) / step, (high - middle) / step
        slope, noise = (left + right) / 2, 1e-14 * (abs(middle) + 1) / step
        checkable = (abs(left - right) <= 1e-4 * abs(slope) + noise) & (
            abs(middle) + abs(slope) < 1e30
        )
        vjp_matches = abs(exact - slope) <= 1e-3 * abs(slope) + noise
        # A step function looks smooth across many jumps, so agreement at a finer step also counts.
        fine = step * 1e-5
        near = [(_perturbed(op, sample, position, h)[0] - middle) / h for h in (fine, -fine)]
        vjp_matches |= (
            np.minimum(*abs(exact - near)) <= 1e-3 * abs(exact) + 1e-15 * abs(middle) / fine
        )
    for wrong, given in (
        (checkable & ~vjp_matches, exact),
        (checkable & ~np.isfinite(found), found),
    ):
        for i in np.flatnonzero(wrong)[:1]:
            at = ", ".join(str(x.flat[i]) for x in sample.operands)
            expect(
                False, f"{what} is {given.flat[i]} at {at}; finite differences give {slope.flat[i]}"
            )


def _perturbed(op: Op, sample: Sample, position: int, by: np.ndarray) -> list[Any]:
    """Evaluate the reference in 64 bits, with `by` added to one operand."""
    operands = list(map(widened, sample.operands))
    operands[position] = np.asarray(operands[position] + by)
    return reference_of(op, sample, operands)


def _weighted_sum(results: Sequence[Any], weights: Sequence[Any]) -> Any:
    """Return a real scalar loss that depends on every element of the floating-point results."""
    pairs = zip(results, weights, strict=True)
    return sum((y * w).real.sum() for y, w in pairs if is_inexact(y.dtype))
