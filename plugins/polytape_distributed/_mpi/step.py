"""A training step whose gradients and losses are those of all the ranks' rows together."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import gradient_hook, is_recording, sharing_batch, take_apart
from polytape_distributed._mpi import copies
from polytape_distributed._mpi.combining import Combining, Plan
from polytape_distributed._mpi.shards import Batch, Share

_COMPARED_EVERY = 1024  # Steps. Before that, the copies are compared at each power of two.
running: ContextVar[Combining | None] = ContextVar("running", default=None)  # The call of a step.


class Step:
    """A function under `data_parallel`. Attributes, such as `tape`, are the function's own."""

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._plan = function, plan
        self._calls = itertools.count()

    def __get__(self, instance: object, owner: type | None = None) -> Step:
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        method = copy.copy(self)
        method._function = self._function.__get__(instance, owner)
        return method

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._function, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if running.get() is not None:
            raise pt.ArgumentError("one data_parallel step calls another: decorate only the outer")
        job, batch = self._plan.job, Batch((args, kwargs)) if self._plan.shard else None
        if not is_recording():
            self._check(batch, next(self._calls))
        (args, kwargs), share = batch.split(job) if batch else ((args, kwargs), Share(1, job.size))
        shards = batch.shards if batch else []
        combining = Combining(
            self._plan,
            share,
            shapes=frozenset(tuple(x.shape) for x in shards),
            recorded=tuple(x for x in shards if is_recording() and isinstance(x, pt.Tensor)),
        )
        token = running.set(combining)
        try:
            with gradient_hook(combining), sharing_batch(combining), pt.random.stream(job.rank):
                result = self._function(*args, **kwargs)
        finally:
            running.reset(token)
        if batch:
            batch.write_back(job)
        return self._combined(result, combining)

    def _check(self, batch: Batch | None, calls: int) -> None:
        """For mistakes that would else train on in silence."""
        job, replica = self._plan.job, self._plan.replica
        if calls == 0 and batch:
            batch.check_layout(job, replica.time_first)
        if calls.bit_count() == 1 or calls % _COMPARED_EVERY == 0:
            if batch:
                batch.check_alike(job)
            if calls:
                copies.compare(job, replica.tensors)

    def _combined(self, result: Any, combining: Combining) -> Any:
        """Results lose their history, since a `backward()` outside would not be averaged."""
        tensors, rebuild = take_apart(result)
        losses, put_back = take_apart([x.detach() for x in tensors], _is_loss)
        if losses or combining.own_statistics():
            losses = combining.figures(losses)
        result = rebuild(put_back(losses))
        numbers, rebuild = take_apart(result, _is_number)
        return rebuild(combining.numbers(numbers)) if numbers and not is_recording() else result


def _is_loss(x: object) -> bool:
    return isinstance(x, pt.Tensor) and not x.ndim and pt.isdtype(x.dtype, "real floating")


def _is_number(x: object) -> bool:
    is_array = isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind == "f"
    return is_array or isinstance(x, float | np.floating)
