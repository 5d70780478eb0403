"""Ops on dynamic sizes: their values as tensors, their guards, and reading them from data."""

from __future__ import annotations

import numpy as np

from polytape import op
from polytape._base.dtypes import DType, Spec, kind
from polytape._base.errors import DTypeError, ShapeError
from polytape._base.symbolic.guards import RELATIONS
from polytape._ops.arguments import check_choice, check_type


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


@op.table(rule=_infer_value, cases=[{"value": 7, "dtype": None}], kinds="buifc")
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
