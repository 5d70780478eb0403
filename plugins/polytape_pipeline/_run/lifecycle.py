"""A pipeline from its start to its stop: its streams, its assets and its thread."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from polytape_pipeline._asset import Asset
from polytape_pipeline._errors import PipelineError
from polytape_pipeline._queue import Inbox, Item, Join, Queue, Removed
from polytape_pipeline._results import Outbox
from polytape_pipeline._run.runtime import Plan, Runtime
from polytape_pipeline._run.scheduler import POLL, Scheduler, beside
from polytape_pipeline._run.staging import Staging
from polytape_pipeline._stage import Stage
from polytape_pipeline._streams import MediaStream, Time
from polytape_pipeline._threads import NAP, inside, never, thread
from polytape_pipeline._values import Data

_GRACE = 2  # Seconds for a thread to end once its work is abandoned.
_running: set[Lifecycle] = set()


class Lifecycle:
    """It is the `Sink` of its streams. Its own thread winds it up, however it comes to stop."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        queue: Queue,
        join: Join | None,
        outboxes: Iterable[Outbox],
        stall: float,
    ) -> None:
        self._runtime, self._plan, self._events = runtime, plan, runtime.events
        self._inbox, self.join = Inbox(queue, join), join
        self._outboxes: list[Outbox] = []
        self._scheduler = Scheduler(
            runtime,
            plan,
            self._inbox,
            self._outboxes,
            join=join,
            stacks=queue.stack,
            stall=stall,
            must_hurry=self.must_hurry,
        )
        self._staging, self._first = Staging(runtime.engine), list(outboxes)
        self._thread = thread(runtime.id, self._main)
        self._streams: dict[str, MediaStream] = {}
        self._hooks = threading.RLock()  # Held while a stream starts or stops.
        self._lock, self._closing = threading.Lock(), threading.RLock()
        self._cleanup = ExitStack()
        self._afterwards: list[Callable[[], object]] = []
        self._began, self._pending = time.perf_counter(), 0
        self._is_stopping = self._is_over = self.has_frames = self.has_file_frames = False
        self._flushes = 0
        self._streams_stopped, self.done = threading.Event(), threading.Event()

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping

    @property
    def has_frames_to_come(self) -> bool:
        """Whether a stream is open or a frame is under way."""
        return not self._is_over and (bool(self._inbox.open) or not self._inbox.is_idle)

    def must_hurry(self) -> bool:
        """Whether a stop waits for its frames, so that they must not wait for a reader."""
        return self._is_stopping or self._flushes > 0

    def open(self, pipeline: Any, assets: Sequence[Asset], streams: Sequence[MediaStream]) -> None:
        """Assets, then stages. After an error, all is as before. `start_streams` comes next."""
        try:
            with ExitStack() as cleanup:
                self._prepare(pipeline, assets, cleanup)
                self._cleanup = cleanup.pop_all()
        except BaseException as error:
            self._is_over = True
            self.done.set()
            self._events.emit("pipeline_error", error=error, raised=True)
            raise
        for outbox in self._first:
            self.subscribe(outbox)
        self._expect(streams)
        self._runtime.links.started = self
        self._events.emit("pipeline_start", stages=len(self._plan.stages), streams=len(streams))
        _running.add(self)
        self._thread.start()

    def start_streams(self, streams: Sequence[MediaStream]) -> None:
        try:
            for stream in streams:
                self._start(stream)
        except BaseException as error:
            self._events.emit("pipeline_error", error=error, raised=True)
            raise

    def subscribe(self, outbox: Outbox) -> None:
        with self._lock:
            outbox.is_attached = True
            if self._is_over:
                return outbox.end()
            self._outboxes[:] = [*(x for x in self._outboxes if not x.is_over), outbox]
            if self._is_stopping:
                outbox.lift_limit()

    def add(self, stream: MediaStream) -> None:
        self._expect([stream])
        try:
            self._start(stream)
        except BaseException:
            self.end(stream, None)
            raise

    def remove(self, stream: MediaStream) -> None:
        with self._hooks:
            if self._streams.pop(stream.id, None) is not None:
                stream._detach(self)
                self._inbox.let_in(stream.id)
                self._stop(stream)
                self.end(stream, Removed())

    def put(self, stream: MediaStream, data: Mapping[str, Data], at: Time | None) -> bool:
        now = time.perf_counter()
        values = {name: self._staging.value(x, copy=stream._copies) for name, x in data.items()}
        at = now - self._began if at is None and stream.live else at
        item = Item(stream.id, values, at, now, live=stream.live)
        if "tensor_update" in self._events.heard:
            shapes = {name: value.spec.shape for name, value in values.items()}
            self._events.emit(
                "tensor_update", stream=stream.id, shapes=shapes, frame_time=item.time
            )
        return self.enqueue(item, never)

    def enqueue(self, item: Item, must_hurry: Callable[[], bool]) -> bool:
        """Queue a stream's frame or a link's run. False if it is dropped."""
        if item.error is None:
            self.has_frames = True
            self.has_file_frames = self.has_file_frames or not item.live
            self._runtime.meter.count("received")
        dropped = self._inbox.put(item, lambda: must_hurry() or self._is_own_thread())
        for other, reason in dropped:
            self._scheduler.drop(other, reason)
        return not dropped or dropped[0][0] is not item

    def end(self, stream: MediaStream, error: BaseException | None) -> None:
        if error is not None:
            if not isinstance(error, Removed):
                self._events.emit("stream_error", stream=stream.id, error=error)
            self._inbox.put(Item(stream.id, {}, None, time.perf_counter(), error))
        with self._inbox.changed:
            self._inbox.is_idle = False
            self._inbox.open.discard(stream.id)
            self._inbox.changed.notify()

    def stop(self, *, drain: bool, timeout: float | None) -> None:
        """Code that the pipeline may be waiting for, such as a listener, only asks it to stop."""
        if drain and not (inside.depth or self._is_stopping):
            with self._hurrying():
                for source in self._runtime.links.upstream():
                    source.flush(timeout)
        self._ask_to_stop(drain=drain)
        finished = self._scheduler.finished
        while not inside.depth and not self.done.wait(timeout):
            if finished == (finished := self._scheduler.finished):
                self._give_up(timeout)
        if not inside.depth and self._thread.ident is not None:
            self._thread.join()

    def flush(self, timeout: float | None) -> None:
        """Wait for the frames that have come so far, unless none finishes in `timeout` seconds."""
        scheduler, since = self._scheduler, time.monotonic()
        finished = scheduler.finished
        # `pending` misses a run that is being taken and one that is being delivered.
        goal = finished + scheduler.pending + 2
        with self._hurrying():
            while not self._inbox.is_idle and finished <= goal and not self.done.wait(POLL):
                if finished != scheduler.finished:
                    finished, since = scheduler.finished, time.monotonic()
                elif timeout is not None and time.monotonic() - since > timeout:
                    return

    def wait(self, timeout: float | None) -> bool:
        if threading.current_thread() is self._thread:
            raise PipelineError("a pipeline's own listeners and steps cannot wait for it")
        while timeout is None and not self.done.wait(NAP):
            pass
        if (is_done := self.done.wait(timeout)) and self._thread.ident is not None:
            self._thread.join()
        return is_done

    def afterwards(self, function: Callable[[], object]) -> bool:
        """Have its thread call this at the end. False if that has come already."""
        with self._lock:
            if not self._is_over:
                self._afterwards.append(function)
            return not self._is_over

    def _prepare(self, pipeline: Any, assets: Sequence[Asset], cleanup: ExitStack) -> None:
        manager, stages = self._runtime.assets, self._plan.stages
        cleanup.enter_context(manager._load(x for x in assets if x.strategy == "preload"))
        for stage in stages:
            own = [x for x in stage.assets if x.strategy == "preload"]
            cleanup.enter_context(manager._load(own, anew=True))
        for stage in stages:
            try:
                with self._runtime.engine.activate():
                    for hook in stage._on_start:
                        hook(pipeline)
            except Exception as error:
                self._events.emit("stage_error", stage=stage.id, error=error, raised=True)
                raise
            cleanup.callback(self._stop_stage, stage, pipeline)
        for step in beside([*self._plan.each, *self._plan.merged]):
            self._runtime.executors.prepare(step)

    def _stop_stage(self, stage: Stage, pipeline: Any) -> None:
        for hook in stage._on_stop:
            try:
                hook(pipeline)
            except Exception as error:
                self._events.emit("stage_error", stage=stage.id, error=error)

    def _expect(self, streams: Sequence[MediaStream]) -> None:
        with self._inbox.changed:
            self._inbox.open.update(stream.id for stream in streams)
            self._scheduler.streams |= dict.fromkeys(stream.id for stream in streams)
            self._scheduler.has_streams |= bool(streams)

    def _start(self, stream: MediaStream) -> None:
        with self._hooks, inside:
            if self._is_stopping:
                return
            self._streams[stream.id] = stream
            self._events.emit("stream_start", stream=stream.id, type=stream.type)
            try:
                if stream.id in self._streams:  # Else a listener has stopped it.
                    stream._attach(self)
            except Exception as error:
                self._streams.pop(stream.id, None)
                self._events.emit("stream_error", stream=stream.id, error=error, raised=True)
                raise

    def _stop(self, stream: MediaStream) -> None:
        stream._detach(self)
        try:
            with inside:
                stream._stop_if_unused()
        except Exception as error:
            self._events.emit("stream_error", stream=stream.id, error=error)
        self._events.emit("stream_stop", stream=stream.id)

    def _stop_streams(self) -> None:
        try:
            with self._hooks:
                while self._streams:
                    self._stop(self._streams.pop(next(iter(self._streams))))
        finally:
            self._streams_stopped.set()

    def _is_own_thread(self) -> bool:
        """Its own steps and listeners would wait for themselves."""
        return inside.depth > 0 and (
            threading.current_thread() is self._thread or self._runtime.executors.has_this_thread()
        )

    @contextmanager
    def _hurrying(self) -> Iterator[None]:
        with self._lock:
            self._flushes += 1
        try:
            yield
        finally:
            with self._lock:
                self._flushes -= 1

    def _ask_to_stop(self, *, drain: bool) -> None:
        with self._lock:
            if self._is_over:
                return
            is_first, self._is_stopping = not self._is_stopping, True
            for outbox in self._outboxes:  # Few frames are left, and their reader may have gone.
                outbox.lift_limit()
        if is_first:
            self._pending = self._scheduler.pending
        for stream in list(self._streams.values()):
            stream._detach(self)
        if not drain:
            self._scheduler.is_abandoned = True
        self._close(discard=not drain)
        if is_first:  # It may be a stream's own thread, which no other could then join.
            self._stop_streams()

    def _close(self, *, discard: bool) -> None:
        with self._closing:  # The stop is reported only after all that it has dropped.
            for item in self._inbox.close(discard=discard):
                self._scheduler.drop(item, "stopped")

    def _give_up(self, timeout: float | None) -> None:
        stage = self._scheduler.stage
        where = "" if stage is None else f", in the stage {stage!r}"
        error = PipelineError(
            f"the pipeline {self._runtime.id!r} has finished no frame for {timeout} s{where}, "
            "and those that are left are dropped"
        )
        self._events.emit("pipeline_error", stage=stage, error=error, raised=True)
        for outbox in list(self._outboxes):
            outbox.put(error)
        self._ask_to_stop(drain=False)
        if not self.done.wait(_GRACE):
            for outbox in list(self._outboxes):
                outbox.end()
        raise error

    def _main(self) -> None:
        inside.depth += 1
        try:
            with self._runtime.engine.activate():
                self._scheduler.work()
        except BaseException as error:
            self._events.emit("pipeline_error", error=error)
            for outbox in list(self._outboxes):
                outbox.lift_limit()
                outbox.put(error)
        try:
            self._wind_up()
        finally:
            with self._lock:
                self._is_over = True
            _running.discard(self)
            try:
                for function in self._afterwards:
                    function()
            finally:
                self.done.set()
                for outbox in self._outboxes:
                    outbox.end()

    def _wind_up(self) -> None:
        self._ask_to_stop(drain=True)
        self._streams_stopped.wait()
        self._close(discard=True)
        if self._scheduler.is_abandoned:
            self._runtime.executors.close(kill=True)
        self._staging.close()
        self._cleanup.close()
        self._events.emit("pipeline_stop", pending=self._pending, dropped=self._scheduler.dropped)


@atexit.register
def _stop_all() -> None:
    """A driver may crash if Python ends while a thread still submits to it."""
    for lifecycle in list(_running):
        with suppress(PipelineError):
            lifecycle.stop(drain=False, timeout=_GRACE)
