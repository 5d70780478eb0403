"""Lets an optimizer and its schedules be made and loaded in any order.

A schedule scales the rates that it finds, so it is right only if its count of steps and the
optimizer's rates come from the same moment of a run.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from polytape.optim._dial import Dial

Groups = Sequence[Mapping[str, Any]]

_NOT_RESUMED = (
    "its optimizer has loaded the rates of another run, and the schedule is at its start: load "
    "the schedule's state too or, to start a new one, load the optimizer, delete each group's "
    '"initial_lr", and then make the schedule'
)
_NO_RATES = "the state that it loaded has no rates: load the optimizer's state too"


def _rates(groups: Groups) -> list[float]:
    return [group["lr"] for group in groups]


class Position:
    """One schedule's part in a `Resumption`. With a `problem`, the schedule refuses to step."""

    def __init__(self, epoch: Dial) -> None:
        self.epoch = epoch
        self.problem: str | None = None
        self.loaded = False
        self.rates_loaded = False  # Whether the optimizer has been loaded since the schedule.
        self.displaced: list[float] | None = None  # What a loaded optimizer had before it.


class Resumption:
    """What an optimizer and its schedules have loaded."""

    def __init__(self) -> None:
        self._positions: weakref.WeakSet[Position] = weakref.WeakSet()
        self._loaded = False
        self._awaits_schedule = False
        # From before the optimizer was loaded. Loading them again undoes that.
        self._old_rates: list[float] | None = None

    def schedule_starts(self, groups: Groups, position: Position) -> bool:
        """Whether a new schedule may set its first rates. Else it has to be loaded."""
        self._positions.add(position)
        if not any("initial_lr" in group for group in groups):
            self._awaits_schedule = False
        if self._awaits_schedule:
            position.problem, position.rates_loaded = _NOT_RESUMED, True
            return False
        position.displaced = _rates(groups) if self._loaded else None
        self._old_rates = None
        return True

    def optimizer_loads(self, groups: Groups, saved: Groups) -> None:
        old_rates = self._old_rates or _rates(groups)
        moved = _rates(saved) != old_rates
        self._loaded, self._old_rates = True, old_rates if moved else None
        self._awaits_schedule = (
            any("initial_lr" in options for options in saved)
            and (moved or not self._positions)
            and not any(position.loaded for position in self._positions)
        )
        for position in self._positions:
            unstarted = not position.loaded and position.epoch.get() == 0
            position.problem = _NOT_RESUMED if moved and unstarted else None
            position.rates_loaded = True

    def schedule_loads(
        self, groups: Groups, position: Position, saved: Mapping[str, Any]
    ) -> Sequence[float]:
        """The rates to go on with: a loaded optimizer's, and else the schedule's."""
        rates, position.problem = _rates(groups), None
        if not position.rates_loaded:
            if len(saved.get("_last_lr", ())) == len(groups):
                rates = saved["_last_lr"]
            elif position.displaced is not None and position.epoch.get() == 0:
                rates = position.displaced
            elif saved["last_epoch"] != position.epoch.get():
                position.problem = _NO_RATES
        position.loaded, position.rates_loaded, position.displaced = True, False, None
        self._awaits_schedule, self._old_rates = False, None
        return rates
