"""Data-parallel training over MPI.

Importing this module joins the MPI job and chooses the rank's device, so import it before you
create the first tensor. Without `mpiexec`, the process is a job of one rank. To use a cluster's own
MPI, install only `mpi4py` instead of the `mpi` extra.

**Devices.** If the default device, or a name such as `cuda`, matches several GPUs, a rank takes the
one at its `local_rank`. With more ranks than GPUs, the ranks share them. `cuda:0` means that GPU on
every rank. A process that uses another CUDA device than the first is expected to leave a context on
the first as well (about 0.5 GiB on an H100), because each call restores the thread's current
device. To avoid that, give each rank one GPU with `CUDA_VISIBLE_DEVICES`.

Ranks may use different backends. Their gradients are then bitwise identical, but each backend
rounds the update in its own way, so the replicas drift: on CUDA, WebGPU and OpenCL, by 5e-6 of the
largest weight in 10,000 steps on the digits. Calling `data_parallel` again, or loading a
checkpoint, makes them equal.

**Checkpoints.** `pt.save_checkpoint` writes on rank 0 and does nothing on the other ranks.
`pt.load_checkpoint` must be called on every rank: rank 0 reads the file and broadcasts its contents
or its error. Every rank then has rank 0's generators and random state, so with `shard=False`, seed
the data from the rank and the epoch. Other files, such as tapes and logs, are written by every rank
that is told to write them.

**Failures.** A rank with an uncaught exception prints the traceback with its rank and aborts the
job. If a rank is killed, `mpiexec` reports it and ends the others. If a rank hangs, the others wait
without a time limit. Ctrl-C and SIGTERM take effect between two collectives, so a script can catch
them, save and exit. A failed job exits with a nonzero status, unless a rank called `os._exit(0)`.
`JobError` lists the disagreements between ranks that are detected. A child process of a rank can
read `rank`, but takes no part in the job.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeVar, cast

import polytape as pt
from polytape.plugin import is_recording, take_apart
from polytape_distributed._mpi.buckets import BUCKET_BYTES, all_reduce_bucketed
from polytape_distributed._mpi.gradient_sync import StepConfig, skip_sync
from polytape_distributed._mpi.job import JobError
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.sharding import Share
from polytape_distributed._mpi.startup import join_job
from polytape_distributed._mpi.step import Step, current_step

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
_job = join_job()

rank: int = _job.rank
"""The number of this process in the job. It is 0 without `mpiexec`."""
size: int = _job.size
"""The number of ranks in the job. It is 1 without `mpiexec`."""
local_rank: int = _job.local_rank
"""The number of this process among the ranks on its machine."""


def data_parallel(
    *parts: Any,
    shard: bool = True,
    reduction: Literal["mean", "sum"] = "mean",
    bucket_bytes: int = BUCKET_BYTES,
    per_rank_statistics: bool = False,
) -> Callable[[_F], _F]:
    """Replicate a model on every rank, and return a decorator for its training step.

    This call broadcasts rank 0's values of `parts`, once. The decorated step then runs on this
    rank's shard of the batch, and its gradients are all-reduced.

    **Arguments of the step.** Arrays and tensors that have an axis are split along their first
    axis, also inside tuples, lists and dicts. Parts are passed whole. The batch need not divide
    evenly, because each rank is weighted by its number of rows. A rank that gets no rows computes
    on the batch's first row, which counts for nothing in gradients, losses, batch norm and
    `all_reduce`. An in-place write to a tensor argument reaches the whole tensor when the step
    returns; a write to a NumPy array reaches only the rank's rows. A layer without
    `batch_first=True` raises `ShapeError` if it gets sequences that were split along time.

    **Gradients** are all-reduced when `backward()` or `pt.grad` computes them inside the step, so
    gradient clipping and a `GradScaler` see the same values on all ranks. `pt.grad` with respect to
    the data gives the gradient of the rank's own loss.

    **Results.** A float with no axes, such as a loss, is reduced like the gradients. Any other
    result, such as logits, an integer count or a loss of shape `(1,)`, covers only the rank's rows.
    Results have no gradient history. State that the step computes from its rows, such as a running
    total, is local to the rank unless it goes through `all_reduce`.

    **Random numbers.** With `shard`, all ranks get rank 0's random state. Inside the step each rank
    draws from its own stream, so dropout masks differ between ranks and from those of a single
    process. Add noise to weights outside the step.

    **Equivalence to a single process.** Losses, gradients and running statistics match
    single-process training within rounding if the loss combines only these, in any way:

    - Losses of `nn.functional` with `reduction="mean"`, including `ignore_index`, class weights and
      label smoothing. Each is the mean over the global batch, on every rank.
    - Terms that depend on no row, such as a weight penalty.
    - Results of `all_reduce`.
    - Your own means over the rows, if they are only scaled and added.

    Under `jit`, a `backward()` that depends on any other statistic of the rank's rows raises a
    `GradientError` that names the line. Examples are `(losses * mask).sum() / mask.sum()`, `x -
    x.mean(0)`, a maximum, and a contrastive loss that pairs the rows. This check needs a recording
    and two rows on the rank. It does not cover an eager step, `shard=False`, or a metric that is
    only returned; such a metric is the mean of the ranks' own values.

    With `reduction="mean"`, a loss of `nn.functional` with `reduction="sum"` is rejected, and under
    `jit` so is a plain sum of your own. A scaled sum such as `0.5 * losses.sum()` cannot be told
    from `losses.sum() / len(x)`, so it is taken to be a mean, as is any sum that the check does not
    cover.

    **With `jit`.** The decorator works above `pt.jit`, below it, and without it. Above is best:
    only the rank's rows are uploaded, the consistency checks run, and `step.tape(x, y)` is a
    single-process tape that runs anywhere. Under `jit`, each all-reduce is the host op
    `mpi_all_reduce` between two compiled segments. A class that owns its model can decorate in
    `__init__`: `self.step = mpi.data_parallel(self.model, self.optimizer)(self.step)`.

    **Consistency checks.** Batches and replicas are compared after 1, 2, 4 and so on steps, and
    then every 1,024 steps. Different batches raise `JobError`. So do trained weights that differ by
    more than 0.1% (10% in fp16 and bf16), as happens when only rank 0 sets the learning rate. A
    difference in any other part, or any difference at exit, logs a warning.

    **Cost.** Besides the gradients, a step makes two small all-reduces for each mean of
    `nn.functional` and three for each batch norm, under `no_sync` too.

    Args:
        *parts: The objects to replicate: modules, optimizers, tensors, NumPy generators, objects
            with a `state_dict`, or lists of these. Every tensor that gets a gradient must be a
            part, in this call or an earlier one.
        shard: Whether to split the step's arguments. If false, each rank loads its own data, and
            all ranks must take the same number of steps. Batch norm and the losses of
            `nn.functional` still treat all ranks' rows as one batch, but in a mean of your own each
            rank has the same weight.
        reduction: How the loss combines its rows. With `"sum"`, gradients and float results are
            summed instead of averaged, and a mean of `nn.functional` is rejected. A term that all
            ranks share, such as a penalty or a result of `all_reduce`, then counts once for each
            rank that has rows.
        bucket_bytes: The size of the flat buckets in which gradients are sent. fp16 and bf16
            gradients are sent as float32.
        per_rank_statistics: If true, batch norm uses only the rank's own rows, which sends less
            data, and its running statistics are averaged. This also turns off the check for
            per-rank statistics. By default, batch norm is synchronized over the global batch.

    Example:
        >>> from polytape_distributed import mpi
        >>> from polytape import optim
        >>> model = nn.Linear(4, 1)
        >>> optimizer = optim.SGD(model.parameters(), lr=0.1)
        >>> @mpi.data_parallel(model, optimizer)
        ... @pt.jit
        ... def step(x, y):
        ...     optimizer.zero_grad()
        ...     loss = nn.functional.mse_loss(model(x), y)
        ...     loss.backward()
        ...     optimizer.step()
        ...     return loss
        >>> step(np.ones((8, 4), np.float32), np.zeros((8, 1), np.float32)).shape
        ()
    """
    _check_not_recording("data_parallel")
    mean = _is_mean(reduction)
    if not isinstance(bucket_bytes, int) or bucket_bytes < 1:
        raise pt.ArgumentError(f"bucket_bytes must be a positive integer, not {bucket_bytes!r}")
    config = StepConfig(
        _job, Replica(parts), bool(shard), mean, bool(per_rank_statistics), bucket_bytes
    )
    if size > 1:
        config.replica.broadcast(_job, random=config.shard)

    def decorate(step: _F) -> _F:
        if not callable(step) or isinstance(step, pt.Program):
            raise pt.DTypeError(
                "data_parallel decorates the function that computes the gradients, "
                f"not a {type(step).__name__}"
            )
        return step if size == 1 else cast(_F, Step(step, config))

    return decorate


def no_sync() -> AbstractContextManager[None]:
    """Return a context manager in which `backward()` accumulates gradients without sending them.

    The next `backward()` outside the block all-reduces everything that has accumulated. Every
    `optimizer.step()` must follow such a `backward()`, including the last one of an epoch.

    Example:
        >>> from polytape_distributed import mpi
        >>> w = pt.asarray(1.0, requires_grad=True)
        >>> accumulate = mpi.data_parallel(w)(lambda x: (w * x).mean().backward())
        >>> with mpi.no_sync():
        ...     accumulate(np.float32([1, 3]))
        >>> accumulate(np.float32([2, 4]))
        >>> w.grad.item()
        5.0
    """
    return nullcontext() if size == 1 else skip_sync()


def all_reduce(x: Any, reduction: Literal["mean", "sum"] = "sum") -> pt.Tensor:
    """Return the sum or the mean of a tensor over the ranks.

    It also works under `jit`, and gradients flow back through it to every rank. Inside a
    `data_parallel` step, a mean weights the ranks by their number of rows, and a sum leaves out the
    ranks that have none.

    Args:
        x: A tensor, an array or a number. The sum of booleans is an int32 count, and the mean of
            booleans or integers is float32.
        reduction: `"sum"` or `"mean"`.

    Example:
        >>> from polytape_distributed import mpi
        >>> mpi.all_reduce(1).item() == mpi.size
        True
    """
    mean = _is_mean(reduction)
    tensor = x if isinstance(x, pt.Tensor) else pt.asarray(x)
    if pt.isdtype(tensor.dtype, ("bool", "integral")) and (mean or tensor.dtype == pt.bool):
        tensor = tensor.astype(pt.float32 if mean else pt.int32)
    if size == 1:
        return tensor.astype(tensor.dtype)
    step = current_step.get()
    share, loss_weight = (Share(1, size), 1.0) if step is None else (step.share, step.weight)
    weights = [share.weight(mean)]
    return all_reduce_bucketed(_job, [tensor], weights, f"a {reduction}", loss_weight=loss_weight)[
        0
    ]


def broadcast(value: _T) -> _T:
    """Return rank 0's value on every rank.

    Args:
        value: Tensors and anything that can be pickled. Tensors arrive on the current engine.

    Raises:
        RecordingError: If it is called inside a `jit` function.

    Example:
        >>> from polytape_distributed import mpi
        >>> mpi.broadcast({"sender": mpi.rank})
        {'sender': 0}
    """
    _check_not_recording("broadcast")
    tensors, rebuild = take_apart(value)
    received = _job.broadcast(
        rebuild(map(_PickledTensor, tensors)) if tensors else value, "at a broadcast"
    )
    return received if rank else value


def barrier() -> None:
    """Wait until every rank has called this. It cannot be called inside a `jit` function."""
    _check_not_recording("barrier")
    _job.barrier()


class _PickledTensor:
    """Wraps a tensor so that it is unpickled onto the receiver's current engine."""

    def __init__(self, tensor: pt.Tensor) -> None:
        self._tensor = tensor

    def __reduce__(self) -> tuple[Any, ...]:
        return pt.asarray, (self._tensor.numpy(),)


def _is_mean(reduction: str) -> bool:
    if reduction not in ("mean", "sum"):
        raise pt.ArgumentError(f'reduction must be "mean" or "sum", not {reduction!r}')
    return reduction == "mean"


def _check_not_recording(name: str) -> None:
    if is_recording():
        raise pt.RecordingError(f"{name} would not be replayed: call it outside the jit function")
