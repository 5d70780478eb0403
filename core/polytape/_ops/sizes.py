"""Ops on dynamic sizes: their values as tensors, their guards, and reading them from data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, kind
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.op import Table
from polytape._base.symbolic.guards import RELATIONS
from polytape._base.symbolic.sizes import is_static
from polytape._ops.arguments import check_choice, check_type


class TableOp(op.Op):
    """An op without operands whose result, such as indices, the host computes from sizes."""

    def __init__(
        self,
        function: Callable[..., Any],
        rule: Callable[..., Spec],
        samples: op.Samples,
        kinds: str = "i",
    ) -> None:
        super().__init__(function.__name__.strip("_"), rule, function, Table(), samples, kinds)

    def __call__(self, **attrs: Any) -> Any:
        """Return a host array for static sizes, and record a command for dynamic ones."""
        if not is_static(attrs):
            return self.apply(**attrs)
        return np.asarray(self.reference(**attrs), self.infer([], attrs)[0].dtype)


def table(
    rule: Callable[..., Spec], *cases: dict[str, Any], kinds: str = "i"
) -> Callable[[Callable[..., Any]], TableOp]:
    """Define a `TableOp`. Each case is a sample's attributes, whose `dtype` the suite fills in."""

    def samples(rng: np.random.Generator, dtype: DType) -> Iterator[op.Sample]:
        for number, attrs in enumerate(cases):
            attrs = attrs | {"dtype": dtype} if "dtype" in attrs else attrs
            yield op.Sample(f"case-{number}", (), attrs, exact=True)

    return lambda function: TableOp(function, rule, samples, kinds)


def _infer_value(*, value: float, dtype: DType) -> Spec:
    check_type(value, int, float)
    check_type(dtype, np.dtype)
    if kind(dtype) in "ui" and isinstance(value, int):
        bounds = np.iinfo(dtype)
        if not bounds.min <= value <= bounds.max:
            raise DTypeError(f"{dtype} cannot hold {value}")
    elif kind(dtype) in "ui":
        raise DTypeError(f"{dtype} cannot hold the float {value}")
    return Spec((), dtype)


@table(_infer_value, {"value": 7, "dtype": None}, kinds="buifc")
def size_value(*, value: float, dtype: DType) -> np.ndarray:
    """A size, or a float that is computed from sizes, as a scalar."""
    with np.errstate(over="ignore"):
        return np.asarray(value, dtype)


def _infer_guard(*, difference: int, relation: str) -> list[Spec]:
    check_type(difference, int)
    check_choice(relation, tuple(RELATIONS), "the relation")
    return []


def _check_guard(*, difference: int, relation: str) -> None:
    if not RELATIONS[relation](difference):
        raise ShapeError(f"the tape needs {difference} {relation} 0")


# A tape holds only for the sizes at which `difference` stands in this relation to 0. The runtime
# checks that before a run, so no backend sees this op.
size_guard = op.Op("size_guard", _infer_guard, _check_guard, None, effects=True)


def _infer_read(x: Spec, /, *, size: int) -> list[Spec]:
    op.check_kinds("ui", x)
    check_type(size, int)
    if x.shape:
        raise ShapeError(f"a size is read from a scalar, not from {x}")
    return []


def _check_read(x: np.ndarray, *, size: int) -> None:
    if x != size:
        raise ShapeError(f"the tape needs a size of {size}, and the data gives {x}")


# The host reads the scalar, which `size` is then equal to. That defines the one dimension in `size`
# that is not yet known, if there is any. The runtime ends a stage here, so no backend sees this op.
read_size = op.Op("read_size", _infer_read, _check_read, None, effects=True)
