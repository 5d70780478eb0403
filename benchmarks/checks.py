"""Checks the results of a contender's first steps against the correct ones."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from benchmarks.answers import CHECKED_STEPS, checked_rows
from benchmarks.contender import Contender, Step
from benchmarks.inputs import Inputs


class Observed(NamedTuple):
    """The losses or a sample of the last result, and the change of the watched weight."""

    values: np.ndarray
    change: np.ndarray | None = None


def observe(contender: Contender, given: Inputs, step: Step, first: object) -> Observed:
    """Run the remaining checked steps. `first` is the result of the step that has already run."""
    workload = contender.workload
    if workload.trains:
        losses = [float(contender.fetch(first))]
        losses += [float(contender.fetch(step())) for _ in range(CHECKED_STEPS - 1)]
        key = workload.watched
        change = contender.weight(key) - given.weights[key] if key else None
        return Observed(np.array(losses), change)
    for _ in range(CHECKED_STEPS - 1):
        result = step()
    token, result = result if isinstance(result, tuple) else (None, result)
    values = contender.fetch(result)
    if not np.isfinite(values).all():
        raise ArithmeticError("the result is not finite")
    if token is not None:
        logits, tokens = values.reshape(-1, values.shape[-1]), contender.fetch(token).ravel()
        if (logits[np.arange(len(logits)), tokens] != logits.max(1)).any():
            raise ArithmeticError("a token is not that of the largest logit")
    return Observed(checked_rows(values))


def check(found: Observed, expected: Observed, contender: Contender) -> dict[str, float]:
    workload = contender.workload
    tolerance = workload.tolerance * contender.tolerance_factor
    errors = {
        "relative_error": relative_error("the result", found.values, expected.values, tolerance)
    }
    if found.change is not None and expected.change is not None:
        errors["change_error"] = relative_error(
            "the weight's change", found.change, expected.change, workload.change_tolerance
        )
    return errors


def relative_error(what: str, found: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    """Return the norm of the error over that of `expected`, or raise if it exceeds `tolerance`."""
    if found.shape != expected.shape:
        raise ArithmeticError(f"{what} has the shape {found.shape}, not {expected.shape}")
    # Avoid np.linalg.norm, because BLAS's threads would keep spinning during the timing.
    error = float(np.sqrt((abs(found - expected) ** 2).sum() / (abs(expected) ** 2).sum()))
    if not error <= tolerance:
        raise ArithmeticError(f"{what} has a relative error of {error:.1e}, above {tolerance:.1e}")
    return error
