"""Synchronizes gradients and losses, so that each rank gets those of the global batch."""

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
from polytape_distributed._mpi import replicated
from polytape_distributed._mpi.batch_dependence import per_rank_statistic, unscaled_sum
from polytape_distributed._mpi.buckets import all_reduce_bucketed
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.op import mpi_all_reduce
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.sharding import Share

_in_no_sync: ContextVar[bool] = ContextVar("in_no_sync", default=False)
# The ids of the tensors whose `.grad` has ever been accumulated under `no_sync`. The true gradient
# of such a tensor is the mean of the ranks' `.grad`. That is still so after a synchronization, when
# all ranks agree, so a replay does not need to know what ran before it.
_unsynced_ids: set[int] = set()


@contextmanager
def skip_sync() -> Iterator[None]:
    token = _in_no_sync.set(True)
    try:
        with gradient_hook(_unchanged):  # A different hook makes jit record again.
            yield
    finally:
        _in_no_sync.reset(token)


def _unchanged(_: list[pt.Tensor], gradients: list[pt.Tensor], added: bool) -> list[pt.Tensor]:
    return gradients


@dataclass(frozen=True, eq=False)
class StepConfig:
    """The arguments of one `data_parallel` call."""

    job: Job
    replica: Replica
    shard: bool
    mean: bool
    per_rank_statistics: bool
    bucket_bytes: int


@dataclass(frozen=True)
class GradientSync:
    """The gradient hook and the `Replicas` implementation for one call of a step.

    `jit` compares these objects to select a recording. The global loss is the sum of the ranks'
    losses, each multiplied by its `weight`.
    """

    config: StepConfig
    share: Share
    unsynced_count: int = field(
        default_factory=lambda: 0 if _in_no_sync.get() else len(_unsynced_ids)
    )
    # The shapes of this rank's shards, and the shards themselves while they are being recorded.
    shapes: frozenset[tuple[int, ...]] = field(default=frozenset(), compare=False)
    recorded: tuple[pt.Tensor, ...] = field(default=(), compare=False)

    @property
    def weight(self) -> float:
        return self.share.weight(self.config.mean)

    @property
    def collective(self) -> Op:
        return mpi_all_reduce

    @property
    def shares_statistics(self) -> bool:
        return not self.config.per_rank_statistics

    @property
    def batch_size(self) -> int | None:
        return self.share.total if self.config.shard else None

    def add_up(self, tensors: Sequence[pt.Tensor], what: str) -> list[pt.Tensor]:
        return self._all_reduce(list(tensors), [self.share.weight(mean=False)] * len(tensors), what)

    def loss(
        self, total: pt.Tensor, count: pt.Tensor, reduction: Literal["mean", "sum"], name: str
    ) -> pt.Tensor:
        if reduction == "sum":
            if self.config.mean:
                raise pt.ArgumentError(
                    f'{name} has reduction="sum", but data_parallel would average the ranks\' '
                    'sums. Pass reduction="sum" to data_parallel too or, for a mean over the '
                    f'rows, write {name}(..., reduction="none").sum() / len(x)'
                )
            return total
        if not self.config.mean:  # The caller might add the mean as it is, or scale it by `len(x)`.
            raise pt.ArgumentError(
                f'{name} returns a mean, but data_parallel has reduction="sum". Pass '
                f'reduction="sum" to {name} too. For a mean, divide that sum by mpi.all_reduce of '
                "the count"
            )
        total, count = self.add_up([total, count], f"the mean of {name}")
        return total / count

    def check_time_first(self, shape: tuple[int, ...], layer: str) -> None:
        if shape[0] != shape[1] and any(local[:2] == shape[:2] for local in self.shapes):
            raise pt.ShapeError(
                f"{layer} takes (time, batch, ...) and got {shape}, whose first axis data_parallel "
                "has split. Put the batch axis first and pass batch_first=True, or pass "
                "shard=False and give each rank its own data"
            )

    def check_loss(self, loss: pt.Tensor, tensors: Sequence[pt.Tensor]) -> None:
        parts = [x for x in tensors if replicated.id_of(x) is not None]
        if not self.config.mean or not parts:
            return
        traced = self._graph_and_shards([loss], parts)
        if traced is None:
            return
        graph, shards = traced
        if (command := unscaled_sum(graph, shards, graph.outputs[-1])) is not None:
            raise pt.GradientError(
                f"the loss has a sum over the rows at {command.origin}, but data_parallel would "
                'average the ranks\' sums. Pass it reduction="sum", or divide by len(x) for a mean'
            )

    def _graph_and_shards(
        self, outputs: list[pt.Tensor], parts: list[pt.Tensor]
    ) -> tuple[Graph, set[int]] | None:
        """Return the graph recorded so far, and the ids of its values that are shards.

        The graph's last outputs are `outputs`. Return None if the analysis does not apply.
        """
        # A batch axis of size 1 cannot be told from a broadcast axis.
        if self.config.per_rank_statistics or self.share.rows < 2:
            return None
        known = self.recorded or parts
        if (graph := recorded_so_far([*known, *outputs])) is None:
            return None
        shards = set(graph.outputs[: len(known)])
        # The shards are the inputs that have a shard's shape and are not replicated.
        if not self.recorded:
            shards = {v for v in graph.inputs if graph.values[v].shape in self.shapes} - shards
        return graph, shards

    def _check_statistics(self, gradients: list[pt.Tensor], parts: list[pt.Tensor]) -> None:
        """While recording, reject gradients whose mean over the ranks is not the true gradient."""
        traced = self._graph_and_shards(gradients, parts)
        if traced and (command := per_rank_statistic(*traced)) is not None:
            raise pt.GradientError(
                f"the gradients depend on the {command.op.name} at {command.origin}, which sees "
                "only this rank's rows, so the result would differ from single-process training. "
                "Pass sums over the rows through mpi.all_reduce, as in all_reduce(loss.sum()) / "
                "all_reduce(mask.sum()), or give data_parallel per_rank_statistics=True"
            )

    def __call__(
        self, tensors: list[pt.Tensor], gradients: list[pt.Tensor], added: bool
    ) -> list[pt.Tensor]:
        """Return the synchronized gradients. `added` is true if they accumulate into `.grad`."""
        ids = [_replicated_id(tensor, added) for tensor in tensors]
        local = {n: g for n, g in zip(ids, gradients, strict=True) if n is not None}
        parts = [x for n, x in zip(ids, tensors, strict=True) if n is not None]
        self._check_statistics(list(local.values()), parts)
        if added and _in_no_sync.get():
            _unsynced_ids.update(local)
            reduced = {n: g * (self.weight * self.config.job.size) for n, g in local.items()}
        else:
            accumulated = _accumulated_gradients(
                [*self.config.replica.tensors, *tensors] if added else []
            )
            reduced = self._reduce_gradients(
                local, {n: previous for n, (_, previous) in accumulated.items()}
            )
            for tensor_id, (tensor, _) in accumulated.items():
                tensor.grad = None if tensor_id in local else reduced[tensor_id]
        return [g if n is None else reduced[n] for n, g in zip(ids, gradients, strict=True)]

    def _reduce_gradients(
        self, local: dict[int, pt.Tensor], previous: dict[int, pt.Tensor]
    ) -> dict[int, pt.Tensor]:
        """All-reduce the `local` gradients together with those accumulated under `no_sync`."""
        size, ids = self.config.job.size, sorted(local.keys() | previous.keys())
        terms = local | {
            tensor_id: old + local[tensor_id] * (self.weight * size) if tensor_id in local else old
            for tensor_id, old in previous.items()
        }
        weights = [1 / size if tensor_id in previous else self.weight for tensor_id in ids]
        what = f"{len(ids)} gradients #{zlib.crc32(repr(ids).encode()):08x}"
        reduced = self._all_reduce([terms[tensor_id] for tensor_id in ids], weights, what)
        return dict(zip(ids, reduced, strict=True))

    def local_statistics(self) -> list[pt.Tensor]:
        """Return the running statistics that a step updates from this rank's rows only."""
        return self.config.replica.statistics() if self.config.per_rank_statistics else []

    def reduce_results(self, losses: Sequence[pt.Tensor]) -> list[pt.Tensor]:
        """All-reduce the scalar results, and average any per-rank running statistics."""
        config, what = self.config, self._label("a step's results")
        return _reduce_results(
            config.job, losses, self.local_statistics(), self.share, config.mean, what
        )

    def reduce_numbers(self, losses: Sequence[Any]) -> list[Any]:
        """All-reduce scalar results that the step has already copied to the host."""
        reduced = np.array(losses, np.float64) * self.weight
        self.config.job.all_reduce(reduced, f"reducing {len(losses)} host scalars from a step")
        return [
            np.asarray(new, old.dtype) if isinstance(old, np.ndarray) else type(old)(new)
            for old, new in zip(losses, reduced, strict=True)
        ]

    def _all_reduce(self, xs: list[pt.Tensor], weights: list[float], what: str) -> list[pt.Tensor]:
        what = self._label(what)
        return all_reduce_bucketed(
            self.config.job, xs, weights, what, self.config.bucket_bytes, self.weight
        )

    def _label(self, what: str) -> str:
        """Add the batch size to a label. The ranks compare labels, so a mismatch is caught."""
        return f"{what} for {self.share.total} rows" if self.config.shard else what


