"""The wrapper that runs a training step on one rank's shard and synchronizes its results."""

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
from polytape_distributed._mpi import replicated
from polytape_distributed._mpi.gradient_sync import GradientSync, StepConfig
from polytape_distributed._mpi.sharding import Batch, Share

_COMPARE_INTERVAL = 1024  # In steps. Until then, replicas are compared at each power of two.
# The step in progress, if any.
current_step: ContextVar[GradientSync | None] = ContextVar("running", default=None)


class Step:
    """A function decorated with `data_parallel`. It forwards attributes such as `tape`."""

    def __init__(self, function: Callable[..., Any], config: StepConfig) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._config = function, config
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
        if current_step.get() is not None:
            raise pt.ArgumentError(
                "one data_parallel step calls another. Decorate only the outer function"
            )
        job = self._config.job
        batch = Batch((args, kwargs)) if self._config.shard else None
        if not is_recording():
            self._check_consistency(batch, next(self._calls))
        share = Share(1, job.size)
        if batch:
            (args, kwargs), share = batch.split(job)
        shards = batch.shards if batch else []
        sync = GradientSync(
            self._config,
            share,
            shapes=frozenset(tuple(x.shape) for x in shards),
            recorded=tuple(x for x in shards if is_recording() and isinstance(x, pt.Tensor)),
        )
        token = current_step.set(sync)
        try:
            with gradient_hook(sync), sharing_batch(sync), pt.random.stream(job.rank):
                result = self._function(*args, **kwargs)
        finally:
            current_step.reset(token)
        if batch:
            batch.write_back(job)
        return self._reduce_results(result, sync)

    def _check_consistency(self, batch: Batch | None, calls: int) -> None:
        """Catch the mistakes that would otherwise let training continue with wrong results."""
        job, replica = self._config.job, self._config.replica
        if calls == 0 and batch:
            batch.check_layout(job, replica.time_first)
        if calls.bit_count() == 1 or calls % _COMPARE_INTERVAL == 0:
            if batch:
                batch.check_same_batch(job)
            if calls:
                replicated.compare(job, replica.tensors)

    def _reduce_results(self, result: Any, sync: GradientSync) -> Any:
        """All-reduce the scalar results, and detach all results.

        They are detached because a `backward()` outside the step would not be synchronized.
        """
        tensors, rebuild = take_apart(result)
        losses, restore_losses = take_apart([x.detach() for x in tensors], _is_loss)
        if losses or sync.local_statistics():
            losses = sync.reduce_results(losses)
        result = rebuild(restore_losses(losses))
        numbers, rebuild = take_apart(result, _is_number)
        return rebuild(sync.reduce_numbers(numbers)) if numbers and not is_recording() else result


def _is_loss(x: object) -> bool:
    return isinstance(x, pt.Tensor) and not x.ndim and pt.isdtype(x.dtype, "real floating")


def _is_number(x: object) -> bool:
    is_array = isinstance(x, np.ndarray) and not x.ndim and x.dtype.kind == "f"
    return is_array or isinstance(x, float | np.floating)
