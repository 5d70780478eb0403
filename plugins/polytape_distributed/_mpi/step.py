"""A training step whose gradients and losses are those of all the ranks' rows together."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn
from polytape.plugin import gradient_hook, is_recording, stands_for, take_apart
from polytape_distributed._mpi.buckets import summed
from polytape_distributed._mpi.job import Job
from polytape_distributed._mpi.replica import Replica
from polytape_distributed._mpi.shards import Batch, Share

_inside: ContextVar[bool] = ContextVar("inside", default=False)


@dataclass(frozen=True, eq=False)
class Plan:
    """What `data_parallel` was given."""

    job: Job
    replica: Replica
    shard: bool
    mean: bool
    bucket_bytes: int


@dataclass(frozen=True)
class _Combining:
    """How one call's figures are put together. It is the gradient hook, and selects a recording."""

    plan: Plan
    share: Share

    @property
    def fraction(self) -> float:
        return self.share.rows / self.share.total

    @property
    def weight(self) -> float:
        return self.fraction if self.plan.mean else float(self.share.rows > 0)

    def _summed(self, xs: list[pt.Tensor], weights: list[float], what: str) -> list[pt.Tensor]:
        what += f" for {self.share.total} rows" * self.plan.shard
        return summed(self.plan.job, xs, weights, what, self.plan.bucket_bytes)

    def __call__(
        self, tensors: list[pt.Tensor], gradients: list[pt.Tensor], added: bool
    ) -> list[pt.Tensor]:
        places = [self.plan.replica.position(tensor) for tensor in tensors]
        for tensor in (stands_for(x) for x, p in zip(tensors, places, strict=True) if p is None):
            if added or isinstance(tensor, nn.Parameter):
                raise pt.GradientError(
                    f"{tensor.name or 'a tensor'} ({tensor.spec}) gets a gradient and was not "
                    "given to data_parallel, so the ranks would train it apart: add it there or, "
                    "for a gradient of this rank's own data, use polytape.grad"
                )
        order = sorted((place, i) for i, place in enumerate(places) if place is not None)
        code = zlib.crc32(repr([place for place, _ in order]).encode())
        found = self._summed(
            [gradients[i] for _, i in order],
            [self.weight] * len(order),
            f"{len(order)} gradients #{code:08x}",
        )
        combined = dict(zip((i for _, i in order), found, strict=True))
        return [combined.get(i, gradient) for i, gradient in enumerate(gradients)]

    def figures(self, losses: Sequence[pt.Tensor]) -> list[pt.Tensor]:
        """The combined losses. The norms' running figures travel with them."""
        statistics = self.plan.replica.statistics()
        weights = [self.weight] * len(losses) + [self.fraction] * len(statistics)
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


class Step:
    """A function under `data_parallel`. Attributes, such as `tape`, are the function's own."""

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._plan = function, plan
        self._figures = pt.jit(_Combining.figures, tune="off")
        self._compared = False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        job, share = self._plan.job, Share(1, self._plan.job.size)
        if _inside.get():
            raise pt.ArgumentError("one data_parallel step calls another: decorate only the outer")
        if self._plan.shard:
            batch = Batch((args, kwargs), self._plan.replica)
            if not self._compared and not is_recording():
                batch.compare(job)
                self._compared = True
            (args, kwargs), share = batch.split(job)
        combining, token = _Combining(self._plan, share), _inside.set(True)
        try:
            with gradient_hook(combining), pt.random.stream(job.rank):
                result = self._function(*args, **kwargs)
        finally:
            _inside.reset(token)
        return self._combined(result, combining)

    def _combined(self, result: Any, combining: _Combining) -> Any:
        """Results lose their history, since a `backward()` outside would not be averaged."""
        tensors, rebuild = take_apart(result, lambda x: isinstance(x, pt.Tensor))
        losses, put_back = take_apart([x.detach() for x in tensors], _is_loss)
        if losses or self._plan.replica.statistics():
            losses = self._figures(combining, losses)
        result = rebuild(put_back(losses))
        numbers, rebuild = take_apart(result, _is_number)
        return rebuild(combining.numbers(numbers)) if numbers and not is_recording() else result


def _is_loss(x: object) -> bool:
    return isinstance(x, pt.Tensor) and not x.ndim and pt.isdtype(x.dtype, "real floating")


def _is_number(x: object) -> bool:
    is_array = isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind == "f"
    return is_array or isinstance(x, float | np.floating)
