"""Makes the gradients and losses of one rank's rows into those of the whole batch."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn
from polytape.plugin import gradient_hook, stands_for
from polytape_distributed._mpi import copies
from polytape_distributed._mpi.buckets import summed
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.shards import Share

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
    bucket_bytes: int


@dataclass(frozen=True)
class Combining:
    """For one call of a step. It is the gradient hook, and so its fields select a recording."""

    plan: Plan
    share: Share
    deferred: int = field(default_factory=lambda: 0 if _deferring.get() else len(_deferred))

    @property
    def weight(self) -> float:
        return self.share.weight(self.plan.mean)

    def __call__(
        self, tensors: list[pt.Tensor], gradients: list[pt.Tensor], added: bool
    ) -> list[pt.Tensor]:
        numbers = [_number(tensor, added) for tensor in tensors]
        own = {n: g for n, g in zip(numbers, gradients, strict=True) if n is not None}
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

    def figures(self, losses: Sequence[pt.Tensor]) -> list[pt.Tensor]:
        """The combined losses. The norms' running figures travel with them."""
        statistics = self.plan.replica.statistics()
        weights = [self.weight] * len(losses) + [self.share.weight(mean=True)] * len(statistics)
        found = self._summed([*losses, *statistics], weights, "a step's results")
        for tensor, value in zip(statistics, found[len(losses) :], strict=True):
            tensor.assign(value)
        return found[: len(losses)]

    def numbers(self, losses: Sequence[Any]) -> list[Any]:
        """As `figures`, for losses that the step has read from the device itself."""
        found = np.array(losses, np.float64) * self.weight
        self.plan.job.sum(found, f"adding up {len(losses)} numbers from a step")
        return [
            np.asarray(new, old.dtype) if isinstance(old, np.ndarray) else type(old)(new)
            for old, new in zip(losses, found, strict=True)
        ]

    def _summed(self, xs: list[pt.Tensor], weights: list[float], what: str) -> list[pt.Tensor]:
        what += f" for {self.share.total} rows" * self.plan.shard
        return summed(self.plan.job, xs, weights, what, self.plan.bucket_bytes)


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
