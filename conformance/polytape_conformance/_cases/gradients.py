"""Holds a gradient rule to finite differences on the reference, and a device to that rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Op, Sample
from polytape_conformance._cases.samples import applied, reference_of, specs_of
from polytape_conformance._compare import compare, expect, is_inexact, widened

_STEP = 1e-6


def check_gradients(
    op: Op, smooth: list[Sample], wide: list[Sample], reference: pt.Engine, device: pt.Engine
) -> None:
    """`wide` samples are an elementwise op's, with operands of one shape and of any size."""
    rng, samples = np.random.default_rng(0), [*smooth, *wide]
    seeds = [[pt.op.random_array(rng, *spec) for spec in specs_of(op, s)] for s in smooth]
    seeds += [[np.ones(*spec) for spec in specs_of(op, sample)] for sample in wide]

    def gradients(operands: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
        found = []
        for sample, row, weights in zip(samples, operands, seeds, strict=True):
            row = [pt.asarray(x, requires_grad=is_inexact(x.dtype)) for x in row]
            loss = _weighed(applied(op, sample, row), weights)
            found.append(pt.grad(loss, [x for x in row if x.requires_grad]))
        return found

    with reference.activate():
        by_rule = gradients([list(map(widened, sample.operands)) for sample in samples], seeds)
    with device.activate():
        on_device = pt.jit(gradients)([sample.operands for sample in samples], seeds)
    for number, (sample, weights) in enumerate(zip(samples, seeds, strict=True)):
        floats = [i for i, x in enumerate(sample.operands) if is_inexact(x.dtype)]
        for position, *pair in zip(floats, by_rule[number], on_device[number], strict=True):
            exact, found = (tensor.numpy() for tensor in pair)
            what = f"the sample {sample.name}: the gradient of operand {position}"
            if number >= len(smooth):
                _check_each_element(what, op, sample, position, exact, found)
                continue
            direction = pt.op.random_array(rng, exact.shape, exact.dtype)
            ends = [_moved(op, sample, position, sign * _STEP * direction) for sign in (1, -1)]
            slope = _weighed([a - b for a, b in zip(*ends, strict=True)], weights) / (2 * _STEP)
            claimed = (exact.conj() * direction).real.sum()
            close = abs(claimed - slope) <= 1e-5 * (1 + abs(slope))
            expect(close, f"{what} gives a slope of {claimed}, and finite differences {slope}")
            terms = max(sample.terms, 4) * max(weights[0].size // max(exact.size, 1), 1)
            compare(what, found, exact, terms)


def _check_each_element(
    what: str, op: Op, sample: Sample, position: int, exact: np.ndarray, found: np.ndarray
) -> None:
    """Where the op is smooth and well within float32, the rule is right and the device finite."""
    step = _STEP * np.abs(widened(sample.operands[position]))
    with np.errstate(all="ignore"):
        low, middle, high = (_moved(op, sample, position, sign * step)[0] for sign in (-1, 0, 1))
        left, right = (middle - low) / step, (high - middle) / step
        slope, noise = (left + right) / 2, 1e-14 * (abs(middle) + 1) / step
        tame = (abs(left - right) <= 1e-4 * abs(slope) + noise) & (abs(middle) + abs(slope) < 1e30)
        right_rule = abs(exact - slope) <= 1e-3 * abs(slope) + noise
        # A staircase looks smooth to a step that spans many stairs, so a finer one may overrule.
        fine = step * 1e-5
        near = [(_moved(op, sample, position, h)[0] - middle) / h for h in (fine, -fine)]
        right_rule |= (
            np.minimum(*abs(exact - near)) <= 1e-3 * abs(exact) + 1e-15 * abs(middle) / fine
        )
    for wrong, given in ((tame & ~right_rule, exact), (tame & ~np.isfinite(found), found)):
        for i in np.flatnonzero(wrong)[:1]:
            at = ", ".join(str(x.flat[i]) for x in sample.operands)
            expect(
                False, f"{what} is {given.flat[i]} at {at}; finite differences give {slope.flat[i]}"
            )


def _moved(op: Op, sample: Sample, position: int, by: np.ndarray) -> list[Any]:
    """The reference in 64 bits, with one operand changed a little."""
    operands = list(map(widened, sample.operands))
    operands[position] = np.asarray(operands[position] + by)
    return reference_of(op, sample, operands)


def _weighed(results: Sequence[Any], weights: Sequence[Any]) -> Any:
    """A real number that depends on every element of the results that have gradients."""
    pairs = zip(results, weights, strict=True)
    return sum((y * w).real.sum() for y, w in pairs if is_inexact(y.dtype))
