"""The all-reduce as an op, which runs on the host between two device replays."""

from __future__ import annotations

import numpy as np

from polytape import DTypeError, Tensor, op
from polytape_distributed._mpi import job
from polytape_distributed._mpi.job import JobError


def _rule(x: op.Spec, *, rank: int, ranks: int, what: str, weight: float = 1.0) -> op.Spec:
    if (type(rank), type(ranks), type(what)) != (int, int, str) or not 0 <= rank < ranks:
        raise DTypeError("takes a rank, the number of ranks, and a text")
    if not isinstance(weight, float):
        raise DTypeError(f"the weight is a float, not {weight!r}")
    if op.check_kinds("uifc", x).name in ("float16", "bfloat16"):
        raise DTypeError(f"MPI cannot add {x.dtype}")
    return x


@op.host(rule=_rule, effects=True, in_place=True)
def mpi_all_reduce(
    x: np.ndarray, *, rank: int, ranks: int, what: str, weight: float = 1.0
) -> np.ndarray:
    """The sum over the ranks. The work around it is for one `rank`, whose rows it takes.

    `weight` is the factor on this rank's loss in the whole loss. Only the gradient uses it.
    """
    joined = job.joined  # A tape cannot make a process start MPI.
    if joined is None or (joined.rank, joined.size) != (rank, ranks):
        place = "in no MPI job" if joined is None else f"rank {joined.rank} of {joined.size}"
        raise JobError(
            f"this was recorded for rank {rank} of {ranks}, and this process is {place}: for a "
            "tape that runs anywhere, put data_parallel above jit"
        )
    joined.sum(x, f"adding up {what} ({op.Spec(x.shape, x.dtype)})")
    return x


@mpi_all_reduce.gradient
def _(grad: Tensor, x: Tensor, *, rank: int, ranks: int, what: str, weight: float = 1.0) -> Tensor:
    """Every rank's loss depends on `x`. The gradient hook multiplies by the weight again."""
    what = f"the gradient of {what}"
    total = mpi_all_reduce.apply(grad * weight, rank=rank, ranks=ranks, what=what, weight=weight)
    return total * (1 / weight if weight else 0.0)
