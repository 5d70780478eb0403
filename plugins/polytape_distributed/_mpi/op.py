"""The all-reduce op, which runs on the host between two compiled segments."""

from __future__ import annotations

import numpy as np

from polytape import DTypeError, Tensor, op
from polytape_distributed._mpi import job
from polytape_distributed._mpi.job import JobError


def _infer_shape(x: op.Spec, *, rank: int, ranks: int, what: str, weight: float = 1.0) -> op.Spec:
    if (type(rank), type(ranks), type(what)) != (int, int, str) or not 0 <= rank < ranks:
        raise DTypeError("needs integers with 0 <= rank < ranks, and a string as `what`")
    if not isinstance(weight, float):
        raise DTypeError(f"the weight must be a float, not {weight!r}")
    if op.check_kinds("uifc", x).name in ("float16", "bfloat16"):
        raise DTypeError(f"MPI cannot add {x.dtype}: convert it to float32 first")
    return x


@op.host(rule=_infer_shape, effects=True, in_place=True)
def mpi_all_reduce(
    x: np.ndarray, *, rank: int, ranks: int, what: str, weight: float = 1.0
) -> np.ndarray:
    """Sum `x` over the ranks.

    The tape around this op works on the shard of one `rank`, so it runs only on that rank. `what`
    labels the collective. `weight` is the weight of this rank's loss in the global loss, and only
    the VJP uses it.
    """
    joined = job.joined  # Running a tape must never initialize MPI.
    if joined is None or (joined.rank, joined.size) != (rank, ranks):
        place = "in no MPI job" if joined is None else f"rank {joined.rank} of {joined.size}"
        raise JobError(
            f"this tape was recorded for rank {rank} of {ranks}, but this process is {place}. For "
            "a tape that runs anywhere, put data_parallel above jit"
        )
    joined.all_reduce(x, f"reducing {what} ({op.Spec(x.shape, x.dtype)})")
    return x


@mpi_all_reduce.gradient
def _(grad: Tensor, x: Tensor, *, rank: int, ranks: int, what: str, weight: float = 1.0) -> Tensor:
    """Sum the gradient over the ranks, because every rank's loss depends on `x`.

    The result is divided by `weight`, because the gradient hook multiplies by it again.
    """
    what = f"the gradient of {what}"
    total = mpi_all_reduce.apply(grad * weight, rank=rank, ranks=ranks, what=what, weight=weight)
    return total * (1 / weight if weight else 0.0)
