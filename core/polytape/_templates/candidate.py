"""Candidates: the alternative implementations of a fusion group that templates offer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from polytape._base.dtypes import DType, Spec
from polytape._base.symbolic.sizes import hint, require
from polytape._device_spec import DeviceSpec
from polytape._kernel.index import Index
from polytape._kernel.memory import Memory
from polytape._tape.graph import Graph


@dataclass(frozen=True, eq=False)
class Part:
    """One generated kernel body of a candidate.

    Attributes:
        threads: The size of a workgroup.
        workgroups: The number of workgroups.
        emit: `emit(memory, workgroup)` writes the body in the kernel language. `memory[value]` is
            the array of a value of the fusion group, and `workgroup` is this workgroup's `Index`.
        pointwise: Whether each thread reads all that it needs before it writes, and writes its
            outputs at the positions that it has read. An output can then reuse an input's buffer.
        by_rows: Whether the same holds for the elements of each row of a reduction.
    """

    threads: int
    workgroups: int
    emit: Callable[[Sequence[Memory], Index], None]
    pointwise: bool = False
    by_rows: bool = False


@dataclass(frozen=True, eq=False)
class Call:
    """A step of a candidate that calls a library or launches a hand-written kernel.

    Attributes:
        name: The name that the profile shows, which `KernelDevice.load_call` also receives.
        handle: A `Source` is compiled and launched like any kernel. Anything else, preferably
            plain data such as a `Gemm`, goes through `KernelDevice.load_call`.
        reads: The values that it reads. Their windows come first in the launch.
        writes: The values that it writes. Their windows come last.
        workgroups: The number of workgroups for a `Source`.
    """

    name: str
    handle: Any
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    workgroups: int = 1


class CostModel(NamedTuple):
    """Predicts a candidate's time for any sizes.

    Attributes:
        family: A name for the model. Only the times of one family are compared.
        time: Returns the time, as an expression of the body's sizes.
    """

    family: str
    time: Callable[[], float]


@dataclass(frozen=True, eq=False)
class Candidate:
    """One implementation of a fusion group. The autotuner compares the candidates on offer.

    Attributes:
        name: The name that `Engine.compile(candidate=...)` accepts and the profile shows.
        steps: The launches, in order. They can pass data on through any value of the group, and
            through scratch tensors.
        scratch: The specs of the scratch tensors, which are numbered after the group's values.
        preferred: Whether a plugin's candidate goes before the built-in ones, even without tuning.
        estimate: Its predicted time in clock cycles, if there is a model. Quick autotuning leaves
            out the candidates whose estimates are far above the default's.
        cost_model: For dynamic sizes, lets each call take the kernel that is fastest for its own.
    """

    name: str
    steps: tuple[Part | Call, ...]
    scratch: tuple[Spec, ...] = ()
    preferred: bool = False
    estimate: float | None = None
    cost_model: CostModel | None = None


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def split_steps(total: int, splits: int) -> tuple[int, int]:
    """Divide a loop among about `splits` workgroups. Return the steps of each, and their number.

    None of them is empty. If the total is dynamic, a loop that is split at all has fixed steps.
    """
    if splits == 1:
        return total, 1
    steps = ceil_div(hint(total), splits)
    return steps, ceil_div(total, steps)


def limit_growth(steps: int, most: int) -> None:
    """Guard that a serial sum of dynamic length stays short, which bounds its rounding error."""
    require(steps <= max(most, 2 * hint(steps)))


def modest_local_bytes(spec: DeviceSpec) -> int:
    """Return the workgroup memory that a kernel can take and still share a core with others."""
    return min(spec.local_bytes, 48 << 10)


def ceil_power_of_two(n: int) -> int:
    """Return the smallest power of two that is at least `n`, or 1."""
    return 1 << (max(n, 1) - 1).bit_length()


def floor_power_of_two(n: int) -> int:
    """Return the largest power of two that is at most `n`, or 1."""
    return 1 << (max(n, 1).bit_length() - 1)


class Scratch(list[Spec]):
    """The scratch tensors of a candidate."""

    def __init__(self, body: Graph) -> None:
        self._first = len(body.values)

    def new(self, size: int, dtype: DType) -> int:
        """Add a flat tensor, and return its value number."""
        self.append(Spec((size,), dtype))
        return self._first + len(self) - 1
