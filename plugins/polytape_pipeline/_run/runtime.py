"""The execution plan, and the state that all runs of a pipeline share."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import polytape as pt
from polytape_pipeline._asset_manager import AssetManager
from polytape_pipeline._errors import PortError, suggestion
from polytape_pipeline._events import Events
from polytape_pipeline._queue import Join, QueueItem
from polytape_pipeline._results import Result
from polytape_pipeline._run.executors import Executors
from polytape_pipeline._run.links import Links
from polytape_pipeline._run.tape_cache import TapeCache
from polytape_pipeline._stage import Stage
from polytape_pipeline._stats import StatsCollector
from polytape_pipeline._steps.tensors import Merge
from polytape_pipeline._wiring import Connection

log = logging.getLogger("polytape")


class Route(NamedTuple):
    """A stage, with the streams that it applies to."""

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
    """The stages that run for each stream, and those that run once after the merge, in order."""

    per_stream: Sequence[Route]
    merged: Sequence[Route]
    feeds: dict[str, list[Connection]]  # By target stage.
    # Maps a stage to the one whose result its only port must read.
    sole_readers: dict[Stage, Stage]

    @cached_property
    def stages(self) -> list[Stage]:
        return [route.stage for route in (*self.per_stream, *self.merged)]

    @cached_property
    def claimed(self) -> set[str]:
        """The names other than `input` that the stages read."""
        return {name for stage in self.stages for name in stage._binding.names}

    @cached_property
    def optional(self) -> set[str]:
        """The optional input names, or none at all if some stage reads every input."""
        stages = self.stages
        if any(stage._binding.sees_all for stage in stages):
            return set()
        ports = (x for stage in stages for x in stage.inputs if x.asset is None)
        return {port.name for port in ports if not port.required}

    def check_names(self, inputs: Collection[str]) -> None:
        """Report an unread input as a misspelling if an optional input is missing."""
        unread = [name for name in inputs if name != "input" and name not in self.claimed]
        if unread and len(inputs) > 1:
            absent = sorted(self.optional.difference(inputs))
            if absent:
                raise PortError(
                    f"no stage reads the input {unread[0]!r}; {suggestion(unread[0], absent)}"
                )

    def named_streams(self) -> set[str]:
        """Return the stream ids that the routes and the merge weights refer to."""
        steps = [step for route in self.merged[:1] for step in route.stage._steps[:1]]
        weighed = (name for step in steps if isinstance(step, Merge) for name in step.weights)
        routed = (name for route in self.per_stream for name in (*route.include, *route.exclude))
        return {*routed, *(name.removeprefix("stream_") for name in weighed)}


@dataclass(eq=False)
class Runtime:
    """The engine, caches, executors, links and statistics of one pipeline."""

    id: str
    assets: AssetManager
    tapes: TapeCache
    events: Events
    keep: Collection[str] | None
    benchmark: bool
    chosen: pt.Engine | None
    shader_engine: pt.Engine | None = None  # Runs the steps that need a different backend.
    executors: Executors = field(default_factory=Executors)
    links: Links = field(init=False)
    stats: StatsCollector = field(default_factory=StatsCollector)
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
        engine = self.engine
        if engine.device.backend == backend:
            return engine
        with self._opening:
            if self.shader_engine is None:
                self.shader_engine = pt.Engine(backend)
                log.warning(
                    "the pipeline %r is on %s, so its WGSL steps run on %s, through the host",
                    *(self.id, engine.device.id, self.shader_engine.device),
                )
            return self.shader_engine

    def complete(
        self,
        kept: Mapping[tuple[str, str | None], Result],
        result: Result | None,
        seconds: float,
        timings: Mapping[str, float],
        items: Sequence[QueueItem] = (),
    ) -> None:
        """Publish a finished run. `result` is None for a frame that only waits to be merged."""
        for (stage, stream), outputs in kept.items():
            self.latest[stage, stream] = self.latest[stage, None] = outputs
        self.stats.time(seconds, timings)
        if result is not None:
            if self.links.outgoing:
                self.links.forward(result._values, result.time, items)
            if self.events.listeners_by_kind:
                kinds = ["run_complete", "benchmark"] if self.benchmark else ["run_complete"]
                for kind in kinds:
                    details = {"result": result, "seconds": seconds, "stages": timings}
                    self.events.emit(kind, stream=result.stream, **details)  # type: ignore[arg-type]

    def forget(self, *, stage: str | None = None, stream: str | None = None) -> None:
        """Drop the latest outputs of a stage or a stream, and the stream's state."""
        for key in list(self.latest):
            if key[0] == stage or (stream is not None and key[1] == stream):
                self.latest.pop(key, None)
        if stream is not None:
            self.tapes.forget(stream)

    def release(self, timeout: float | None) -> bool:
        """Free all resources, and return whether the executor threads have exited."""
        self.executors.close()
        has_ended = self.executors.join(timeout)
        self.tapes.clear()
        with self._opening:
            if self.shader_engine is not None:
                self.shader_engine.close()
        return has_ended
