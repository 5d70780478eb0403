"""The checks of a range and of a conversion, and the op that reports any failed check."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from polytape import kernel as k
from polytape import op
from polytape._base.dtypes import DType, Spec, finfo, float32, int32, is_half, kind
from polytape._base.errors import DTypeError
from polytape._base.op import Template
from polytape._compiler.checks import WORD
from polytape._device import Limits
from polytape._ops.arguments import check_type
from polytape._ops.logic import isfinite
from polytape._ops.rounding import trunc
from polytape._tape.graph import Graph
from polytape._templates.map import each_unit
from polytape._tensor.checks import Bounds, Check, bounds_of
from polytape._tensor.tensor import Tensor


def check(
    *, validate: Callable[..., object], is_proved: Callable[..., bool]
) -> Callable[[Callable[..., Tensor]], Check]:
    """Decorates the function that says where a `Check` fails."""
    return lambda failed: Check(failed, validate, is_proved)


def _validate_range(x: Spec, *, low: int, high: int, ignore: int | None = None) -> None:
    op.check_kinds("uif", x)
    check_type(low, int)
    check_type(high, int)
    check_type(ignore, int, type(None))


def _is_within(
    specs: Sequence[Spec], bounds: Sequence[Bounds], *, low: int, high: int, **_: Any
) -> bool:
    return bounds[0] is not None and low <= bounds[0][0] and bounds[0][1] <= high


@check(validate=_validate_range, is_proved=_is_within)
def check_range(x: Tensor, *, low: int, high: int, ignore: int | None = None) -> Tensor:
    """Fails for an element below `low` or above `high`, unless it equals `ignore`. NaN passes."""
    least, greatest = bounds_of(x.dtype) or (-np.inf, np.inf)
    if low > greatest or high < least:
        return x == x
    outside = [x < low] if low > least else []
    if high < greatest:
        outside.append(x > high)
    failed = functools.reduce(operator.or_, outside)
    return failed & (x != ignore) if ignore is not None and least <= ignore <= greatest else failed


def _validate_cast(x: Spec, *, dtype: DType) -> None:
    check_type(dtype, np.dtype)


def _cast_is_safe(specs: Sequence[Spec], bounds: Sequence[Bounds], *, dtype: DType) -> bool:
    source, given, room = specs[0].dtype, bounds[0], bounds_of(dtype)
    if room is not None:
        return given is not None and room[0] <= given[0] and given[1] <= room[1]
    largest = float(finfo(source).max) if given is None else max(map(abs, given))
    return largest <= float(finfo(dtype).max) and (kind(source) != "c" or kind(dtype) == "c")


@check(validate=_validate_cast, is_proved=_cast_is_safe)
def check_cast(x: Tensor, *, dtype: DType) -> Tensor:
    """Fails for an element that loses more in `dtype` than a float does by rounding."""
    if kind(x.dtype) == "c" and kind(dtype) != "c":
        return (x.imag != 0) | check_cast.failed(x.real, dtype=dtype)
    if (room := bounds_of(dtype)) is None:
        return isfinite(x) & ~isfinite(x.astype(dtype))
    low, high = room
    if kind(x.dtype) != "f":
        return check_range.failed(x, low=low, high=high)
    x = x.astype(float32) if is_half(x.dtype) else x
    return (x != trunc(x)) | (x < float(low)) | (x >= float(high + 1))


def _word_rule(word: Spec, numbers: Spec, base: Spec, /) -> Spec:
    if word != WORD or base != WORD or numbers.dtype != int32 or not numbers.size:
        raise DTypeError(f"takes a word, some numbers and a base of int32, not {word}, {numbers}")
    return word


def _word_reference(word: np.ndarray, numbers: np.ndarray, base: np.ndarray) -> np.ndarray:
    return base + numbers.max() if word == 0 and numbers.max() > 0 else word


def _word_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    if dtype == int32:
        for name, word, number in (("failed", 0, 3), ("passed", 0, 0), ("already-set", 5, 3)):
            numbers = np.where(np.arange(700) % 300 == 299, number, 0).astype(int32)
            operands = np.array(word, int32), numbers, np.array(40, int32)
            yield op.Sample(name, operands, exact=True)


def _word_candidates(body: Graph, limits: Limits) -> list[k.Candidate]:
    """A thread for each number. Those that find one all store the same, so none needs an atomic."""
    command = body.commands[-1]
    _, numbers, base = command.operands

    def visit(fused: k.Fused, flat: k.Index) -> None:
        number, word = fused.at(numbers, flat), fused.memory[command.result]
        with k.when(number > 0), k.when(word.load(0) == 0):
            word.store(0, fused.at(base, k.Index()) + number)

    part = each_unit(body, body.values[numbers].size, limits, visit)
    return [k.Candidate("error-word", (replace(part, pointwise=True),))]


# If `word` is 0 and some of `numbers` are positive, which must all be equal: `base` plus that.
set_error_word = op.Op(
    "set_error_word",
    _word_rule,
    _word_reference,
    Template(_word_candidates, reads=(1,), patch=True),
    _word_samples,
    "i",
)
