"""The record of a check: an op with no results, for a fault that only the device can see."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base import errors
from polytape._base.dtypes import DType, Spec, kind
from polytape._base.op import Attrs
from polytape._tape.origin import MAX_TEXT, shown
from polytape._tensor.dispatch import TensorOp, apply
from polytape._tensor.tensor import Tensor

# The least and the greatest value that an integer tensor can have, or None for floats.
Bounds = tuple[int, int] | None

ERRORS: dict[str, type[errors.PolytapeError]] = {
    error.__name__: error
    for error in (errors.ArgumentError, errors.DTypeError, errors.IndexingError, errors.ShapeError)
}


@functools.cache
def bounds_of(dtype: DType) -> Bounds:
    """The range of a dtype, if it is bool or an integer."""
    if kind(dtype) in "ui":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if kind(dtype) == "b" else None


class Check(TensorOp):
    """Makes the engine's next read raise if `failed(*tensors, **attrs)` is true anywhere.

    Each command also has the attributes `error`, a key of `ERRORS`, and `message`, which the three
    functions do not get. `validate(*specs, **attrs)` raises for operands that the check does not
    take, and `is_proved(specs, bounds, **attrs)` tells if it cannot fail. An engine rewrites
    checks as ordinary commands, so no backend sees one and its reference does nothing.
    """

    def __init__(
        self,
        failed: Callable[..., Tensor],
        validate: Callable[..., object],
        is_proved: Callable[..., bool],
    ) -> None:
        def rule(*specs: Spec, error: str, message: str, **attrs: Any) -> list[Spec]:
            if not (isinstance(error, str) and error in ERRORS):
                raise errors.DTypeError(f"the error is one of {', '.join(ERRORS)}")
            if not (isinstance(message, str) and message == shown(message)):
                raise errors.DTypeError(f"the message is up to {MAX_TEXT} printable characters")
            validate(*specs, **attrs)
            return []

        super().__init__(failed.__name__, rule, lambda *_, **__: (), None, effects=True)
        self.failed, self._is_proved, self.__doc__ = failed, is_proved, failed.__doc__

    def __call__(
        self, *operands: Tensor, error: type[Exception], message: str, **attrs: Any
    ) -> None:
        """Queue the check, unless the operands' types show that it holds."""
        specs = [x.spec for x in operands]
        if not self.is_proved(specs, [bounds_of(x.dtype) for x in specs], attrs):
            attrs |= {"error": error.__name__, "message": shown(message)}
            apply(self, [x.detach() for x in operands], attrs)

    def is_proved(self, specs: Sequence[Spec], bounds: Sequence[Bounds], attrs: Attrs) -> bool:
        """Whether it holds for all operands within these bounds."""
        return not all(spec.size for spec in specs) or self._is_proved(specs, bounds, **attrs)


def condition_of(attrs: Attrs) -> dict[str, Any]:
    """A check's attributes without those that only word its error."""
    return {name: value for name, value in attrs.items() if name not in ("error", "message")}
