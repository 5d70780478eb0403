"""The result of `Program.profile`."""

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
from polytape._profiling import text
from polytape._profiling.ceilings import Ceilings, measure_ceilings
from polytape._profiling.chrome import trace_events
from polytape._profiling.kernels import describe
from polytape._profiling.records import KernelTime, roofline_time
from polytape._profiling.timer import LaunchTimer
from polytape._runtime.runner import Runner
from polytape._tensor.dispatch import Operand
from polytape._tensor.tensor import Tensor


@dataclass(frozen=True, repr=False)
class Profile(Sequence[KernelTime]):
    """A sequence of timing records, one for each launch and host step, in order.

    Printing a profile shows it as a table.

    Attributes:
        device: The device's name.
        records: The records. Each has the fields of `Program.kernels`, and the timings.
        ceilings: The device's measured roofline, or None if it runs no kernels.
        replay_seconds: The time of all launches replayed together, or None if host steps run
            between them.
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
        """The sum of the launch times of one run. Hoisted work (the prologue) is not counted."""
        return sum(record.seconds or 0 for record in self if not record.prologue)

    @property
    def floor_seconds(self) -> float:
        """The sum of the roofline times of one run."""
        return sum(record.floor_seconds or 0 for record in self if not record.prologue)

    def table(self, sort: Literal["time", "order"] = "time", limit: int | None = None) -> str:
        """Format the profile as a table.

        Args:
            sort: With `"time"`, identical launches share a row and the most expensive come first.
                With `"order"`, each launch has its own row, in execution order.
            limit: The most rows to show.
        """
        if sort not in ("time", "order"):
            raise ArgumentError(f"sort is one of time, order, not {sort!r}")
        if limit is not None and not (isinstance(limit, Integral) and limit >= 0):
            raise ArgumentError(f"limit is None or a count of rows, not {limit!r}")
        if self.ceilings is None:
            return f"{self.device} runs no kernels"
        head = text.summary(self.device, self, self.ceilings, self.replay_seconds)
        return f"{head}\n\n{text.timed_table(self, limit, by_time=sort == 'time')}"

    def to_dict(self) -> dict[str, Any]:
        """Return the profile as JSON-compatible data."""
        return self._totals() | {"launches": [record.to_dict() for record in self]}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, which Perfetto and chrome://tracing can open.

        The trace lays the measured times end to end. It is not a recording of a single run.
        """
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
    """Profile one run. An argument that is given as a `Spec` is filled with generated data."""
    context = runner.context
    with context.locked():
        if context.compiler is None:
            return Profile(str(context.device))
        with context.pool.temporary():
            return _measure(runner, arguments, state)


def _measure(
    runner: Runner, arguments: Sequence[Operand | Spec], state: Sequence[Tensor]
) -> Profile:
    context = runner.context
    steps = list(describe(runner.plan))
    dtypes = sorted({kernel.dtype for _, kernel in steps if kernel.dtype})
    ceilings = measure_ceilings(context, dtypes)
    timer = LaunchTimer(runner, arguments, state)
    records = []
    for position, (step, kernel) in enumerate(steps):
        seconds, first = timer.time_step(step, position)
        floor, bound = roofline_time(kernel, ceilings)
        records.append(
            KernelTime(
                **vars(kernel), seconds=seconds, floor_seconds=floor, bound=bound, same_as=first
            )
        )
    return Profile(str(context.device), tuple(records), ceilings, timer.replay_seconds())
