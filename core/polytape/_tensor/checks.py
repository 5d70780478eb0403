"""Device-side assertions: ops with no results, for errors that depend on a tensor's values."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base import errors
from polytape._base.dtypes import DType, Spec, kind
from polytape._base.op import Attrs
from polytape._base.symbolic.guards import scope
from polytape._base.symbolic.sizes import is_static
from polytape._tape.origin import MAX_TEXT, sanitize
from polytape._tensor.dispatch import TensorOp, apply
from polytape._tensor.tensor import Tensor

# The minimum and maximum that an integer tensor can hold, or None for floats.
Bounds = tuple[int, int] | None

ERRORS: dict[str, type[errors.PolytapeError]] = {
    error.__name__: error
    for error in (errors.ArgumentError, errors.DTypeError, errors.IndexingError, errors.ShapeError)
}


@functools.cache
def bounds_of(dtype: DType) -> Bounds:
    """Return the range of a bool or integer dtype, and None for any other."""
    if kind(dtype) in "ui":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return (0, 1) if kind(dtype) == "b" else None


class Check(TensorOp):
    """An op that makes the engine's next read raise if a condition is true for any element.

    Each command also has the attributes `error`, a key of `ERRORS`, and `message`. These two are
    not passed to the functions below. The engine rewrites checks into ordinary commands, so no
    backend sees one, and its reference does nothing.

    Args:
        failed: `failed(*tensors, **attrs)` returns the condition.
        validate: `validate(*specs, **attrs)` raises for operands that the check does not accept.
        is_proved: `is_proved(specs, bounds, **attrs)` returns whether the check cannot fail.
    """

    def __init__(
        self,
        failed: Callable[..., Tensor],
        validate: Callable[..., object],
        is_proved: Callable[..., bool],
    ) -> None:
        def rule(*specs: Spec, error: str, message: str, **attrs: Any) -> list[Spec]:
            if not (isinstance(error, str) and error in ERRORS):
                raise errors.DTypeError(f"the error must be one of {', '.join(ERRORS)}")
            if not (isinstance(message, str) and message == sanitize(message)):
                raise errors.DTypeError(
                    f"the message must be up to {MAX_TEXT} printable characters"
                )
            validate(*specs, **attrs)
            return []

        super().__init__(failed.__name__, rule, lambda *_, **__: (), None, effects=True)
        self.failed, self._is_proved, self.__doc__ = failed, is_proved, failed.__doc__

    def __call__(
        self, *operands: Tensor, error: type[Exception], message: str, **attrs: Any
    ) -> None:
        """Queue the check, unless the operands' shapes and dtypes prove that it passes."""
        specs = [x.spec for x in operands]
        # A proof for dynamic sizes may need guards, so it is left to the compiler.
        is_dynamic = scope.get() is not None and not is_static((specs, attrs))
        if is_dynamic or not self.is_proved(specs, [bounds_of(x.dtype) for x in specs], attrs):
            attrs |= {"error": error.__name__, "message": sanitize(message)}
            apply(self, [x.detach() for x in operands], attrs)

    def is_proved(self, specs: Sequence[Spec], bounds: Sequence[Bounds], attrs: Attrs) -> bool:
        """Return whether the check passes for all operands within these bounds."""
        return not all(spec.size for spec in specs) or self._is_proved(specs, bounds, **attrs)


def condition_of(attrs: Attrs) -> dict[str, Any]:
    """Return a check's attributes, except for the error type and the message."""
    return {name: value for name, value in attrs.items() if name not in ("error", "message")}
