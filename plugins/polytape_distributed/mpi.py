"""Data-parallel training. Importing this joins the MPI job; `docs/mpi.md` is the guide."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar, cast

import polytape as pt
from polytape.plugin import is_recording, take_apart
from polytape_distributed._mpi.buckets import BUCKET_BYTES, summed
from polytape_distributed._mpi.combining import Plan, deferring
from polytape_distributed._mpi.job import JobError
from polytape_distributed._mpi.joining import join
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.shards import Share
from polytape_distributed._mpi.step import Step, running

__all__ = [
    "JobError",
    "all_reduce",
    "barrier",
    "broadcast",
    "data_parallel",
    "local_rank",
    "no_sync",
    "rank",
    "size",
]

_F = TypeVar("_F", bound=Callable[..., Any])
_T = TypeVar("_T")
_job = join()

rank: int = _job.rank
size: int = _job.size
local_rank: int = _job.local_rank  # Among the ranks of this machine.


def data_parallel(
    *parts: Any,
    shard: bool = True,
    reduction: Literal["mean", "sum"] = "mean",
    bucket_bytes: int = BUCKET_BYTES,
    per_rank_statistics: bool = False,
) -> Callable[[_F], _F]:
    """Give every rank rank 0's parts, and decorate a step so that it trains them together.

    With `shard`, each rank takes its rows of the arrays that the step is called with. Gradients
    and scalar results are combined as the loss combines rows, by its `reduction`.
    With `per_rank_statistics`, batch norm and the like see only the rank's own rows.
    """
    _refuse_recording("data_parallel")
    mean = _is_mean(reduction)
    if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
        raise pt.ArgumentError(f"bucket_bytes is a positive integer, not {bucket_bytes!r}")
    plan = Plan(_job, Replica(parts), bool(shard), mean, bool(per_rank_statistics), bucket_bytes)
    if size > 1:
        plan.replica.broadcast(_job, random=plan.shard)

    def decorate(step: _F) -> _F:
        if not callable(step) or isinstance(step, pt.Program):
            raise pt.DTypeError(
                "data_parallel decorates the function that computes the gradients, "
                f"not a {type(step).__name__}"
            )
        return step if size == 1 else cast(_F, Step(step, plan))

    return decorate


def no_sync() -> AbstractContextManager[None]:
    """Here `backward()` sends no gradients. The next one outside averages all that has added up."""
    return nullcontext() if size == 1 else deferring()


def all_reduce(x: Any, reduction: Literal["mean", "sum"] = "sum") -> pt.Tensor:
    """The sum or the mean of a tensor over the ranks, also under `jit`. Bools are counted.

    In a step, a mean weighs the ranks by their rows, and a sum leaves out those that have none.
    Gradients flow back through it to every rank.
    """
    mean, tensor = _is_mean(reduction), x if isinstance(x, pt.Tensor) else pt.asarray(x)
    if pt.isdtype(tensor.dtype, ("bool", "integral")) and (mean or tensor.dtype == pt.bool):
        tensor = tensor.astype(pt.float32 if mean else pt.int32)
    if size == 1:
        return tensor.astype(tensor.dtype)
    step = running.get()
    share, loss_weight = (Share(1, size), 1.0) if step is None else (step.share, step.weight)
    weights = [share.weight(mean)]
    return summed(_job, [tensor], weights, f"a {reduction}", loss_weight=loss_weight)[0]


def broadcast(value: _T) -> _T:
    """Rank 0's value, on every rank. It is tensors, and anything that can be pickled."""
    _refuse_recording("broadcast")
    tensors, rebuild = take_apart(value)
    received = _job.broadcast(rebuild(map(_Sent, tensors)) if tensors else value, "at a broadcast")
    return received if rank else value


def barrier() -> None:
    """Wait until every rank has come here."""
    _refuse_recording("barrier")
    _job.barrier()


class _Sent:
    """It is unpickled as a tensor of the current engine."""

    def __init__(self, tensor: pt.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return pt.asarray, (self._tensor.numpy(),)


def _is_mean(reduction: str) -> bool:
    if reduction not in ("mean", "sum"):
        raise pt.ArgumentError(f'reduction is "mean" or "sum", not {reduction!r}')
    return reduction == "mean"


def _refuse_recording(name: str) -> None:
    if is_recording():
        raise pt.RecordingError(f"{name} would not be replayed: call it outside the jit function")
