"""Describes a plan's launches, without running them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from polytape._compiler.launch.plan import Dispatch, HostStep, Plan, Store
from polytape._kernel.printer import Source
from polytape._tape.origin import Origin


@dataclass(frozen=True)
class Kernel:
    """One launch of a program, as `Program.kernels` lists it.

    Attributes:
        name: The kernel's name, which ends in a hash of its source.
        source: The kernel's text. It is empty for a library call.
        parts: Each fusion group in the launch, with the candidate that was chosen for it.
        workgroups: The size of the grid.
        kind: `"kernel"`, `"library"` or `"host"`.
        prologue: The launch is hoisted: it runs only after the state that it reads has changed.
        ops: The ops that it fuses, matmuls and reductions first.
        origins: The source lines that recorded those ops.
        stores: The `spec` of each tensor that it writes, and the `reason` why that is in memory.
        bytes: The bytes that it reads and writes. Each element counts once.
        flops: Two for each multiply-add of a matmul or of attention.
        dtype: The dtype of those multiplications.
        masked: A mask may let it skip some of its `bytes` and `flops`.
    """

    name: str
    source: str
    parts: tuple[str, ...]
    workgroups: int
    kind: Literal["kernel", "library", "host"]
    prologue: bool
    ops: tuple[str, ...]
    origins: tuple[Origin, ...]
    stores: tuple[Store, ...]
    bytes: int
    flops: int
    dtype: str | None
    masked: bool

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}: {'; '.join(self.parts)}>"

    def to_dict(self) -> dict[str, Any]:
        """Return all fields except the source, as JSON data."""
        stores = [
            {"shape": list(spec.shape), "dtype": spec.dtype.name, "reason": reason}
            for spec, reason in self.stores
        ]
        return {name: value for name, value in vars(self).items() if name != "source"} | {
            "parts": list(self.parts),
            "ops": list(self.ops),
            "origins": [origin._asdict() for origin in self.origins],
            "stores": stores,
        }


def describe(plan: Plan) -> Iterator[tuple[Dispatch | HostStep, Kernel]]:
    """Yield each launch and host step in order, with its description."""
    for number, segment in enumerate(plan.segments):
        fields: dict[str, Any] = {"prologue": number < plan.hoisted, "source": ""}
        if isinstance(segment, HostStep):
            fields |= vars(segment.summary)
            yield segment, Kernel(segment.name, workgroups=0, kind="host", **fields)
            continue
        for dispatch in segment:
            code, (columns, rows) = dispatch.code, dispatch.grid
            fields |= vars(dispatch.summary)
            fields["source"] = code.text if isinstance(code, Source) else ""
            fields["kind"] = "kernel" if isinstance(code, Source) else "library"
            yield dispatch, Kernel(code.name, workgroups=columns * rows, **fields)
