"""The timing record of one launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from polytape._profiling.ceilings import Ceilings
from polytape._profiling.kernels import Kernel

Bound = Literal["memory", "arithmetic"]


@dataclass(frozen=True, repr=False)
class KernelTime(Kernel):
    """A launch or a host step, with its measured time and its roofline time.

    The roofline time (the *floor*) counts each element once however often it is read, only the
    part that a slice or a gather reads or an in-place update writes, and any partial sums that a
    kernel stores. It counts two flops for each multiply-add of a matmul or of attention, except
    those that `is_causal` hides.

    It ignores caches, so a launch whose data fits in them can exceed 100%. It also ignores repeated
    indices, the work that a mask saves, the arithmetic of elementwise ops and reductions, and
    launch overhead.

    It also has the fields of `Kernel`.

    Attributes:
        seconds: The measured time. None for a host step with effects, which is not run.
        floor_seconds: The roofline time. None for a host step.
        bound: Whether `"memory"` or `"arithmetic"` sets the roofline time.
        same_as: The position of the first identical launch, which is the one that was timed.
    """

    seconds: float | None
    floor_seconds: float | None
    bound: Bound | None
    same_as: int

    @property
    def share_of_floor(self) -> float | None:
        """The roofline time divided by the measured time. 1 means that the device is saturated."""
        if self.floor_seconds is None or not self.seconds:
            return None
        return self.floor_seconds / self.seconds

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"share_of_floor": self.share_of_floor}


def roofline_time(kernel: Kernel, ceilings: Ceilings) -> tuple[float | None, Bound | None]:
    """Return the least time that a kernel can take, and whether memory or arithmetic sets it."""
    rate = ceilings.flops_per_second[kernel.dtype] if kernel.dtype else 1.0
    if kernel.kind == "host" or not (rate and ceilings.bytes_per_second):
        return None, None
    memory_time, arithmetic_time = kernel.bytes / ceilings.bytes_per_second, kernel.flops / rate
    return (
        (arithmetic_time, "arithmetic")
        if arithmetic_time > memory_time
        else (memory_time, "memory")
    )
