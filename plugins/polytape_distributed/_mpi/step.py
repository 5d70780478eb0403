"""A training step whose gradients and losses are those of all the ranks' rows together."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

import polytape as pt
from polytape.plugin import gradient_hook, is_recording, take_apart
from polytape_distributed._mpi.combining import Combining, Plan
from polytape_distributed._mpi.shards import Batch, Share

_inside: ContextVar[bool] = ContextVar("inside", default=False)


class Step:
    """A function under `data_parallel`. Attributes, such as `tape`, are the function's own."""

    def __init__(self, function: Callable[..., Any], plan: Plan) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._plan = function, plan
        self._figures = pt.jit(Combining.figures, tune="off")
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
        combining, token = Combining(self._plan, share), _inside.set(True)
        try:
            with gradient_hook(combining), pt.random.stream(job.rank):
                result = self._function(*args, **kwargs)
        finally:
            _inside.reset(token)
        return self._combined(result, combining)

    def _combined(self, result: Any, combining: Combining) -> Any:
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
