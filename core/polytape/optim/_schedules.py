"""Learning-rate schedules. One formula serves Python numbers and, inside `jit`, tensors."""

from __future__ import annotations

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from polytape._base.dtypes import float32, int32
from polytape._base.errors import ArgumentError, DTypeError, RecordingError
from polytape._ops.arguments import as_integer, unboxed
from polytape._ops.elementary import sin
from polytape._ops.logic import where
from polytape._tensor import context
from polytape._tensor.restore import check_keys
from polytape._tensor.tensor import Tensor
from polytape.optim._dial import Dial
from polytape.optim._optimizer import Optimizer, check_numbers
from polytape.optim._resuming import Position

Number = Any  # A Python number, or a tensor of one.


def _where(condition: Any, a: Number, b: Number) -> Number:
    return where(condition, a, b) if isinstance(condition, Tensor) else a if condition else b


def _at_most(x: Number, limit: int) -> Number:
    return _where(x < limit, x, limit)


class LRScheduler:
    """Sets the rate of each group at each `step`. A subclass overrides `get_lr`."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"a schedule takes an optimizer, not {type(optimizer).__name__}")
        context.refuse_recording("a schedule")
        self.optimizer, groups = optimizer, optimizer.param_groups
        self._epoch = Dial("last_epoch", 0, int32, groups[0]["params"][0].device)
        self._position = Position(self._epoch)
        starts = optimizer._resumption.schedule_starts(groups, self._position)
        self.base_lrs = [group.setdefault("initial_lr", group["lr"]) for group in groups]
        if starts:
            self._set_rates(self.get_lr())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, unboxed(value))

    @property
    def last_epoch(self) -> Number:
        """How often `step` has been called. Inside a `jit` function it is a tensor."""
        return self._epoch.get()

    def step(self) -> None:
        """Go on to the next rates. Nothing is compiled again, inside a `jit` function or out."""
        if (problem := self._position.problem) is not None:
            raise ArgumentError(f"{type(self).__name__} cannot step, as {problem}")
        if len(self.base_lrs) != len(self.optimizer.param_groups):
            raise ArgumentError("the optimizer has gained a group since its schedule was made")
        self._epoch.set(self.last_epoch + 1)
        self._set_rates(self.get_lr())

    def _set_rates(self, rates: Sequence[Number]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = rate

    def get_lr(self) -> list[Number]:
        """The rate of each group for `last_epoch`, given that it has that of the one before."""
        epoch = self.last_epoch
        return [self._rate(epoch, rate, group) for group, rate in enumerate(self.get_last_lr())]

    def get_last_lr(self) -> list[Number]:
        """The rate of each group."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        """As in PyTorch, it scales the rate that is there, so several schedules multiply."""
        floor, now = getattr(self, "eta_min", 0.0), self._factor(epoch)
        before = _where(epoch > 0, self._factor(_where(epoch > 0, epoch - 1, 0)), 1.0)
        above = _where(before > 0, rate, self.base_lrs[group]) - floor
        return floor + above * (now / _where(before > 0, before, 1.0))

    def _factor(self, epoch: Number) -> Number:
        """The share of the initial rate, above `eta_min`, that this schedule alone would give."""
        raise NotImplementedError(f"{type(self).__name__} has no get_lr method")

    def _options(self) -> dict[str, Any]:
        return {n: x for n, x in vars(self).items() if n[0] != "_" and _is_plain(x)}

    def state_dict(self) -> dict[str, Any]:
        """The options, the count of steps and the rates."""
        progress = {"last_epoch": self.last_epoch, "_last_lr": self.get_last_lr()}
        return copy.deepcopy(self._options()) | progress

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """If a key is missing, nothing changes. The rates of a loaded optimizer stay."""
        self._check_state(state_dict)
        resumption, groups = self.optimizer._resumption, self.optimizer.param_groups
        self._set_rates(resumption.schedule_loads(groups, self._position, state_dict))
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


def _number(name: str, value: float, most: float = math.inf) -> float:
    check_numbers({name: value}, name)
    if value > most:
        raise ArgumentError(f"{name} is from 0 to {most}, not {value}")
    return float(value)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(epoch)`, with one function or one for each group."""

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
            raise ArgumentError(f"lr_lambda is a function, or one for each of {groups} groups")
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        # As a float, since integer tensors wrap, and have no negative powers.
        epoch = epoch.astype(float32) if isinstance(epoch, Tensor) else epoch
        try:
            return self.base_lrs[group] * unboxed(self.lr_lambdas[group](epoch))
        except RecordingError:
            raise RecordingError(
                "inside a jit function, lr_lambda gets the step as a tensor: write it with "
                "polytape.where and polytape.minimum, or call the schedule's step() outside"
            ) from None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "lr_lambdas": [None] * len(self.lr_lambdas)}