@pt.jit(tune="off", cache_size=128)
def _reduce_results(
    job: Job,
    losses: Sequence[pt.Tensor],
    statistics: Sequence[pt.Tensor],
    share: Share,
    mean: bool,
    what: str,
) -> list[pt.Tensor]:
    weights = [share.weight(mean)] * len(losses) + [share.weight(mean=True)] * len(statistics)
    reduced = all_reduce_bucketed(job, [*losses, *statistics], weights, what)
    for tensor, value in zip(statistics, reduced[len(losses) :], strict=True):
        tensor.assign(value)
    return reduced[: len(losses)]


def _replicated_id(tensor: pt.Tensor, added: bool) -> int | None:
    """Return the tensor's id. Raise if it is trained without having been replicated."""
    tensor_id, tensor = replicated.id_of(tensor), stands_for(tensor)
    if tensor_id is None and (added or isinstance(tensor, nn.Parameter)):
        raise pt.GradientError(
            f"{tensor.name or 'a tensor'} ({tensor.spec}) gets a gradient but was not given to "
            "data_parallel, so its replicas would diverge. Pass it to data_parallel or, for a "
            "gradient with respect to this rank's own data, use polytape.grad"
        )
    return tensor_id


def _accumulated_gradients(tensors: list[pt.Tensor]) -> dict[int, tuple[pt.Tensor, pt.Tensor]]:
    """Map ids to (tensor, gradient) for the gradients that `no_sync` may have left behind."""
    accumulated = {}
    for tensor in tensors if _unsynced_ids else ():
        tensor_id = replicated.id_of(tensor)
        if tensor_id is not None and tensor_id in _unsynced_ids and tensor.grad is not None:
            accumulated[tensor_id] = tensor, tensor.grad
    return accumulated
