"""A program's profile, as users hold it."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from numbers import Integral
from typing import Any, Literal, overload

from polytape._base.dtypes import Spec
from polytape._base.errors import ArgumentError
from polytape._base.files import write_atomically
from polytape._engine.profiling import text
from polytape._engine.profiling.ceilings import Ceilings, ceilings
from polytape._engine.profiling.chrome import trace_events
from polytape._engine.profiling.kernels import describe
from polytape._engine.profiling.records import KernelTime, floor_of
from polytape._engine.profiling.rehearsal import Rehearsal
from polytape._engine.runner import Runner
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


@dataclass(frozen=True, repr=False)
class Profile(Sequence[KernelTime]):
    """A record for each launch and host step, in order. It prints as a table.

    `replay_seconds` is the time of the launches run together, if no host step parts them.
    """

    device: str
    records: tuple[KernelTime, ...] = ()
    ceilings: Ceilings | None = None
    replay_seconds: float | None = None

    def __len__(self) -> int:
        return len(self.records)

    @overload
    def __getitem__(self, index: int) -> KernelTime: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[KernelTime]: ...
    def __getitem__(self, index: int | slice) -> KernelTime | Sequence[KernelTime]:
        return self.records[index]

    @property
    def seconds(self) -> float:
        """The sum of the times of one run, which leaves out the prologue."""
        return sum(record.seconds or 0 for record in self if not record.prologue)

    @property
    def floor_seconds(self) -> float:
        """The sum of the floors of one run."""
        return sum(record.floor_seconds or 0 for record in self if not record.prologue)

    def table(self, sort: Literal["time", "order"] = "time", limit: int | None = None) -> str:
        """Identical launches share a row, or by "order" each has its own. `limit` bounds rows."""
        if sort not in ("time", "order"):
            raise ArgumentError(f"sort is one of time, order, not {sort!r}")
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise ArgumentError(f"limit is None or a count of rows, not {limit!r}")
        if self.ceilings is None:
            return f"{self.device} runs no kernels"
        head = text.summary(self.device, self, self.ceilings, self.replay_seconds)
        return f"{head}\n\n{text.timed_table(self, limit, by_time=sort == 'time')}"

    def to_dict(self) -> dict[str, Any]:
        """The profile as JSON can hold it."""
        return self._totals() | {"launches": [record.to_dict() for record in self]}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing open."""
        events = trace_events(self.device, self)
        trace = {"traceEvents": events, "displayTimeUnit": "ns", "otherData": self._totals()}
        write_atomically(path, [json.dumps(trace).encode()], sync=False)

    def _totals(self) -> dict[str, Any]:
        return {
            "device": self.device,
            "seconds": self.seconds,
            "floor_seconds": self.floor_seconds,
            "replay_seconds": self.replay_seconds,
            "ceilings": self.ceilings and asdict(self.ceilings),
        }

    def __repr__(self) -> str:
        return self.table()


def profile(
    runner: Runner, arguments: Sequence[Operand | Spec], state: Sequence[Tensor]
) -> Profile:
    engine = runner.engine
    with engine._guard():
        if engine._target is None:
            return Profile(str(engine.device))
        with engine._pool.uncounted():
            return _rehearsed(runner, arguments, state)


def _rehearsed(
    runner: Runner, arguments: Sequence[Operand | Spec], state: Sequence[Tensor]
) -> Profile:
    engine = runner.engine
    steps = list(describe(runner.schedule, engine.limits))
    found = ceilings(engine, sorted({kernel.dtype for _, kernel in steps if kernel.dtype}))
    rehearsal, records = Rehearsal(runner, arguments, state), []
    for position, (step, kernel) in enumerate(steps):
        (seconds, first), (floor, bound) = rehearsal.take(step, position), floor_of(kernel, found)
        records.append(
            KernelTime(
                **vars(kernel), seconds=seconds, floor_seconds=floor, bound=bound, same_as=first
            )
        )
    return Profile(str(engine.device), tuple(records), found, rehearsal.replay_seconds())
