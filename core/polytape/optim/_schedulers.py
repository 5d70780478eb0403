"""Learning-rate schedulers. Each formula works on Python numbers and, inside `jit`, on tensors."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from polytape._base.dtypes import float32, int32
from polytape._base.errors import ArgumentError, DTypeError, RecordingError
from polytape._ops.arguments import as_integer, unwrap_scalar
from polytape._ops.elementwise.comparison import where
from polytape._ops.elementwise.transcendental import sin
from polytape._tensor import context
from polytape._tensor.restore import check_keys
from polytape._tensor.tensor import Tensor
from polytape.optim._device_scalar import DeviceScalar
from polytape.optim._optimizer import Optimizer, check_numbers
from polytape.optim._resume import SchedulerState

Number = Any  # A Python number or a 0-d tensor.


def _where(condition: Any, a: Number, b: Number) -> Number:
    return where(condition, a, b) if isinstance(condition, Tensor) else a if condition else b


def _at_most(x: Number, limit: int) -> Number:
    return _where(x < limit, x, limit)


class LRScheduler:
    """The base class of learning-rate schedulers. A subclass overrides `get_lr`.

    `step` can be called inside a `jit` function or between its calls, and neither causes
    recompilation. Inside, the rates are computed in float32 and the schedule becomes part of the
    function's tape.

    There is no `last_epoch` argument. To resume, load the state dicts of both the optimizer and the
    scheduler, in either order. The scheduler may be created before or after the optimizer is
    loaded. If only the optimizer is loaded with the rates of another run, `step` raises. To start a
    new schedule from loaded rates, delete `group["initial_lr"]` from each of
    `optimizer.param_groups` before you create the scheduler.

    Args:
        optimizer: The optimizer whose groups' learning rates are set.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"a scheduler takes an optimizer, not {type(optimizer).__name__}")
        context.refuse_recording("a scheduler")
        self.optimizer, groups = optimizer, optimizer.param_groups
        self._epoch = DeviceScalar("last_epoch", 0, int32, groups[0]["params"][0].device)
        self._load_state = SchedulerState(self._epoch)
        starts = optimizer._resume_state.on_scheduler_created(groups, self._load_state)
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in groups]
        if starts:
            self._set_rates(self.get_lr())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, unwrap_scalar(value))

    @property
    def last_epoch(self) -> Number:
        """The number of calls of `step`. Inside a `jit` function it is a tensor."""
        return self._epoch.get()

    def step(self) -> None:
        """Advance the schedule by one step, and set each group's learning rate."""
        if (problem := self._load_state.problem) is not None:
            raise ArgumentError(f"{type(self).__name__} cannot step, because {problem}")
        if len(self.base_lrs) != len(self.optimizer.param_groups):
            raise ArgumentError("the optimizer has gained a group since its scheduler was created")
        self._epoch.set(self.last_epoch + 1)
        self._set_rates(self.get_lr())

    def _set_rates(self, rates: Sequence[Number]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[Number]:
        """Return each group's rate for `last_epoch`. The groups still hold the previous rates."""
        epoch = self.last_epoch
        return [self._rate(epoch, rate, group) for group, rate in enumerate(self.get_last_lr())]

    def get_last_lr(self) -> list[Number]:
        """Return each group's current learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        """Scale the current rate, as PyTorch does, so that several schedulers compose."""
        floor, now = getattr(self, "eta_min", 0.0), self._factor(epoch)
        before = _where(epoch > 0, self._factor(_where(epoch > 0, epoch - 1, 0)), 1.0)
        above = _where(before > 0, rate, self.base_lrs[group]) - floor
        return floor + above * (now / _where(before > 0, before, 1.0))

    def _factor(self, epoch: Number) -> Number:
        """Return the fraction of the initial rate above `eta_min` that this schedule gives."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def _options(self) -> dict[str, Any]:
        return {n: x for n, x in vars(self).items() if n[0] != "_" and _is_plain(x)}

    def state_dict(self) -> dict[str, Any]:
        """Return the options, the step count and the current rates."""
        progress = {"last_epoch": self.last_epoch, "_last_lr": self.get_last_lr()}
        return copy.deepcopy(self._options()) | progress

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a state dict. An optimizer that has already been loaded keeps its rates.

        If a key is missing, nothing changes.
        """
        self._check_state(state_dict)
        resume_state, groups = self.optimizer._resume_state, self.optimizer.param_groups
        self._set_rates(resume_state.on_scheduler_loaded(groups, self._load_state, state_dict))
        for name in self._options():
            setattr(self, name, copy.deepcopy(state_dict[name]))
        self._epoch.set(int(state_dict["last_epoch"]))

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        check_keys(state_dict, [*self._options(), "last_epoch"], state_dict)
        as_integer(state_dict["last_epoch"], "last_epoch", 0)
        if len(state_dict.get("base_lrs", self.base_lrs)) != len(self.base_lrs):
            raise ArgumentError(
                f"base_lrs must have a rate for each of {len(self.base_lrs)} groups"
            )


def _is_plain(x: Any) -> bool:
    if isinstance(x, list | tuple | dict):
        return all(map(_is_plain, x.values() if isinstance(x, dict) else x))
    return isinstance(x, int | float | str | None)


def _checked_float(name: str, value: float, maximum: float = math.inf) -> float:
    check_numbers({name: value}, name)
    if value > maximum:
        raise ArgumentError(f"{name} must be from 0 to {maximum}, not {value}")
    return float(value)


class LambdaLR(LRScheduler):
    """Sets the rate to the initial rate times a function of the step.

    Args:
        optimizer: The optimizer.
        lr_lambda: One function, or one for each group. Inside `jit` it receives the step as a
            float32 tensor, so write it with `pt.where` and `pt.minimum` instead of `if`.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[Number], Number] | Sequence[Callable[[Number], Number]],
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = (
            list(lr_lambda) if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        )
        if len(self.lr_lambdas) != groups or not all(map(callable, self.lr_lambdas)):
            raise ArgumentError(f"lr_lambda must be a function, or one for each of {groups} groups")
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        # Pass a float, because integer tensors wrap and cannot take negative powers.
        epoch = epoch.astype(float32) if isinstance(epoch, Tensor) else epoch
        try:
            return self.base_lrs[group] * unwrap_scalar(self.lr_lambdas[group](epoch))
        except RecordingError:
            raise RecordingError(
                "inside a jit function, lr_lambda gets the step as a tensor: write it with "
                "polytape.where and polytape.minimum, or call the scheduler's step() outside"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "lr_lambdas": [None] * len(self.lr_lambdas)}


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps.

    Example:
        >>> optimizer = pt.optim.SGD([nn.Parameter([1.0])], lr=1.0)
        >>> scheduler = pt.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)
        >>> for _ in range(4):
        ...     scheduler.step()
        >>> scheduler.get_last_lr()
        [0.25]
    """

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = (
            as_integer(step_size, "step_size", 1),
            _checked_float("gamma", gamma),
        )
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        return _where((epoch > 0) & (epoch % self.step_size == 0), rate * self.gamma, rate)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        given = [as_integer(milestone, "a milestone", 0) for milestone in milestones]
        self.milestones = dict(Counter(given))
        self.gamma = _checked_float("gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        for milestone, times in self.milestones.items():
            rate = _where(epoch == milestone, rate * self.gamma**times, rate)
        return rate


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at scheduler step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = _checked_float("gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        # Multiplying by gamma in float32 would repeat its rounding error at every step.
        return _where(epoch > 0, rate - rate * (1 - self.gamma), rate)


class ConstantLR(LRScheduler):
    """Scales the rate by `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor = _checked_float("factor", factor, 1)
        self.total_iters = as_integer(total_iters, "total_iters", 0)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        return _where(epoch < self.total_iters, self.factor, 1.0)


class LinearLR(LRScheduler):
    """Scales the rate by a factor that changes linearly, which is the usual warm-up.

    Args:
        optimizer: The optimizer.
        start_factor: The factor at step 0, from 0 to 1.
        end_factor: The factor from step `total_iters` on, from 0 to 1.
        total_iters: The number of steps that the change takes.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = _checked_float("start_factor", start_factor, 1)
        self.end_factor = _checked_float("end_factor", end_factor, 1)
        self.total_iters = as_integer(total_iters, "total_iters", 1)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        done = _at_most(epoch, self.total_iters)
        ends = self.start_factor * (self.total_iters - done) + self.end_factor * done
        return ends / self.total_iters

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        return _where(epoch > self.total_iters, rate, super()._rate(epoch, rate, group))


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine of `T_max` steps, then raises it again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = as_integer(T_max, "T_max", 1), _checked_float("eta_min", eta_min)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        left = (self.T_max - epoch % (2 * self.T_max)) * (math.pi / 2 / self.T_max)
        return (sin(left) if isinstance(left, Tensor) else math.sin(left)) ** 2


class SequentialLR(LRScheduler):
    """Runs several schedulers one after another. Each starts from the initial rate.

    Args:
        optimizer: The optimizer, which all the schedulers must share.
        schedulers: The schedulers in order. None of them may override `get_lr`.
        milestones: The steps at which the next scheduler takes over.

    Example:
        >>> from polytape.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
        >>> optimizer = pt.optim.SGD([nn.Parameter([1.0])], lr=1.0)
        >>> phases = [LinearLR(optimizer, 0.25, total_iters=10), CosineAnnealingLR(optimizer, 90)]
        >>> SequentialLR(optimizer, phases, milestones=[10]).get_last_lr()
        [0.25]
    """

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers = list(schedulers)
        self._milestones = [as_integer(milestone, "a milestone", 0) for milestone in milestones]
        if len(self._milestones) != len(self._schedulers) - 1:
            raise ArgumentError(
                f"{len(self._schedulers)} schedulers need one milestone fewer, not {milestones}"
            )
        if self._milestones != sorted(self._milestones):
            raise ArgumentError(f"the milestones must be in increasing order, not {milestones}")
        if any(
            getattr(scheduler, "optimizer", None) is not optimizer for scheduler in self._schedulers
        ):
            raise ArgumentError("all the schedulers must belong to this optimizer")
        if own := [
            scheduler
            for scheduler in self._schedulers
            if type(scheduler).get_lr is not LRScheduler.get_lr
        ]:
            raise ArgumentError(
                f"{type(own[0]).__name__} overrides get_lr, so it cannot be part of a "
                "SequentialLR: use a LambdaLR"
            )
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        found = rate
        for scheduler, (start, end) in self._spans():
            if (active := (epoch >= start) & (epoch < end)) is not False:
                own = _where(active, epoch - start, 0)
                before = _where(own == 0, scheduler.base_lrs[group], rate)
                found = _where(active, scheduler._rate(own, before, group), found)
        return found

    def _spans(self) -> Iterable[tuple[LRScheduler, tuple[int, int]]]:
        spans = itertools.pairwise([0, *self._milestones, 2**31 - 1])
        return zip(self._schedulers, spans, strict=True)

    def _options(self) -> dict[str, Any]:
        return {"_milestones": self._milestones}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["_schedulers"] = [
            {
                **scheduler.state_dict(),
                "last_epoch": max(min(state["last_epoch"], end - 1) - start, -1),
            }
            for scheduler, (start, end) in self._spans()
        ]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        rates = self.get_last_lr()
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler.load_state_dict({**state, "last_epoch": 0})
        self._set_rates(rates)  # An inactive scheduler has just restored older rates.

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        check_keys(state_dict, ["_schedulers"], state_dict)
        if len(state_dict["_schedulers"]) != len(self._schedulers):
            raise ArgumentError(f"_schedulers must hold {len(self._schedulers)} state dicts")
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler._check_state({**state, "last_epoch": 0})
