"""What the planner knows about a device, and the options of one compilation."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

from polytape._base.errors import ArgumentError
from polytape._base.symbolic.guards import Guard
from polytape._device_spec import DeviceSpec
from polytape._kernel.printer import Dialect
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

Tune = Literal["off", "quick", "full"]


def check_tune(tune: Tune | None) -> None:
    if tune is not None and tune not in get_args(Tune):
        raise ArgumentError(f"tune is one of {', '.join(get_args(Tune))}, not {tune!r}")


@dataclass(frozen=True)
class Options:
    """The options of one compilation.

    Attributes:
        tune: How much autotuning to do. Planning alone does none.
        strict: Raise an error instead of running a task on the host.
        candidate: The name of a candidate to use wherever it is offered.
        any_size: Pass sizes to elementwise kernels at run time, so that all shapes share a kernel.
        invariant: For the step of a loop, how many of its last inputs no step writes.
        recomputed_kernels: A kernel recomputes the work of at most so many kernels upstream.
            Without a bound, each step of a recurrence would redo all the steps before it.
    """

    tune: Tune = "off"
    strict: bool = False
    candidate: str | None = None
    any_size: bool = False
    invariant: int | None = None
    recomputed_kernels: int = 5


@dataclass(frozen=True, eq=False)
class Target:
    """A device as the planner sees it.

    Attributes:
        spec: Its limits, features and costs.
        dialect: The printer of its kernel language.
        plugin_candidates: Returns the candidates that plugins offer for a task's body.
        state: How many of the graph's last inputs stay on the device from run to run.
        sizes: For a dynamic graph, the sizes of the call that its plan must cover.
        conditions: The guards that all of its calls pass.
    """

    spec: DeviceSpec
    dialect: type[Dialect]
    plugin_candidates: Callable[[Graph], Sequence[Candidate]]
    state: int = 0
    sizes: Mapping[str, int] = field(default_factory=dict)
    conditions: Sequence[Guard] = ()
