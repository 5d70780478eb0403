"""A pipeline as users hold it."""

from __future__ import annotations

import logging
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any, Self, TypeVar

import polytape as pt
from polytape.plugin import chosen_engine
from polytape_pipeline import _planning, _wiring
from polytape_pipeline._asset import Asset
from polytape_pipeline._assets import AssetManager
from polytape_pipeline._errors import (
    PipelineError,
    PortError,
    count,
    duration,
    listed,
    name_of,
    names_of,
    one_of,
    unknown,
)
from polytape_pipeline._events import Event, Events, Listener
from polytape_pipeline._pairing import Edge
from polytape_pipeline._queue import Join, Queue
from polytape_pipeline._results import Outbox, Result, Results
from polytape_pipeline._run.lifecycle import Lifecycle
from polytape_pipeline._run.links import Link, check_pairing, dependencies_first
from polytape_pipeline._run.run import Run, to_the_end
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._run.tapes import Tapes
from polytape_pipeline._stage import Stage
from polytape_pipeline._stats import Stats
from polytape_pipeline._streams import MediaStream
from polytape_pipeline._threads import inside
from polytape_pipeline._values import Value, Values, admitted, copied

log = logging.getLogger("polytape")

S = TypeVar("S", bound=MediaStream)
Names = str | Collection[str]
PATIENCE = 60.0


