"""What the compiler knows of a device, and how it gets kernels built there."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from polytape._base.errors import ArgumentError, CompileError
from polytape._base.lru import Lru
from polytape._device import Cache, KernelDevice, Limits
from polytape._kernel.printer import Source
from polytape._tape.graph import Graph
from polytape._templates.candidate import Candidate

Tune = Literal["off", "quick", "full"]


def check_tune(tune: Tune | None) -> None:
    if tune is not None and tune not in get_args(Tune):
        raise ArgumentError(f"tune is one of {', '.join(get_args(Tune))}, not {tune!r}")


@dataclass(frozen=True)
class Options:
    """`candidate` is taken wherever it is offered. With `any_size`, maps bake no sizes in."""

    tune: Tune = "off"
    strict: bool = False
    candidate: str | None = None
    any_size: bool = False


@dataclass(frozen=True, eq=False)
class Target:
    """A kernel device. `identity` names it and its driver in the keys of the disk cache."""

    device: KernelDevice
    backend: str
    limits: Limits
    identity: str
    cache: Cache
    kernels: Lru[str, Any]
    extra_candidates: Callable[[Graph], Sequence[Candidate]]
    warned: set[str] = field(default_factory=set)

    def build(self, sources: Iterable[Source]) -> dict[str, Any]:
        """For each source's name, its handle or its CompileError. New ones build in one batch."""
        distinct = {source.name: source for source in sources}
        found = {name: self.kernels.get(name) for name in distinct}
        missing = [distinct[name] for name, handle in found.items() if handle is None]
        for source, handle in zip(missing, self._compile(missing), strict=True):
            found[source.name] = self.kernels.put(source.name, handle)
        return found

    def _compile(self, sources: Sequence[Source]) -> list[Any]:
        try:
            return self.device.compile(sources, self.cache) if sources else []
        except CompileError as error:
            if len(sources) == 1:
                return [error]
        half = len(sources) // 2
        return self._compile(sources[:half]) + self._compile(sources[half:])
