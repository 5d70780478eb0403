"""Device-side checks of ranges and casts, and the op that reports a failed check.

A failed check sets the engine's error word. The first read after a check fetches that word too, in
the same transfer if the tensor has at most 4 KiB.
"""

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
from polytape._base.symbolic.bounds import always_at_most
from polytape._base.symbolic.sizes import is_static
from polytape._compiler.graph.checks import WORD
from polytape._device_spec import DeviceSpec
from polytape._ops.arguments import check_type
from polytape._ops.elementwise.comparison import isfinite
from polytape._ops.elementwise.rounding import trunc
from polytape._tape.graph import Graph
from polytape._templates.elementwise import per_thread_part
from polytape._tensor.checks import Bounds, Check, bounds_of
from polytape._tensor.tensor import Tensor


def check(
    *, validate: Callable[..., object], is_proved: Callable[..., bool]
) -> Callable[[Callable[..., Tensor]], Check]:
    """Return a decorator that makes a `Check` from a function that marks the failing elements."""
    return lambda failed: Check(failed, validate, is_proved)


def _validate_range(x: Spec, *, low: int, high: int, ignore: int | None = None) -> None:
    op.check_kinds("uif", x)
    check_type(low, int)
    check_type(high, int)
    check_type(ignore, int, type(None))


def _is_within(
    specs: Sequence[Spec], bounds: Sequence[Bounds], *, low: int, high: int, **_: Any
) -> bool:
    if bounds[0] is None:
        return False
    return always_at_most(low, bounds[0][0]) and always_at_most(bounds[0][1], high)


@check(validate=_validate_range, is_proved=_is_within)
def check_range(x: Tensor, *, low: int, high: int, ignore: int | None = None) -> Tensor:
    """Fail for an element below `low` or above `high`, unless it equals `ignore`. NaN passes."""
    if kind(x.dtype) in "ui" and x.dtype.itemsize < 4 and not is_static((low, high)):
        x = x.astype(int32)  # Or else the code would differ for bounds beyond its range.
    smallest, largest = bounds_of(x.dtype) or (-np.inf, np.inf)
    if low > largest or high < smallest:
        return x == x
    outside = [x < low] if low > smallest else []
    if high < largest:
        outside.append(x > high)
    failed = functools.reduce(operator.or_, outside) if outside else x != x
    return (
        failed & (x != ignore) if ignore is not None and smallest <= ignore <= largest else failed
    )


def _validate_cast(x: Spec, *, dtype: DType) -> None:
    check_type(dtype, np.dtype)


def _cast_is_safe(specs: Sequence[Spec], bounds: Sequence[Bounds], *, dtype: DType) -> bool:
    source, source_range, target_range = specs[0].dtype, bounds[0], bounds_of(dtype)
    if target_range is not None:
        return (
            source_range is not None
            and target_range[0] <= source_range[0]
            and source_range[1] <= target_range[1]
        )
    if not is_static(source_range):
        source_range = bounds_of(source)
    largest = float(finfo(source).max) if source_range is None else max(map(abs, source_range))
    return largest <= float(finfo(dtype).max) and (kind(source) != "c" or kind(dtype) == "c")


@check(validate=_validate_cast, is_proved=_cast_is_safe)
def check_cast(x: Tensor, *, dtype: DType) -> Tensor:
    """Fail for an element that `dtype` cannot represent. Rounding between floats is allowed."""
    if kind(x.dtype) == "c" and kind(dtype) != "c":
        return (x.imag != 0) | check_cast.failed(x.real, dtype=dtype)
    target_range = bounds_of(dtype)
    if target_range is None:
        return isfinite(x) & ~isfinite(x.astype(dtype))
    low, high = target_range
    if kind(x.dtype) != "f":
        return check_range.failed(x, low=low, high=high)
    x = x.astype(float32) if is_half(x.dtype) else x
    return (x != trunc(x)) | (x < float(low)) | (x >= float(high + 1))


def _infer_word(word: Spec, numbers: Spec, base: Spec, /) -> Spec:
    if word != WORD or base != WORD or numbers.dtype != int32 or not numbers.size:
        raise DTypeError(
            f"needs an int32 error word, int32 check numbers and an int32 base, not {word}, "
            f"{numbers} and {base}"
        )
    return word


def _word_reference(word: np.ndarray, numbers: np.ndarray, base: np.ndarray) -> np.ndarray:
    return base + numbers.max() if word == 0 and numbers.max() > 0 else word


def _word_samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
    if dtype == int32:
        for name, word, number in (("failed", 0, 3), ("passed", 0, 0), ("already-set", 5, 3)):
            numbers = np.where(np.arange(700) % 300 == 299, number, 0).astype(int32)
            operands = np.array(word, int32), numbers, np.array(40, int32)
            yield op.Sample(name, operands, exact=True)


def _word_candidates(body: Graph, limits: DeviceSpec) -> list[k.Candidate]:
    """Use one thread for each number. Writers all store the same value, so no atomic is needed."""
    command = body.commands[-1]
    _, numbers, base = command.operands

    def visit(fused: k.Fused, flat: k.Index) -> None:
        number, word = fused.at(numbers, flat), fused.memory[command.result]
        with k.when(number > 0), k.when(word.load(0) == 0):
            word.store(0, fused.at(base, k.Index()) + number)

    part = per_thread_part(body, body.values[numbers].size, limits, visit)
    return [k.Candidate("error-word", (replace(part, pointwise=True),))]


# Records the first failed check. `numbers` is 0 where a check passed and that check's number where
# it failed. If `word` is still 0 and a check failed, the result is `base` plus that number.
set_error_word = op.Op(
    "set_error_word",
    _infer_word,
    _word_reference,
    Template(_word_candidates, reads=(1,), in_place=True),
    _word_samples,
    "i",
)