class StepLR(LRScheduler):
    """Multiplies the rate by `gamma` every `step_size` steps."""

    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        self.step_size, self.gamma = as_integer(step_size, "step_size", 1), _number("gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        return _where((epoch > 0) & (epoch % self.step_size == 0), rate * self.gamma, rate)


class MultiStepLR(LRScheduler):
    """Multiplies the rate by `gamma` at each of the milestones."""

    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        given = [as_integer(milestone, "a milestone", 0) for milestone in milestones]
        self.milestones = dict(Counter(given))
        self.gamma = _number("gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        for milestone, times in self.milestones.items():
            rate = _where(epoch == milestone, rate * self.gamma**times, rate)
        return rate


class ExponentialLR(LRScheduler):
    """Multiplies the rate by `gamma` at each step."""

    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        self.gamma = _number("gamma", gamma)
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        # In float32, gamma itself would be rounded the same way at every step.
        return _where(epoch > 0, rate - rate * (1 - self.gamma), rate)


class ConstantLR(LRScheduler):
    """The rate times `factor` for the first `total_iters` steps."""

    def __init__(self, optimizer: Optimizer, factor: float = 1 / 3, total_iters: int = 5) -> None:
        self.factor = _number("factor", factor, 1)
        self.total_iters = as_integer(total_iters, "total_iters", 0)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        return _where(epoch < self.total_iters, self.factor, 1.0)


class LinearLR(LRScheduler):
    """A warm-up: the rate times a factor that moves evenly over `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
    ) -> None:
        self.start_factor = _number("start_factor", start_factor, 1)
        self.end_factor = _number("end_factor", end_factor, 1)
        self.total_iters = as_integer(total_iters, "total_iters", 1)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        done = _at_most(epoch, self.total_iters)
        ends = self.start_factor * (self.total_iters - done) + self.end_factor * done
        return ends / self.total_iters

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        return _where(epoch > self.total_iters, rate, super()._rate(epoch, rate, group))


class CosineAnnealingLR(LRScheduler):
    """Lowers the rate to `eta_min` along half a cosine of `T_max` steps. Later it rises again."""

    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        self.T_max, self.eta_min = as_integer(T_max, "T_max", 1), _number("eta_min", eta_min)
        super().__init__(optimizer)

    def _factor(self, epoch: Number) -> Number:
        left = (self.T_max - epoch % (2 * self.T_max)) * (math.pi / 2 / self.T_max)
        return (sin(left) if isinstance(left, Tensor) else math.sin(left)) ** 2


class SequentialLR(LRScheduler):
    """One schedule after another. At each milestone, the next starts from the initial rate."""

    def __init__(
        self, optimizer: Optimizer, schedulers: Sequence[LRScheduler], milestones: Sequence[int]
    ) -> None:
        self._schedulers = list(schedulers)
        self._milestones = [as_integer(milestone, "a milestone", 0) for milestone in milestones]
        if len(self._milestones) != len(self._schedulers) - 1:
            raise ArgumentError(
                f"{len(self._schedulers)} schedules need one milestone fewer: {milestones}"
            )
        if self._milestones != sorted(self._milestones):
            raise ArgumentError(f"the milestones must rise, and are {milestones}")
        if any(getattr(each, "optimizer", None) is not optimizer for each in self._schedulers):
            raise ArgumentError("each of the schedules must be of this optimizer")
        if own := [
            each for each in self._schedulers if type(each).get_lr is not LRScheduler.get_lr
        ]:
            raise ArgumentError(
                f"{type(own[0]).__name__} has a get_lr of its own, which cannot be part of a "
                "sequence: use a LambdaLR"
            )
        super().__init__(optimizer)

    def _rate(self, epoch: Number, rate: Number, group: int) -> Number:
        found = rate
        for each, (start, end) in self._spans():
            if (active := (epoch >= start) & (epoch < end)) is not False:
                own = _where(active, epoch - start, 0)
                before = _where(own == 0, each.base_lrs[group], rate)
                found = _where(active, each._rate(own, before, group), found)
        return found

    def _spans(self) -> Iterable[tuple[LRScheduler, tuple[int, int]]]:
        spans = itertools.pairwise([0, *self._milestones, 2**31 - 1])
        return zip(self._schedulers, spans, strict=True)

    def _options(self) -> dict[str, Any]:
        return {"_milestones": self._milestones}

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["_schedulers"] = [
            {**each.state_dict(), "last_epoch": max(min(state["last_epoch"], end - 1) - start, -1)}
            for each, (start, end) in self._spans()
        ]
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        rates = self.get_last_lr()
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each.load_state_dict({**state, "last_epoch": 0})
        self._set_rates(rates)  # A part that is not active has older ones.

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        check_keys(state_dict, ["_schedulers"], state_dict)
        if len(state_dict["_schedulers"]) != len(self._schedulers):
            raise ArgumentError(f"_schedulers must hold {len(self._schedulers)} state dicts")
        for each, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            each._check_state({**state, "last_epoch": 0})
