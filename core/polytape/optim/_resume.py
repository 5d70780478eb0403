"""Lets an optimizer and its schedulers be created and loaded in any order.

A scheduler scales the current learning rates, so it is correct only if its step count and the
optimizer's rates come from the same point of a run.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from polytape.optim._device_scalar import DeviceScalar

Groups = Sequence[Mapping[str, Any]]

_NOT_RESUMED = (
    "its optimizer has loaded the learning rates of another run, but the scheduler is at step 0. "
    "Load the scheduler's state too. To start a new schedule instead, load the optimizer, delete "
    "each group's initial_lr, and then create the scheduler"
)
_NO_RATES = "the state that it loaded has no rates: load the optimizer's state too"


def _rates(groups: Groups) -> list[float]:
    return [group["lr"] for group in groups]


class SchedulerState:
    """What `ResumeState` knows about one scheduler. If `problem` is set, `step` raises it."""

    def __init__(self, epoch: DeviceScalar) -> None:
        self.epoch = epoch
        self.problem: str | None = None
        self.loaded = False
        self.rates_loaded = False  # Whether the optimizer was loaded after the scheduler.
        # The loaded rates that the scheduler's constructor overwrote.
        self.overwritten_rates: list[float] | None = None


class ResumeState:
    """Tracks what an optimizer and its schedulers have loaded."""

    def __init__(self) -> None:
        self._schedulers: weakref.WeakSet[SchedulerState] = weakref.WeakSet()
        self._loaded = False
        self._awaits_scheduler = False
        # The rates from before the optimizer was loaded. Loading them again undoes that load.
        self._old_rates: list[float] | None = None

    def on_scheduler_created(self, groups: Groups, scheduler: SchedulerState) -> bool:
        """Return whether a new scheduler may set its first rates, or must wait to be loaded."""
        self._schedulers.add(scheduler)
        if not any("initial_lr" in group for group in groups):
            self._awaits_scheduler = False
        if self._awaits_scheduler:
            scheduler.problem, scheduler.rates_loaded = _NOT_RESUMED, True
            return False
        scheduler.overwritten_rates = _rates(groups) if self._loaded else None
        self._old_rates = None
        return True

    def on_optimizer_loaded(self, groups: Groups, saved: Groups) -> None:
        old_rates = self._old_rates or _rates(groups)
        changed = _rates(saved) != old_rates
        self._loaded, self._old_rates = True, old_rates if changed else None
        self._awaits_scheduler = (
            any("initial_lr" in options for options in saved)
            and (changed or not self._schedulers)
            and not any(scheduler.loaded for scheduler in self._schedulers)
        )
        for scheduler in self._schedulers:
            unstarted = not scheduler.loaded and scheduler.epoch.get() == 0
            scheduler.problem = _NOT_RESUMED if changed and unstarted else None
            scheduler.rates_loaded = True

    def on_scheduler_loaded(
        self, groups: Groups, scheduler: SchedulerState, saved: Mapping[str, Any]
    ) -> Sequence[float]:
        """Return the rates to continue with: a loaded optimizer's, or else the scheduler's."""
        rates, scheduler.problem = _rates(groups), None
        if not scheduler.rates_loaded:
            if len(saved.get("_last_lr", ())) == len(groups):
                rates = saved["_last_lr"]
            elif scheduler.overwritten_rates is not None and scheduler.epoch.get() == 0:
                rates = scheduler.overwritten_rates
            elif saved["last_epoch"] != scheduler.epoch.get():
                scheduler.problem = _NO_RATES
        scheduler.loaded, scheduler.rates_loaded, scheduler.overwritten_rates = True, False, None
        self._awaits_scheduler, self._old_rates = False, None
        return rates
