"""Makes the gradients and losses of one rank's rows into those of the whole batch."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import nn
from polytape.op import Op
from polytape.plugin import Graph, gradient_hook, recorded_so_far, stands_for
from polytape_distributed._mpi import copies
from polytape_distributed._mpi.buckets import summed
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.op import mpi_all_reduce
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.shards import Share
from polytape_distributed._mpi.statistics import per_rank_statistic, unscaled_sum

_deferring: ContextVar[bool] = ContextVar("deferring", default=False)
# The numbers of the tensors whose `.grad` has ever been a rank's own. The right one is then the
# ranks' mean, which also holds once they agree, so a replay need not know what came before it.
_deferred: set[int] = set()


@contextmanager
def deferring() -> Iterator[None]:
    token = _deferring.set(True)
    try:
        with gradient_hook(_unchanged):  # So that jit records anew.
            yield
    finally:
        _deferring.reset(token)


def _unchanged(_: list[pt.Tensor], gradients: list[pt.Tensor], added: bool) -> list[pt.Tensor]:
    return gradients


@dataclass(frozen=True, eq=False)
class Plan:
    """What `data_parallel` was given."""

    job: Job
    replica: Replica
    shard: bool
    mean: bool
    per_rank_statistics: bool
    bucket_bytes: int


@dataclass(frozen=True)
class Combining:
    """For one call of a step. As its gradient hook and its `Replicas`, it selects a recording.

    The whole loss is the sum of the ranks' losses, each times its `weight`.
    """

    plan: Plan
    share: Share
    deferred: int = field(default_factory=lambda: 0 if _deferring.get() else len(_deferred))
    # Of this rank's shards of the arguments, and the shards themselves if they are being recorded.
    shapes: frozenset[tuple[int, ...]] = field(default=frozenset(), compare=False)
    recorded: tuple[pt.Tensor, ...] = field(default=(), compare=False)

    @property
    def weight(self) -> float:
        return self.share.weight(self.plan.mean)

    @property
    def collective(self) -> Op:
        return mpi_all_reduce

    @property
    def shares_statistics(self) -> bool:
        return not self.plan.per_rank_statistics

    @property
    def batch_size(self) -> int | None:
        return self.share.total if self.plan.shard else None

    def add_up(self, tensors: Sequence[pt.Tensor], what: str) -> list[pt.Tensor]:
        return self._summed(list(tensors), [self.share.weight(mean=False)] * len(tensors), what)

    def loss(
        self, total: pt.Tensor, count: pt.Tensor, reduction: Literal["mean", "sum"], name: str
    ) -> pt.Tensor:
        if reduction == "sum":
            if self.plan.mean:
                raise pt.ArgumentError(
                    f'{name} has reduction="sum", and data_parallel would average the ranks\' '
                    'sums: give it reduction="sum" too or, for a mean over the rows, write '
                    f'{name}(..., reduction="none").sum() / len(x)'
                )
            return total
        if not self.plan.mean:  # It might be added to the sums as it is, or scaled by `len(x)`.
            raise pt.ArgumentError(
                f'{name} gives a mean, and data_parallel has reduction="sum": give {name} '
                'reduction="sum" too and, for a mean, divide that by mpi.all_reduce of the count'
            )
        total, count = self.add_up([total, count], f"the mean of {name}")
        return total / count

    def check_time_first(self, shape: tuple[int, ...], layer: str) -> None:
        if shape[0] != shape[1] and any(own[:2] == shape[:2] for own in self.shapes):
            raise pt.ShapeError(
                f"{layer} takes (time, batch, ...) and got {shape}, of which data_parallel has "
                "split the first axis: put the batch's axis first and pass batch_first=True, or "
                "pass shard=False and give each rank its own data"
            )

    def check_loss(self, loss: pt.Tensor, tensors: Sequence[pt.Tensor]) -> None:
        parts = [x for x in tensors if copies.number(x) is not None]
        if not (self.plan.mean and parts and (traced := self._traced([loss], parts))):
            return
        graph, shards = traced
        if (command := unscaled_sum(graph, shards, graph.outputs[-1])) is not None:
            raise pt.GradientError(
                f"the loss has the sum over the rows at {command.origin}, and data_parallel would "
                'average the ranks\' sums: give it reduction="sum" or, for a mean, divide by len(x)'
            )

    def _traced(
        self, outputs: list[pt.Tensor], parts: list[pt.Tensor]
    ) -> tuple[Graph, set[int]] | None:
        """The recording so far, which ends in these outputs, and its values that are the rows."""
        if self.plan.per_rank_statistics or self.share.rows < 2:  # One row has no telling axis.
            return None
        known = self.recorded or parts
        if (graph := recorded_so_far([*known, *outputs])) is None:
            return None
        shards = set(graph.outputs[: len(known)])
        if not self.recorded:  # They are the arguments of their shapes that are no parts.
            shards = {v for v in graph.inputs if graph.values[v].shape in self.shapes} - shards
        return graph, shards

    def _check_statistics(self, gradients: list[pt.Tensor], parts: list[pt.Tensor]) -> None:
        """While recording, refuse gradients whose average is not that of one process."""
        traced = self._traced(gradients, parts)
        if traced and (command := per_rank_statistic(*traced)) is not None:
            raise pt.GradientError(
                f"the gradients depend on the {command.op.name} at {command.origin}, which sees "
                "only this rank's rows, so the ranks would not train the model of one process: "
                "pass sums over the rows through mpi.all_reduce, as in all_reduce(loss.sum()) / "
                "all_reduce(mask.sum()), or give data_parallel per_rank_statistics=True"
            )

    def __call__(
        self, tensors: list[pt.Tensor], gradients: list[pt.Tensor], added: bool
    ) -> list[pt.Tensor]:
        numbers = [_number(tensor, added) for tensor in tensors]
        own = {n: g for n, g in zip(numbers, gradients, strict=True) if n is not None}
        parts = [x for n, x in zip(numbers, tensors, strict=True) if n is not None]
        self._check_statistics(list(own.values()), parts)
        if added and _deferring.get():
            _deferred.update(own)
            found = {n: g * (self.weight * self.plan.job.size) for n, g in own.items()}
        else:
            holders = _with_earlier([*self.plan.replica.tensors, *tensors] if added else [])
            found = self._gradients(own, {n: earlier for n, (_, earlier) in holders.items()})
            for number, (tensor, _) in holders.items():
                tensor.grad = None if number in own else found[number]
        return [g if n is None else found[n] for n, g in zip(numbers, gradients, strict=True)]

    def _gradients(
        self, own: dict[int, pt.Tensor], earlier: dict[int, pt.Tensor]
    ) -> dict[int, pt.Tensor]:
        size, numbers = self.plan.job.size, sorted(own.keys() | earlier.keys())
        terms = own | {
            number: old + own[number] * (self.weight * size) if number in own else old
            for number, old in earlier.items()
        }
        weights = [1 / size if number in earlier else self.weight for number in numbers]
        what = f"{len(numbers)} gradients #{zlib.crc32(repr(numbers).encode()):08x}"
        found = self._summed([terms[number] for number in numbers], weights, what)
        return dict(zip(numbers, found, strict=True))

    def own_statistics(self) -> list[pt.Tensor]:
        """The running statistics that a step updates from this rank's rows alone."""
        return self.plan.replica.statistics() if self.plan.per_rank_statistics else []

    def figures(self, losses: Sequence[pt.Tensor]) -> list[pt.Tensor]:
        """The combined losses. The rank's own running statistics are averaged with them."""
        plan, what = self.plan, self._named("a step's results")
        return _figures(plan.job, losses, self.own_statistics(), self.share, plan.mean, what)

    def numbers(self, losses: Sequence[Any]) -> list[Any]:
        """As `figures`, for losses that the step has read from the device itself."""
        found = np.array(losses, np.float64) * self.weight
        self.plan.job.sum(found, f"adding up {len(losses)} numbers from a step")
        return [
            np.asarray(new, old.dtype) if isinstance(old, np.ndarray) else type(old)(new)
            for old, new in zip(losses, found, strict=True)
        ]

    def _summed(self, xs: list[pt.Tensor], weights: list[float], what: str) -> list[pt.Tensor]:
        what = self._named(what)
        return summed(self.plan.job, xs, weights, what, self.plan.bucket_bytes, self.weight)

    def _named(self, what: str) -> str:
        """The ranks compare this text, and so notice if their batches differ in size."""
        return f"{what} for {self.share.total} rows" if self.plan.shard else what