class Pipeline:
    """Runs its stages on each frame of its streams, or once on given inputs.

    `device` is an engine or a device's name, and by default the current engine. `keep` names the
    stages whose `latest` output is stored, by default all. `shader_cache` bounds the compiled
    tapes, and `tensor_cache` the histories and shaders' outputs that last between frames. With
    `benchmark`, each stage runs on its own and is waited for. With `debug`, events are logged.
    """

    def __init__(
        self,
        id: str = "pipeline",
        stages: Sequence[Stage] = (),
        *,
        device: pt.Engine | str | None = None,
        queue: Queue | str = "process_all",
        assets: AssetManager | None = None,
        keep: Names | None = None,
        shader_cache: int = 64,
        tensor_cache: int = 256,
        stall_threshold: float = 0.05,
        benchmark: bool = False,
        debug: bool = False,
    ) -> None:
        self.id, self.assets = name_of(id, "a pipeline's id"), manager_of(assets)
        tapes = Tapes(
            id, count(shader_cache, "shader_cache", 0), count(tensor_cache, "tensor_cache", 0)
        )
        kept = None if keep is None else frozenset(names_of(keep, "a stage's id"))
        engine = engine_of(device)
        self._runtime = Runtime(id, self.assets, tapes, Events(id), kept, benchmark, engine)
        self._stall = duration(stall_threshold, "stall_threshold")
        self._routes: dict[str, Route] = {}
        self._named: dict[str, Asset] = {}  # Its stages' assets.
        self._has_merged = False
        self._unwatch: dict[str, Callable[[], object]] = {}
        self._connections = _wiring.Connections()
        self._streams: dict[str, MediaStream] = {}
        self._targets: list[Pipeline] = []  # Of its autorun links.
        self._preloaded: Sequence[Asset] = ()
        self._outboxes: list[Outbox] = []
        self._refusal: Callable[[], Exception] | None = None  # Why its network cannot run.
        self._planned: Plan | None = None
        self._lifecycle: Lifecycle | None = None
        self._lock, self._is_closed = threading.RLock(), False
        weakref.finalize(self, self._runtime.executors.close).atexit = False
        self.queue = queue
        if debug:
            self._runtime.events.on("*", _log, handles=False)
        for stage in stages:
            self.add_stage(stage)

    @property
    def engine(self) -> pt.Engine:
        """Where its device steps run."""
        return self._runtime.engine

    @property
    def stages(self) -> Mapping[str, Stage]:
        """By id, in the order of their adding."""
        return MappingProxyType({id: route.stage for id, route in self._routes.items()})

    @property
    def streams(self) -> Mapping[str, MediaStream]:
        """By id, in the order of their adding."""
        return MappingProxyType(dict(self._streams))

    @property
    def running(self) -> bool:
        """From its start until it has stopped, which it also does when its streams end."""
        return self._lifecycle is not None and not self._lifecycle.done.is_set()

    @property
    def queue(self) -> Queue:
        """It can be set, to a `Queue` or a strategy's name, while the pipeline is not running."""
        return self._queue

    @queue.setter
    def queue(self, queue: Queue | str) -> None:
        self._check_idle("its queue")
        self._queue = queue if isinstance(queue, Queue) else Queue(queue)

    def add_stage(
        self, stage: Stage, *, include: Names = (), exclude: Names = (), merged: bool | Join = False
    ) -> Stage:
        """It runs for each stream in `include`, or else for each that is not in `exclude`.

        The first stage that is `merged`, and all after it, run once for all streams.
        """
        self._check_idle("its stages")
        if not isinstance(stage, Stage):
            raise pt.DTypeError(
                f"it takes a Stage, as from StageBuilder.build(), not {stage!r:.60}"
            )
        if stage.id in self._routes:
            raise pt.ArgumentError(f"the pipeline {self.id!r} has a stage {stage.id!r} already")
        if not isinstance(merged, bool | Join):
            raise pt.DTypeError(f"merged is a bool or such as Join(), not {merged!r:.60}")
        own: dict[str, Asset] = {}
        for asset in stage.assets:
            if not own.setdefault(asset.name, self._named.get(asset.name, asset))._is_like(asset):
                raise pt.ArgumentError(f"two different assets are called {asset.name!r}")
        has_merged = self._has_merged
        if ((merged or has_merged) and (include or exclude)) or (
            has_merged and isinstance(merged, Join)
        ):
            raise pt.ArgumentError(
                "from the first merged stage on, there are no streams to choose or join"
            )
        chosen = (names_of(x, "a stream's id") for x in (include, exclude))
        join = merged if isinstance(merged, Join) else None
        self._routes[stage.id] = Route(stage, next(chosen), next(chosen), bool(merged), join)
        self._note(self._routes[stage.id])
        events = self._runtime.events
        self._unwatch[stage.id] = stage.parameters.watch(
            lambda name, old, new: events.emit(
                "parameter_change", stage=stage.id, name=name, old=old, new=new
            )
        )
        self.assets._declare(stage.assets)
        return stage

    def remove_stage(self, id: str) -> Stage:
        """Its connections go with it."""
        self._check_idle("its stages")
        stage = self._stage(id)
        del self._routes[id]
        self._unwatch.pop(id)()
        self._connections = self._connections.without(id)
        self._named, self._has_merged = {}, False
        for route in self._routes.values():
            self._note(route)
        self._runtime.forget(stage=id)
        return stage

    def connect(
        self, source: str, target: str, *, output: str | None = None, input: str | None = None
    ) -> None:
        """Feed a stage's input from another's output. Stages then get nothing by their order."""
        self._check_idle("its connections")
        outputs = [port.name for port in self._stage(source).outputs]
        inputs = [port.name for port in self._stage(target).inputs if port.asset is None]
        output = _wiring.output_of(source, outputs, output)
        input = _wiring.input_of(target, inputs, input)
        self._connections.add(_wiring.Connection(source, output, target, input))

    def link(
        self,
        target: Pipeline,
        *,
        output: str = "output",
        input: str = "input",
        autorun: bool = False,
    ) -> None:
        """After each run, set the target's input to this output. `autorun` also queues a run."""
        if not isinstance(target, Pipeline):
            raise pt.DTypeError(f"a link's target is a Pipeline, not {target!r:.60}")
        own, theirs = self._runtime.links, target._runtime.links
        if autorun and theirs.runs(own):
            raise PortError(
                f"{self.id!r} and {target.id!r} would run each other", "LINK_AUTORUN_CYCLE"
            )
        if routes := self._ordered_routes():
            _wiring.output_of(routes[-1].stage.id, routes[-1].stage._result_names, output)
        if target._routes and not any(x._could_read(input) for x in target.stages.values()):
            raise PortError(f"no stage of {target.id!r} reads {input!r}", "LINK_UNKNOWN_TO_INPUT")
        name_of(input, "an input's name")
        if self.running or target.running:
            check_pairing([own, theirs], [Edge(own, theirs, input, autorun)])
        if autorun and self.running:
            target.start()
        self._link(target, output, input, autorun=autorun)

    def set_input(self, name: str, data: Any) -> None:
        """A standing input, for each run that has none of that name."""
        value = Value(copied(admitted(data, f"the input {name!r}")))
        self._runtime.links.set(name_of(name, "an input's name"), value)

    def clear_inputs(self) -> None:
        """Forget the standing inputs, also those that links have set."""
        self._runtime.links.clear()

    def add_stream(self, stream: S) -> S:
        """It starts with the pipeline, or now if that is running."""
        self._check_open()
        if not isinstance(stream, MediaStream):
            raise pt.DTypeError(f"it takes a MediaStream, not {stream!r:.60}: see IterableStream")
        if stream.id in self._streams:
            raise pt.ArgumentError(f"the pipeline {self.id!r} has a stream {stream.id!r} already")
        if self._lifecycle is not None and self.running:
            if self._lifecycle.join is None:
                _planning.check_merge_by_arrival(self._plan(), [*self._streams.values(), stream])
            self._lifecycle.add(stream)
        self._streams[stream.id] = stream
        return stream

    def remove_stream(self, id: str) -> MediaStream:
        """Its frames that wait are still run. Then its latest outputs and its state go."""
        if id not in self._streams:
            raise pt.UnknownNameError(unknown("stream", id, self._streams))
        stream = self._streams.pop(id)
        if self._lifecycle is not None and self.running:
            self._lifecycle.remove(stream)
        else:
            self._runtime.forget(stream=id)
        return stream

    def on(self, kinds: str | Sequence[str], listener: Listener) -> Callable[[], None]:
        """Call the listener with each `Event` of these kinds, until what this returns is called.

        `"error"` is the errors of the pipeline, its stages and its streams, and `"*"` is all.
        """
        return self._runtime.events.on(kinds, listener)

    def run_once(self, inputs: Any = None) -> Result:
        """Run all stages now, on data by input name or on one `input`. It needs no `start`."""
        self._check_open()
        runtime, began = self._runtime, time.perf_counter()
        given = (
            {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"input": inputs}
        )
        values: Values = {
            name_of(name, "an input's name"): Value(
                admitted(x, f"the input {name!r}"), borrowed=True
            )
            for name, x in given.items()
        }
        run, engine = Run(runtime, self._plan()), runtime.engine
        runtime.meter.count("received")
        try:
            result = Result(to_the_end(run.whole(runtime.links.under(values))), engine)
        except BaseException as error:
            runtime.meter.count("failed")
            run.report(error)
            raise
        runtime.meter.count("completed")
        kept = {key: Result(outputs, engine, key[1]) for key, outputs in run.kept.items()}
        runtime.complete(kept, result, time.perf_counter() - began, run.timings)
        return result

    def start(self) -> Self:
        """Load assets, start the stages and then the streams. It does nothing if it is running.

        It first starts the pipelines that its autorun links lead to.
        """
        pipelines: list[Pipeline] = dependencies_first(self, _targets_to_start)
        for target in pipelines[:-1]:
            if target._lifecycle is not None and not target.running and target._streams:
                raise PipelineError(
                    f"{self.id!r} runs {target.id!r}, which has stopped and has streams of its "
                    f"own: start {target.id!r} again first, or let this start both from the outset"
                )
        start_all(pipelines)
        return self

    def results(self, *, limit: int | None = 4, errors: str = "raise") -> Results:
        """An iterator over the streams' results, which starts the pipeline if nothing else has.

        The pipeline waits while `limit` results are unread. With `errors="skip"`, failed frames are
        only reported as events.
        """
        raises = one_of(errors, ("raise", "skip"), "errors") == "raise"
        outbox = Outbox(None if limit is None else count(limit, "limit"))
        with self._lock:
            self._check_open()
            if self._lifecycle is None or not self.running:
                self._outboxes.append(outbox)
            elif self._could_have_missed(self._lifecycle):
                raise PipelineError(
                    f"results of {self.id!r} may have passed already: call results() before start()"
                )
            else:
                self._lifecycle.subscribe(outbox)
        return Results(outbox, self._start_for_results, raises=raises)

    def latest(self, stage: str, stream: str | None = None) -> Result | None:
        """A stage's last outputs, for this stream or for any. None until it has given some."""
        self._stage(stage)
        if self._runtime.keep is not None and stage not in self._runtime.keep:
            raise pt.ArgumentError(
                f"{stage!r} is not among those to keep: {listed(self._runtime.keep)}"
            )
        return self._runtime.latest.get((stage, stream))

    def stats(self) -> Stats:
        """Its counts and latencies so far. Any thread may ask."""
        return self._runtime.meter.read(self._runtime.tapes.recordings)

    def programs(self) -> list[pt.Program]:
        """The tapes that are cached, each with its `kernels` and its `profile()`."""
        return self._runtime.tapes.programs()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until it stops, as it does when its streams have ended. False at the timeout."""
        return self._lifecycle is None or self._lifecycle.wait(timeout)

    def stop(self, *, drain: bool = True, timeout: float | None = PATIENCE) -> None:
        """Stop the streams, and finish the frames that have come or, without `drain`, drop them.

        It is an error if no frame finishes in `timeout` seconds.
        """
        if self._lifecycle is not None:
            self._lifecycle.stop(drain=drain, timeout=timeout)

    def close(self, *, drain: bool = True, timeout: float | None = PATIENCE) -> None:
        """`stop`, end its threads and processes, and free its tapes. Results stay readable."""
        with self._lock:
            self._is_closed = True
            for outbox in self._outboxes:
                if not outbox.is_attached:
                    outbox.end()
            while self._unwatch:
                self._unwatch.popitem()[1]()
        try:
            self.stop(drain=drain, timeout=timeout)
        except BaseException:  # Such as Ctrl-C.
            with inside:
                self.stop(drain=False)
            self._release(0)
            raise
        if not self._release(timeout):
            raise PipelineError(f"a CPU step of {self.id!r} has not returned in {timeout} s")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        self.close(drain=kind is None)

    def __repr__(self) -> str:
        return f"<Pipeline {self.id!r}: {listed(self._routes)}>"

    def _note(self, route: Route) -> None:
        """What a new stage is checked against, so that adding one looks at no other."""
        self._named |= {asset.name: asset for asset in route.stage.assets}
        self._has_merged |= route.merged

    def _link(self, target: Pipeline, output: str, input: str, *, autorun: bool) -> None:
        self._runtime.links.add(Link(output, target._runtime.links, input, autorun))
        if autorun:
            self._targets.append(target)

    def _open(self, streams: Sequence[MediaStream]) -> Lifecycle | None:
        """Start everything except the streams. None if it is running already."""
        with self._lock:
            self._check_open()
            if self._lifecycle is not None and self.running:
                if self._lifecycle.is_stopping:
                    raise PipelineError(f"the pipeline {self.id!r} is stopping: wait() for that")
                return None
            plan = self._plan()
            _planning.check_named_streams(self.id, plan, streams)
            join = _planning.join_of(plan, streams)
            if self._queue.strategy == "batched" and join:
                raise pt.ArgumentError("a join takes frames by their times, and cannot be batched")
            lifecycle = self._lifecycle = Lifecycle(
                self._runtime, plan, self._queue, join, self._outboxes, self._stall
            )
        try:
            lifecycle.open(self, self._preloaded, streams)
        finally:
            self._outboxes = [x for x in self._outboxes if not (x.is_attached or x.is_over)]
        return lifecycle

    def _release(self, timeout: float | None) -> bool:
        runtime = self._runtime
        is_later = self._lifecycle and self._lifecycle.afterwards(lambda: runtime.release(0))
        return bool(is_later) or runtime.release(timeout)

    def _could_have_missed(self, lifecycle: Lifecycle) -> bool:
        streams = self._streams.values()
        is_lossless = self._queue.strategy in ("process_all", "batched") or any(
            not x.live for x in streams
        )
        has_begun = lifecycle.has_frames or any(x._pulls for x in streams)
        return lifecycle.has_file_frames or (is_lossless and has_begun)

    def _start_for_results(self) -> None:
        if self._lifecycle is None:
            self.start()
        elif not self.running:
            raise PipelineError(
                f"the pipeline {self.id!r} has stopped: call results() before start()"
            )

    def _plan(self) -> Plan:
        if self._planned is None:
            if self._refusal is not None:
                raise self._refusal()
            for id in self._runtime.keep or ():
                self._stage(id)
            self._planned = _planning.plan_of(
                self._ordered_routes(),
                self._connections.all,
                self._runtime.links.outgoing,
                self._runtime.keep or (),
            )
        return self._planned

    def _ordered_routes(self) -> list[Route]:
        return [self._routes[id] for id in _wiring.ordered(self._routes, self._connections.edges)]

    def _stage(self, id: str) -> Stage:
        if id not in self._routes:
            raise pt.UnknownNameError(unknown("stage", id, self._routes))
        return self._routes[id].stage

    def _check_open(self) -> None:
        if self._is_closed:
            raise PipelineError(f"the pipeline {self.id!r} is closed")

    def _check_idle(self, what: str) -> None:
        """Call it before any change."""
        self._check_open()
        if self.running:
            raise PipelineError(f"the pipeline {self.id!r} is running: stop it to change {what}")
        self._planned = None


def _targets_to_start(pipeline: Pipeline) -> Sequence[Pipeline]:
    return () if pipeline.running else pipeline._targets


def start_all(pipelines: Iterable[Pipeline]) -> None:
    """Start these, which come before those whose links run them. An error undoes it.

    All are open before any stream starts, so that none ends before its sources have begun.
    """
    with ExitStack() as undo:
        opened, started = [], []
        for pipeline in pipelines:
            started.append(pipeline._runtime.links)
            streams = list(pipeline._streams.values())
            if (lifecycle := pipeline._open(streams)) is not None:
                undo.callback(lifecycle.stop, drain=False, timeout=None)
                opened.append((lifecycle, streams))
        check_pairing(started)
        for lifecycle, streams in opened:
            lifecycle.start_streams(streams)
        undo.pop_all()


def engine_of(device: pt.Engine | str | None) -> pt.Engine | None:
    """None while there is no current engine, so that none is opened before it is needed."""
    if device is None:
        return chosen_engine()
    return device if isinstance(device, pt.Engine) else pt.Engine(device)


def manager_of(assets: AssetManager | None) -> AssetManager:
    if not isinstance(assets, AssetManager | None):
        raise pt.DTypeError(f"assets is an AssetManager, not {assets!r:.60}")
    return assets or AssetManager()


def _log(event: Event) -> None:
    log.debug("%s", event)
