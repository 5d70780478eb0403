"""The `Pipeline` class, which users configure, start and read results from."""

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
from polytape_pipeline._asset_manager import AssetManager
from polytape_pipeline._errors import (
    PipelineError,
    PortError,
    check_choice,
    check_count,
    check_name,
    check_names,
    check_seconds,
    join_names,
    unknown_name,
)
from polytape_pipeline._events import Event, Events, Listener
from polytape_pipeline._link_sync import Edge
from polytape_pipeline._queue import Join, Queue
from polytape_pipeline._results import Result, ResultQueue, Results
from polytape_pipeline._run.lifecycle import Lifecycle
from polytape_pipeline._run.links import Link, check_synchronized, dependencies_first
from polytape_pipeline._run.run import Run, run_to_completion
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._run.tape_cache import TapeCache
from polytape_pipeline._stage import Stage
from polytape_pipeline._stats import Stats
from polytape_pipeline._streams import MediaStream
from polytape_pipeline._threads import in_callback
from polytape_pipeline._values import Value, Values, copy_host_data, to_data

log = logging.getLogger("polytape")

S = TypeVar("S", bound=MediaStream)
Names = str | Collection[str]
DEFAULT_TIMEOUT = 60.0


class Pipeline:
    """Runs a sequence of stages on every frame of its streams, or once on given inputs.

    The pipeline uploads frames and submits kernels from its own thread, so decoding, device work
    and encoding overlap. On CUDA, an upload also overlaps the previous frame's kernels.

    Each pipeline compiles its own tapes, and a warning names a pipeline that is created over and
    over. To process many clips, keep one pipeline. For each clip, call `add_stream`, `results` and
    `start`, read the results, and then call `remove_stream`.

    A pipeline is a context manager that calls `close`, without draining after an exception. One
    that is still running when Python exits is stopped without draining. Python first waits for all
    non-daemon threads, so make capture threads daemons.

    Args:
        id: The name used in events and error messages.
        stages: The stages, in order. Use `add_stage` for routing and merging.
        device: An engine or a device name, by default the current engine.
        queue: A `Queue`, or the name of its strategy.
        assets: An `AssetManager` to share, by default a new one.
        keep: The ids of the stages whose outputs `latest` can return, by default all. With `()`,
            more steps fuse into one kernel.
        shader_cache: How many compiled tapes to cache, including those with shaders.
        tensor_cache: How many history buffers and reused shader outputs to cache. Beyond that,
            those for shapes that a stream no longer has are freed, and restart from zeros if the
            shape returns.
        stall_threshold: A frame that blocks the submitting thread for longer than this many seconds
            counts as a stall.
        benchmark: Run each stage as a separate tape and wait for it, so that its timing includes
            the device's work.
        debug: Log every event at the debug level.

    Attributes:
        id: The pipeline's id.
        assets: Its `AssetManager`.

    Example:
        >>> from polytape_pipeline import IterableStream, Pipeline, StageBuilder
        >>> double = StageBuilder("double").op("multiplyScalar", 2).build()
        >>> with Pipeline("demo", [double]) as pipeline:
        ...     stream = pipeline.add_stream(IterableStream("numbers", [1.0, 2.0]))
        ...     [result.numpy().item() for result in pipeline.results()]
        [2.0, 4.0]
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
        self.id, self.assets = check_name(id, "a pipeline's id"), resolve_assets(assets)
        tapes = TapeCache(
            id,
            check_count(shader_cache, "shader_cache", 0),
            check_count(tensor_cache, "tensor_cache", 0),
        )
        kept = None if keep is None else frozenset(check_names(keep, "a stage's id"))
        engine = resolve_engine(device)
        self._runtime = Runtime(id, self.assets, tapes, Events(id), kept, benchmark, engine)
        self._stall = check_seconds(stall_threshold, "stall_threshold")
        self._routes: dict[str, Route] = {}
        self._stage_assets: dict[str, Asset] = {}
        self._has_merged = False
        self._unwatch: dict[str, Callable[[], object]] = {}
        self._connections = _wiring.Connections()
        self._streams: dict[str, MediaStream] = {}
        self._targets: list[Pipeline] = []  # The targets of its autorun links.
        self._preloaded: Sequence[Asset] = ()
        self._result_queues: list[ResultQueue] = []
        # Set if its network has validation errors.
        self._make_network_error: Callable[[], Exception] | None = None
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
        """The engine that runs the device steps."""
        return self._runtime.engine

    @property
    def stages(self) -> Mapping[str, Stage]:
        """The stages by id, in the order they were added."""
        return MappingProxyType({id: route.stage for id, route in self._routes.items()})

    @property
    def streams(self) -> Mapping[str, MediaStream]:
        """The streams by id, in the order they were added."""
        return MappingProxyType(dict(self._streams))

    @property
    def running(self) -> bool:
        """Whether the pipeline has started and has not stopped yet."""
        return self._lifecycle is not None and not self._lifecycle.done.is_set()

    @property
    def queue(self) -> Queue:
        """The input queue policy. Assign a `Queue` or a strategy name while not running."""
        return self._queue

    @queue.setter
    def queue(self, queue: Queue | str) -> None:
        self._check_idle("its queue")
        self._queue = queue if isinstance(queue, Queue) else Queue(queue)

    def add_stage(
        self, stage: Stage, *, include: Names = (), exclude: Names = (), merged: bool | Join = False
    ) -> Stage:
        """Append a stage while the pipeline is not running, and return the stage.

        A pipeline whose streams are all files refuses to start if a stage or a merge weight names a
        stream that it does not have.

        Args:
            stage: The stage.
            include: Run the stage only for these streams. Other streams bypass it.
            exclude: If `include` is empty, run the stage for all streams but these.
            merged: Run this stage and all later ones once for all streams together. Its inputs are
                called `stream_<id>`, and each is that stream's `output` or only value. A `Join`
                synchronizes the streams by timestamp, and `True` merges them by arrival.

        In a merge by arrival, the first stream to deliver a frame leads. Each of its frames is
        merged with the latest frame of every other stream, and their frames in between count as
        `unmerged`. The leader is replaced when it ends, or has been silent for both 3 frame
        intervals and 50 ms. Another stream's frame expires after both 4 intervals and 250 ms.
        Streams that are not live are merged as by `Join()` instead, and a mix of both kinds is an
        error.
        """
        self._check_idle("its stages")
        if not isinstance(stage, Stage):
            raise pt.DTypeError(f"expected a Stage from StageBuilder.build(), not {stage!r:.60}")
        if stage.id in self._routes:
            raise pt.ArgumentError(f"the pipeline {self.id!r} already has a stage {stage.id!r}")
        if not isinstance(merged, bool | Join):
            raise pt.DTypeError(
                f"merged must be a bool or an instance such as Join(), not {merged!r:.60}"
            )
        own: dict[str, Asset] = {}
        for asset in stage.assets:
            if not own.setdefault(
                asset.name, self._stage_assets.get(asset.name, asset)
            )._has_same_source(asset):
                raise pt.ArgumentError(f"two different assets are called {asset.name!r}")
        has_merged = self._has_merged
        if ((merged or has_merged) and (include or exclude)) or (
            has_merged and isinstance(merged, Join)
        ):
            raise pt.ArgumentError(
                "streams are merged only once: a merged stage and those after it take no include "
                "or exclude, and only the first takes a Join"
            )
        included, excluded = (
            check_names(include, "a stream's id"),
            check_names(exclude, "a stream's id"),
        )
        join = merged if isinstance(merged, Join) else None
        self._routes[stage.id] = Route(stage, included, excluded, bool(merged), join)
        self._index_stage(self._routes[stage.id])
        events = self._runtime.events
        self._unwatch[stage.id] = stage.parameters.watch(
            lambda name, old, new: events.emit(
                "parameter_change", stage=stage.id, name=name, old=old, new=new
            )
        )
        self.assets._declare(stage.assets)
        return stage

    def remove_stage(self, id: str) -> Stage:
        """Remove a stage and its connections while not running, and return the stage."""
        self._check_idle("its stages")
        stage = self._stage(id)
        del self._routes[id]
        self._unwatch.pop(id)()
        self._connections = self._connections.without(id)
        self._stage_assets, self._has_merged = {}, False
        for route in self._routes.values():
            self._index_stage(route)
        self._runtime.forget(stage=id)
        return stage

    def connect(
        self, source: str, target: str, *, output: str | None = None, input: str | None = None
    ) -> None:
        """Feed one stage's input from another stage's output.

        Once a pipeline has any connection, stages run in dependency order and are no longer
        chained. An unconnected input reads the run's input of the same name, and the result is that
        of the last stage. When a stream's frame bypasses a stage, it also skips the stages
        downstream of it. Connections cannot be combined with merging.

        A stage whose result nothing reads raises `PortError` when the pipeline runs. To end a
        branch in a result for `latest`, declare the stage's output port or name the stage in
        `keep`.

        Args:
            source: The id of the producing stage.
            target: The id of the consuming stage.
            output: The source's port, by default its only one or the one called `output`.
            input: The target's port, by default its only one or the one called `input`.

        Raises:
            PortError: If a port is unknown, ambiguous or already connected, or if the connection
                would create a cycle.
        """
        self._check_idle("its connections")
        outputs = [port.name for port in self._stage(source).outputs]
        inputs = [port.name for port in self._stage(target).inputs if port.asset is None]
        output = _wiring.resolve_output(source, outputs, output)
        input = _wiring.resolve_input(target, inputs, input)
        self._connections.add(_wiring.Connection(source, output, target, input))

    def link(
        self,
        target: Pipeline,
        *,
        output: str = "output",
        input: str = "input",
        autorun: bool = False,
    ) -> None:
        """Make each result of this pipeline a standing input of another, without a copy.

        With `autorun`, each result also queues a run of the target, which consumes the inputs that
        links have set:

        - Starting this pipeline also starts the target, so call the target's `results` first. While
          the target is not running, `run_once` only sets its input.
        - A frame waits for room in the target's queue, unless it is live and the target's strategy
          drops frames. It carries along the inputs that it has set further downstream.
        - If a frame or a stream fails, the target's results raise the error in its place.
        - When this pipeline stops, the target keeps running until you stop it or its own streams
          have ended too.
        - Stopping the target waits for the frames that this pipeline has already accepted. Later
          frames count as dropped in the target.

        Branches are not synchronized, so links cannot rejoin them. If one source's frames reach
        different inputs of a pipeline, they must travel along one chain of autorun links, and links
        that skip ahead must only set inputs. Otherwise `start` raises `PortError`; make the
        branches connected stages of one pipeline instead. A link from an independent source, or
        back from a later pipeline, supplies its latest result.

        Args:
            target: The pipeline to feed.
            output: An output of this pipeline's last stage.
            input: The name of the target's input.
            autorun: Also queue a run of the target for each result.
        """
        if not isinstance(target, Pipeline):
            raise pt.DTypeError(f"a link's target must be a Pipeline, not {target!r:.60}")
        own, theirs = self._runtime.links, target._runtime.links
        if autorun and theirs.runs(own):
            raise PortError(
                f"{self.id!r} and {target.id!r} would run each other", "LINK_AUTORUN_CYCLE"
            )
        routes = self._ordered_routes()
        if routes:
            _wiring.resolve_output(routes[-1].stage.id, routes[-1].stage._result_names, output)
        if target._routes and not any(x._could_read(input) for x in target.stages.values()):
            raise PortError(f"no stage of {target.id!r} reads {input!r}", "LINK_UNKNOWN_TO_INPUT")
        check_name(input, "an input's name")
        if self.running or target.running:
            check_synchronized([own, theirs], [Edge(own, theirs, input, autorun)])
        if autorun and self.running:
            target.start()
        self._link(target, output, input, autorun=autorun)

    def set_input(self, name: str, data: Any) -> None:
        """Set a standing input, which every run uses unless it has its own of that name.

        It lasts until `clear_inputs`.
        """
        value = Value(copy_host_data(to_data(data, f"the input {name!r}")))
        self._runtime.links.set(check_name(name, "an input's name"), value)

    def clear_inputs(self) -> None:
        """Remove all standing inputs, including those that links have set."""
        self._runtime.links.clear()

    def add_stream(self, stream: S) -> S:
        """Add a stream and return it. It starts with the pipeline, or at once if that runs."""
        self._check_open()
        if not isinstance(stream, MediaStream):
            raise pt.DTypeError(
                f"expected a MediaStream, not {stream!r:.60}: wrap an iterable in IterableStream"
            )
        if stream.id in self._streams:
            raise pt.ArgumentError(f"the pipeline {self.id!r} already has a stream {stream.id!r}")
        if self._lifecycle is not None and self.running:
            if self._lifecycle.join is None:
                _planning.check_merge_by_arrival(self._plan(), [*self._streams.values(), stream])
            self._lifecycle.add(stream)
        self._streams[stream.id] = stream
        return stream

    def remove_stream(self, id: str) -> MediaStream:
        """Remove a stream at any time, and return it.

        Its queued frames are still processed. Then its state and latest outputs are freed.
        """
        if id not in self._streams:
            raise pt.UnknownNameError(unknown_name("stream", id, self._streams))
        stream = self._streams.pop(id)
        if self._lifecycle is not None and self.running:
            self._lifecycle.remove(stream)
        else:
            self._runtime.forget(stream=id)
        return stream

    def on(self, kinds: str | Sequence[str], listener: Listener) -> Callable[[], None]:
        """Subscribe to events, and return a function that unsubscribes.

        Listeners run synchronously on the thread that emits the event, so keep them short. A
        listener that raises causes a `pipeline_error`. A stage that raises fails only that frame.
        Errors that have no listener are logged.

        The kinds of event, with their `Event.details`, are:

        - `pipeline_start`, `pipeline_error` and `pipeline_stop`. A stop reports how many frames
          were `pending` and how many it `dropped`.
        - `stream_start`, `stream_stop` and `stream_error`.
        - `tensor_update` when a frame arrives, with its `shapes` and `frame_time`.
        - `frame_dropped`, with the frame's `index` and `frame_time`, and a `reason`: `replaced`,
          `overrun`, `unmatched` or `stopped`.
        - `stage_start`, `stage_complete`, `stage_error`, `operation_start`, `operation_complete`
          and `operation_error`. A completion has `seconds`. All steps of one tape start before any
          of them completes.
        - `run_complete`, and `benchmark` if that option is set, with the `result`, its `seconds`,
          and the seconds of each of the `stages`.
        - `parameter_change`, with `name`, `old` and `new`.
        - `stall`, with `seconds`.

        Args:
            kinds: One kind or several. `"error"` selects the errors of the pipeline, its stages and
                its streams, and `"*"` selects everything.
            listener: Called with each `Event`.
        """
        return self._runtime.events.on(kinds, listener)

    def run_once(self, inputs: Any = None) -> Result:
        """Run all stages once on the calling thread, and return the result.

        This needs no `start` and loads no assets. An exception in a stage propagates.

        Args:
            inputs: A dict of data by input name, or one value for the input called `input`. For a
                merged stage, an input called `stream_<id>` is a frame of that stream.
        """
        self._check_open()
        runtime, start_time = self._runtime, time.perf_counter()
        given = (
            {} if inputs is None else inputs if isinstance(inputs, Mapping) else {"input": inputs}
        )
        values: Values = {
            check_name(name, "an input's name"): Value(
                to_data(x, f"the input {name!r}"), borrowed=True
            )
            for name, x in given.items()
        }
        run, engine = Run(runtime, self._plan()), runtime.engine
        runtime.stats.count("received")
        try:
            result = Result(
                run_to_completion(run.run_all(runtime.links.with_standing_inputs(values))), engine
            )
        except BaseException as error:
            runtime.stats.count("failed")
            run.report(error)
            raise
        runtime.stats.count("completed")
        kept = {key: Result(outputs, engine, key[1]) for key, outputs in run.kept.items()}
        runtime.complete(kept, result, time.perf_counter() - start_time, run.timings)
        return result

    def start(self) -> Self:
        """Start the pipeline, or do nothing if it is running. A stopped one can start again.

        This starts the targets of its autorun links, loads the assets, calls the stages' hooks and
        starts the streams. If any of that fails, everything is undone and the error is raised.
        """
        pipelines: list[Pipeline] = dependencies_first(self, _targets_to_start)
        for target in pipelines[:-1]:
            if target._lifecycle is not None and not target.running and target._streams:
                raise PipelineError(
                    f"{self.id!r} autoruns {target.id!r}, which has stopped and has its own "
                    f"streams: start {target.id!r} again first"
                )
        start_all(pipelines)
        return self

    def results(self, *, limit: int | None = 4, errors: str = "raise") -> Results:
        """Return an iterator over the results in frame order, for `for` or `async for`.

        Iterating starts a pipeline that has never run. Close an iterator that you keep but stop
        reading, or it will block the pipeline.

        Args:
            limit: How many results may be unread before the pipeline blocks, which in turn blocks
                `push`. To push many frames and read them afterwards on one thread, pass None. From
                a coroutine, push with `asyncio.to_thread`.
            errors: With `"raise"`, a failed frame or stream raises its error in its place, and
                iteration can continue afterwards. With `"skip"`, it is only reported as an event.

        Raises:
            PipelineError: If no frame may be dropped and results may already have been missed. Call
                this before `start`.
        """
        raises = check_choice(errors, ("raise", "skip"), "errors") == "raise"
        result_queue = ResultQueue(None if limit is None else check_count(limit, "limit"))
        with self._lock:
            self._check_open()
            if self._lifecycle is None or not self.running:
                self._result_queues.append(result_queue)
            elif self._may_have_missed_results(self._lifecycle):
                raise PipelineError(
                    f"results of {self.id!r} may already have been missed: call results() before "
                    "start()"
                )
            else:
                self._lifecycle.subscribe(result_queue)
        return Results(result_queue, self._start_for_results, raises=raises)

    def latest(self, stage: str, stream: str | None = None) -> Result | None:
        """Return a stage's most recent outputs without waiting, or None if it has none yet.

        Args:
            stage: The id of a stage that is in `keep`.
            stream: A stream's id, or None for any stream.
        """
        self._stage(stage)
        if self._runtime.keep is not None and stage not in self._runtime.keep:
            raise pt.ArgumentError(
                f"the outputs of {stage!r} are not stored: add it to keep, which has "
                f"{join_names(self._runtime.keep)}"
            )
        return self._runtime.latest.get((stage, stream))

    def stats(self) -> Stats:
        """Return the frame counts and latencies so far. Any thread may call this."""
        return self._runtime.stats.read(self._runtime.tapes.recordings)

    def programs(self) -> list[pt.Program]:
        """Return the cached compiled tapes, for example to call `profile()` on them."""
        return self._runtime.tapes.programs()

    def wait(self, timeout: float | None = None) -> bool:
        """Wait until the pipeline stops, and return False if `timeout` seconds pass first.

        A pipeline stops by itself once its own streams and those linked to it have ended and their
        frames are done. One with no stream of its own runs until `stop`.
        """
        return self._lifecycle is None or self._lifecycle.wait(timeout)

    def stop(self, *, drain: bool = True, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Stop the streams where they are, and then the pipeline.

        When called from a listener, a hook or a step that is processing a stream, this only
        requests the stop and returns at once.

        Args:
            drain: Finish the frames that have already arrived. Otherwise they are dropped, and a
                frame in flight ends after its current step.
            timeout: How many seconds to wait without any frame finishing.

        Raises:
            PipelineError: After the timeout, naming the stage. The remaining frames are dropped and
                worker processes are killed, but a thread that is stuck in your function cannot be
                ended.
        """
        if self._lifecycle is not None:
            self._lifecycle.stop(drain=drain, timeout=timeout)

    def close(self, *, drain: bool = True, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Stop the pipeline as `stop` does, end its threads and processes, and free its tapes.

        Results stay readable. Calling this again is harmless.
        """
        with self._lock:
            self._is_closed = True
            for result_queue in self._result_queues:
                if not result_queue.is_attached:
                    result_queue.end()
            while self._unwatch:
                self._unwatch.popitem()[1]()
        try:
            self.stop(drain=drain, timeout=timeout)
        except BaseException:  # For example, Ctrl-C.
            with in_callback:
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
        return f"<Pipeline {self.id!r}: {join_names(self._routes)}>"

    def _index_stage(self, route: Route) -> None:
        """Index a stage's assets and merge flag, so that `add_stage` need not scan all stages."""
        self._stage_assets |= {asset.name: asset for asset in route.stage.assets}
        self._has_merged |= route.merged

    def _link(self, target: Pipeline, output: str, input: str, *, autorun: bool) -> None:
        self._runtime.links.add(Link(output, target._runtime.links, input, autorun))
        if autorun:
            self._targets.append(target)

    def _open(self, streams: Sequence[MediaStream]) -> Lifecycle | None:
        """Start everything except the streams. Return None if already running."""
        with self._lock:
            self._check_open()
            if self._lifecycle is not None and self.running:
                if self._lifecycle.is_stopping:
                    raise PipelineError(
                        f"the pipeline {self.id!r} is stopping: call wait() before starting it "
                        "again"
                    )
                return None
            plan = self._plan()
            _planning.check_named_streams(self.id, plan, streams)
            join = _planning.select_join(plan, streams)
            if self._queue.strategy == "batched" and join:
                raise pt.ArgumentError(
                    "a Join matches frames by timestamp, and cannot be used with the strategy "
                    "'batched'"
                )
            lifecycle = self._lifecycle = Lifecycle(
                self._runtime, plan, self._queue, join, self._result_queues, self._stall
            )
        try:
            lifecycle.open(self, self._preloaded, streams)
        finally:
            self._result_queues = [
                x for x in self._result_queues if not (x.is_attached or x.is_over)
            ]
        return lifecycle

    def _release(self, timeout: float | None) -> bool:
        runtime = self._runtime
        is_later = self._lifecycle and self._lifecycle.call_at_end(lambda: runtime.release(0))
        return bool(is_later) or runtime.release(timeout)

    def _may_have_missed_results(self, lifecycle: Lifecycle) -> bool:
        streams = self._streams.values()
        is_lossless = self._queue.strategy in ("process_all", "batched") or any(
            not x.live for x in streams
        )
        has_begun = lifecycle.has_frames or any(x._starts_immediately for x in streams)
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
            if self._make_network_error is not None:
                raise self._make_network_error()
            for id in self._runtime.keep or ():
                self._stage(id)
            self._planned = _planning.build_plan(
                self._ordered_routes(),
                self._connections.all,
                self._runtime.links.outgoing,
                self._runtime.keep or (),
            )
        return self._planned

    def _ordered_routes(self) -> list[Route]:
        return [
            self._routes[id]
            for id in _wiring.topological_order(self._routes, self._connections.edges)
        ]

    def _stage(self, id: str) -> Stage:
        if id not in self._routes:
            raise pt.UnknownNameError(unknown_name("stage", id, self._routes))
        return self._routes[id].stage

    def _check_open(self) -> None:
        if self._is_closed:
            raise PipelineError(f"the pipeline {self.id!r} is closed")

    def _check_idle(self, what: str) -> None:
        """Raise unless the pipeline may be modified, and invalidate its cached plan."""
        self._check_open()
        if self.running:
            raise PipelineError(f"the pipeline {self.id!r} is running: stop it to change {what}")
        self._planned = None


def _targets_to_start(pipeline: Pipeline) -> Sequence[Pipeline]:
    return () if pipeline.running else pipeline._targets


def start_all(pipelines: Iterable[Pipeline]) -> None:
    """Start pipelines, given with autorun targets before their sources. An error undoes it all.

    Every pipeline is opened before any stream starts, so that none finishes before its sources have
    begun.
    """
    with ExitStack() as undo:
        opened, started = [], []
        for pipeline in pipelines:
            started.append(pipeline._runtime.links)
            streams = list(pipeline._streams.values())
            if (lifecycle := pipeline._open(streams)) is not None:
                undo.callback(lifecycle.stop, drain=False, timeout=None)
                opened.append((lifecycle, streams))
        check_synchronized(started)
        for lifecycle, streams in opened:
            lifecycle.start_streams(streams)
        undo.pop_all()


def resolve_engine(device: pt.Engine | str | None) -> pt.Engine | None:
    """Resolve `device`. Return None if there is no current engine, to avoid opening one early."""
    if device is None:
        return chosen_engine()
    return device if isinstance(device, pt.Engine) else pt.Engine(device)


def resolve_assets(assets: AssetManager | None) -> AssetManager:
    if not isinstance(assets, AssetManager | None):
        raise pt.DTypeError(f"assets must be an AssetManager, not {assets!r:.60}")
    return assets or AssetManager()


def _log(event: Event) -> None:
    log.debug("%s", event)