@pt.jit(tune="off", cache_size=128)
def _figures(
    job: Job,
    losses: Sequence[pt.Tensor],
    statistics: Sequence[pt.Tensor],
    share: Share,
    mean: bool,
    what: str,
) -> list[pt.Tensor]:
    weights = [share.weight(mean)] * len(losses) + [share.weight(mean=True)] * len(statistics)
    found = summed(job, [*losses, *statistics], weights, what)
    for tensor, value in zip(statistics, found[len(losses) :], strict=True):
        tensor.assign(value)
    return found[: len(losses)]


def _number(tensor: pt.Tensor, added: bool) -> int | None:
    number, tensor = copies.number(tensor), stands_for(tensor)
    if number is None and (added or isinstance(tensor, nn.Parameter)):
        raise pt.GradientError(
            f"{tensor.name or 'a tensor'} ({tensor.spec}) gets a gradient and was not given to "
            "data_parallel, so the ranks would train it apart: add it there or, for a gradient of "
            "this rank's own data, use polytape.grad"
        )
    return number


def _with_earlier(tensors: list[pt.Tensor]) -> dict[int, tuple[pt.Tensor, pt.Tensor]]:
    """By number, those that have a gradient which may be left from `no_sync`, with that."""
    found = {}
    for tensor in tensors if _deferred else ():
        number = copies.number(tensor)
        if number is not None and number in _deferred and (gradient := tensor.grad) is not None:
            found[number] = tensor, gradient
    return found
