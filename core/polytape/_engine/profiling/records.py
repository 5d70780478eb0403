"""What a profile says of one launch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from polytape._engine.profiling.ceilings import Ceilings
from polytape._engine.profiling.kernels import Kernel

Bound = Literal["memory", "arithmetic"]


@dataclass(frozen=True, repr=False)
class KernelTime(Kernel):
    """A launch or a host step, and what it adds to a replay.

    `same_as` is the position of the first identical launch, whose time it has. A host step with
    effects is not run, and has no `seconds`. No host step has a floor.
    """

    seconds: float | None
    floor_seconds: float | None
    bound: Bound | None
    same_as: int

    @property
    def share_of_floor(self) -> float | None:
        """The floor over the time: 1 for a launch that runs at the device's ceiling."""
        if self.floor_seconds is None or not self.seconds:
            return None
        return self.floor_seconds / self.seconds

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"share_of_floor": self.share_of_floor}


def floor_of(kernel: Kernel, ceilings: Ceilings) -> tuple[float | None, Bound | None]:
    """The least time that its bytes or its arithmetic can take, and which of them sets it."""
    rate = ceilings.flops_per_second[kernel.dtype] if kernel.dtype else 1.0
    if kernel.kind == "host" or not (rate and ceilings.bytes_per_second):
        return None, None
    moving, computing = kernel.bytes / ceilings.bytes_per_second, kernel.flops / rate
    return (computing, "arithmetic") if computing > moving else (moving, "memory")
