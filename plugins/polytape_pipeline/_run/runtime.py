"""What all of a pipeline's runs share."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polytape as pt
from polytape_pipeline._assets import AssetManager
from polytape_pipeline._errors import PortError, hint
from polytape_pipeline._events import Events
from polytape_pipeline._queue import Item, Join
from polytape_pipeline._results import Result
from polytape_pipeline._run.executors import Executors
from polytape_pipeline._run.links import Links
from polytape_pipeline._run.tapes import Tapes
from polytape_pipeline._stage import Stage
from polytape_pipeline._stats import Meter
from polytape_pipeline._steps.tensors import Merge
from polytape_pipeline._wiring import Connection

log = logging.getLogger("polytape")


class Route(NamedTuple):
    """A stage, and the streams that it is for."""

    stage: Stage
    include: Collection[str] = ()
    exclude: Collection[str] = ()
    merged: bool = False
    join: Join | None = None

    def takes(self, stream: str | None) -> bool:
        return stream is None or (
            stream in self.include if self.include else stream not in self.exclude
        )


@dataclass(frozen=True)
class Plan:
    """The stages that run for each stream, in order, and those that run once after the merge."""

    each: Sequence[Route]
    merged: Sequence[Route]
    feeds: dict[str, list[Connection]]  # By target.
    sole_readers: dict[Stage, Stage]  # Whose only port must take the result of the other stage.

    @cached_property
    def stages(self) -> list[Stage]:
        return [route.stage for route in (*self.each, *self.merged)]

    @cached_property
    def claimed(self) -> set[str]:
        """The names other than `input` that its stages read."""
        return {name for stage in self.stages for name in stage._binding.names}

    @cached_property
    def optional(self) -> set[str]:
        """The inputs that a run can leave out. None count if a stage reads whatever it is given."""
        stages = self.stages
        if any(stage._binding.sees_all for stage in stages):
            return set()
        ports = (x for stage in stages for x in stage.inputs if x.asset is None)
        return {port.name for port in ports if not port.required}

    def check_names(self, inputs: Collection[str]) -> None:
        """An input that nothing reads, beside an optional one that is absent, is misspelled."""
        unread = [name for name in inputs if name != "input" and name not in self.claimed]
        if unread and len(inputs) > 1 and (absent := sorted(self.optional.difference(inputs))):
            raise PortError(f"no stage reads the input {unread[0]!r}; {hint(unread[0], absent)}")

    def named_streams(self) -> set[str]:
        """By its routes, and by the weights of its merge."""
        steps = [step for route in self.merged[:1] for step in route.stage._steps[:1]]
        weighed = (name for step in steps if isinstance(step, Merge) for name in step.weights)
        routed = (name for route in self.each for name in (*route.include, *route.exclude))
        return {*routed, *(name.removeprefix("stream_") for name in weighed)}


@dataclass(eq=False)
class Runtime:
    id: str
    assets: AssetManager
    tapes: Tapes
    events: Events
    keep: Collection[str] | None
    benchmark: bool
    chosen: pt.Engine | None
    helper: pt.Engine | None = None  # For steps of a backend other than the engine's.
    executors: Executors = field(default_factory=Executors)
    links: Links = field(init=False)
    meter: Meter = field(default_factory=Meter)
    # By stage and stream.
    latest: dict[tuple[str, str | None], Result] = field(default_factory=dict)
    _opening: threading.Lock = field(default_factory=threading.Lock)

    def __post_init__(self) -> None:
        self.links = Links(self.id)

    @property
    def engine(self) -> pt.Engine:
        self.chosen = self.chosen or pt.current_engine()
        return self.chosen

    def engine_for(self, backend: str) -> pt.Engine:
        if (engine := self.engine).device.backend == backend:
            return engine
        with self._opening:
            if self.helper is None:
                self.helper = pt.Engine(backend)
                log.warning(
                    "the pipeline %r is on %s, so its WGSL steps run on %s, through the host",
                    *(self.id, engine.device.id, self.helper.device),
                )
            return self.helper

    def complete(
        self,
        kept: Mapping[tuple[str, str | None], Result],
        result: Result | None,
        seconds: float,
        timings: Mapping[str, float],
        items: Sequence[Item] = (),
    ) -> None:
        """Note the end of a run of these frames. One that only waits to be merged has no result."""
        for (stage, stream), outputs in kept.items():
            self.latest[stage, stream] = self.latest[stage, None] = outputs
        self.meter.time(seconds, timings)
        if result is not None:
            if self.links.outgoing:
                self.links.forward(result._values, result.time, items)
            if self.events.heard:
                for kind in ("run_complete", "benchmark")[: 1 + self.benchmark]:
                    details = {"result": result, "seconds": seconds, "stages": timings}
                    self.events.emit(kind, stream=result.stream, **details)  # type: ignore[arg-type]

    def forget(self, *, stage: str | None = None, stream: str | None = None) -> None:
        """The latest outputs of a stage or a stream, and a stream's state."""
        for key in list(self.latest):
            if key[0] == stage or (stream is not None and key[1] == stream):
                self.latest.pop(key, None)
        if stream is not None:
            self.tapes.forget(stream)

    def release(self, timeout: float | None) -> bool:
        """Whether its threads have ended."""
        self.executors.close()
        has_ended = self.executors.join(timeout)
        self.tapes.clear()
        with self._opening:
            if self.helper is not None:
                self.helper.close()
        return has_ended
