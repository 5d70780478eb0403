"""One session of a pipeline, from start to stop: its streams, assets and scheduler thread."""

from __future__ import annotations

import atexit
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from polytape_pipeline._asset import Asset
from polytape_pipeline._errors import PipelineError
from polytape_pipeline._queue import InputQueue, Join, Queue, QueueItem, StreamRemoved
from polytape_pipeline._results import ResultQueue
from polytape_pipeline._run.runtime import Plan, Runtime
from polytape_pipeline._run.scheduler import POLL, Scheduler, offloaded_steps
from polytape_pipeline._run.staging import Staging
from polytape_pipeline._stage import Stage
from polytape_pipeline._streams import MediaStream, Time
from polytape_pipeline._threads import WAIT_SLICE, in_callback, never, thread
from polytape_pipeline._values import Data

_GRACE = 2  # Seconds to wait for a thread to exit after its work is aborted.
_running: set[Lifecycle] = set()


class Lifecycle:
    """A started pipeline, and the `Sink` of its streams. Its own thread does the teardown."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        queue: Queue,
        join: Join | None,
        result_queues: Iterable[ResultQueue],
        stall: float,
    ) -> None:
        self._runtime, self._plan, self._events = runtime, plan, runtime.events
        self._input_queue, self.join = InputQueue(queue, join), join
        self._result_queues: list[ResultQueue] = []
        self._scheduler = Scheduler(
            runtime,
            plan,
            self._input_queue,
            self._result_queues,
            join=join,
            stacks=queue.stack,
            stall=stall,
            must_not_block=self.must_not_block,
        )
        self._staging, self._initial_result_queues = Staging(runtime.engine), list(result_queues)
        self._thread = thread(runtime.id, self._main)
        self._streams: dict[str, MediaStream] = {}
        self._stream_lock = threading.RLock()  # Held while a stream starts or stops.
        self._lock, self._closing = threading.Lock(), threading.RLock()
        self._cleanup = ExitStack()
        self._at_end: list[Callable[[], object]] = []
        self._start_time, self._pending = time.perf_counter(), 0
        self._is_stopping = self._is_over = self.has_frames = self.has_file_frames = False
        self._flushes = 0
        self._streams_stopped, self.done = threading.Event(), threading.Event()

    @property
    def is_stopping(self) -> bool:
        return self._is_stopping

    @property
    def has_pending_frames(self) -> bool:
        """Whether a stream is still open or a frame is in flight."""
        return not self._is_over and (bool(self._input_queue.open) or not self._input_queue.is_idle)

    def must_not_block(self) -> bool:
        """Return whether a stop is draining frames, so that they must not block on a reader."""
        return self._is_stopping or self._flushes > 0

    def open(self, pipeline: Any, assets: Sequence[Asset], streams: Sequence[MediaStream]) -> None:
        """Load the assets and start the stages, undoing both on error. `start_streams` is next."""
        try:
            with ExitStack() as cleanup:
                self._prepare(pipeline, assets, cleanup)
                self._cleanup = cleanup.pop_all()
        except BaseException as error:
            self._is_over = True
            self.done.set()
            self._events.emit("pipeline_error", error=error, raised=True)
            raise
        for result_queue in self._initial_result_queues:
            self.subscribe(result_queue)
        self._register_streams(streams)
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

    def subscribe(self, result_queue: ResultQueue) -> None:
        with self._lock:
            result_queue.is_attached = True
            if self._is_over:
                return result_queue.end()
            self._result_queues[:] = [
                *(x for x in self._result_queues if not x.is_over),
                result_queue,
            ]
            if self._is_stopping:
                result_queue.lift_limit()

    def add(self, stream: MediaStream) -> None:
        self._register_streams([stream])
        try:
            self._start(stream)
        except BaseException:
            self.end(stream, None)
            raise

    def remove(self, stream: MediaStream) -> None:
        with self._stream_lock:
            if self._streams.pop(stream.id, None) is not None:
                stream._detach(self)
                self._input_queue.unblock_stream(stream.id)
                self._stop(stream)
                self.end(stream, StreamRemoved())

    def put(self, stream: MediaStream, data: Mapping[str, Data], at: Time | None) -> bool:
        now = time.perf_counter()
        values = {name: self._staging.value(x, copy=stream._copies) for name, x in data.items()}
        at = now - self._start_time if at is None and stream.live else at
        item = QueueItem(stream.id, values, at, now, live=stream.live)
        if "tensor_update" in self._events.listeners_by_kind:
            shapes = {name: value.spec.shape for name, value in values.items()}
            self._events.emit(
                "tensor_update", stream=stream.id, shapes=shapes, frame_time=item.time
            )
        return self.enqueue(item, never)

    def enqueue(self, item: QueueItem, must_not_block: Callable[[], bool]) -> bool:
        """Enqueue a stream's frame or a link's run. Return False if it is dropped."""
        if item.error is None:
            self.has_frames = True
            self.has_file_frames = self.has_file_frames or not item.live
            self._runtime.stats.count("received")
        dropped = self._input_queue.put(item, lambda: must_not_block() or self._is_own_thread())
        for other, reason in dropped:
            self._scheduler.drop(other, reason)
        return not dropped or dropped[0][0] is not item

    def end(self, stream: MediaStream, error: BaseException | None) -> None:
        if error is not None:
            if not isinstance(error, StreamRemoved):
                self._events.emit("stream_error", stream=stream.id, error=error)
            self._input_queue.put(QueueItem(stream.id, {}, None, time.perf_counter(), error))
        with self._input_queue.changed:
            self._input_queue.is_idle = False
            self._input_queue.open.discard(stream.id)
            self._input_queue.changed.notify()

    def stop(self, *, drain: bool, timeout: float | None) -> None:
        """Stop the pipeline. From a callback that it may be waiting for, only request the stop."""
        if drain and not (in_callback.depth or self._is_stopping):
            with self._draining():
                for source in self._runtime.links.upstream():
                    source.flush(timeout)
        self._request_stop(drain=drain)
        finished = self._scheduler.finished
        while not in_callback.depth and not self.done.wait(timeout):
            if finished == self._scheduler.finished:
                self._give_up(timeout)
            finished = self._scheduler.finished
        if not in_callback.depth and self._thread.ident is not None:
            self._thread.join()

    def flush(self, timeout: float | None) -> None:
        """Wait for the frames received so far. Give up if none finishes for `timeout` seconds."""
        scheduler, since = self._scheduler, time.monotonic()
        finished = scheduler.finished
        # `pending` omits a run that is being dequeued and one that is being delivered.
        goal = finished + scheduler.pending + 2
        with self._draining():
            while not self._input_queue.is_idle and finished <= goal and not self.done.wait(POLL):
                if finished != scheduler.finished:
                    finished, since = scheduler.finished, time.monotonic()
                elif timeout is not None and time.monotonic() - since > timeout:
                    return

    def wait(self, timeout: float | None) -> bool:
        if threading.current_thread() is self._thread:
            raise PipelineError("a pipeline's own listeners and steps cannot wait for it")
        while timeout is None and not self.done.wait(WAIT_SLICE):
            pass
        is_done = self.done.wait(timeout)
        if is_done and self._thread.ident is not None:
            self._thread.join()
        return is_done

    def call_at_end(self, function: Callable[[], object]) -> bool:
        """Schedule a call for the end of the teardown. Return False if that is already over."""
        with self._lock:
            if not self._is_over:
                self._at_end.append(function)
            return not self._is_over

    def _prepare(self, pipeline: Any, assets: Sequence[Asset], cleanup: ExitStack) -> None:
        manager, stages = self._runtime.assets, self._plan.stages
        cleanup.enter_context(manager._load(x for x in assets if x.strategy == "preload"))
        for stage in stages:
            own = [x for x in stage.assets if x.strategy == "preload"]
            cleanup.enter_context(manager._load(own, reload=True))
        for stage in stages:
            try:
                with self._runtime.engine.activate():
                    for hook in stage._on_start:
                        hook(pipeline)
            except Exception as error:
                self._events.emit("stage_error", stage=stage.id, error=error, raised=True)
                raise
            cleanup.callback(self._stop_stage, stage, pipeline)
        for step in offloaded_steps([*self._plan.per_stream, *self._plan.merged]):
            self._runtime.executors.prepare(step)

    def _stop_stage(self, stage: Stage, pipeline: Any) -> None:
        for hook in stage._on_stop:
            try:
                hook(pipeline)
            except Exception as error:
                self._events.emit("stage_error", stage=stage.id, error=error)

    def _register_streams(self, streams: Sequence[MediaStream]) -> None:
        with self._input_queue.changed:
            self._input_queue.open.update(stream.id for stream in streams)
            self._scheduler.streams |= dict.fromkeys(stream.id for stream in streams)
            self._scheduler.has_streams |= bool(streams)

    def _start(self, stream: MediaStream) -> None:
        with self._stream_lock, in_callback:
            if self._is_stopping:
                return
            self._streams[stream.id] = stream
            self._events.emit("stream_start", stream=stream.id, type=stream.type)
            try:
                if stream.id in self._streams:  # A listener may have removed the stream.
                    stream._attach(self)
            except Exception as error:
                self._streams.pop(stream.id, None)
                self._events.emit("stream_error", stream=stream.id, error=error, raised=True)
                raise

    def _stop(self, stream: MediaStream) -> None:
        stream._detach(self)
        try:
            with in_callback:
                stream._stop_if_unused()
        except Exception as error:
            self._events.emit("stream_error", stream=stream.id, error=error)
        self._events.emit("stream_stop", stream=stream.id)

    def _stop_streams(self) -> None:
        try:
            with self._stream_lock:
                while self._streams:
                    self._stop(self._streams.pop(next(iter(self._streams))))
        finally:
            self._streams_stopped.set()

    def _is_own_thread(self) -> bool:
        """Return whether the caller is one of this pipeline's threads, which must not block."""
        return in_callback.depth > 0 and (
            threading.current_thread() is self._thread or self._runtime.executors.has_this_thread()
        )

    @contextmanager
    def _draining(self) -> Iterator[None]:
        with self._lock:
            self._flushes += 1
        try:
            yield
        finally:
            with self._lock:
                self._flushes -= 1

    def _request_stop(self, *, drain: bool) -> None:
        with self._lock:
            if self._is_over:
                return
            is_first, self._is_stopping = not self._is_stopping, True
            for (
                result_queue
            ) in self._result_queues:  # Few frames remain, and their reader may be gone.
                result_queue.lift_limit()
        if is_first:
            self._pending = self._scheduler.pending
        for stream in list(self._streams.values()):
            stream._detach(self)
        if not drain:
            self._scheduler.is_aborted = True
        self._close(discard=not drain)
        # The first caller does this, because it may be a stream's own thread, which no other thread
        # could join.
        if is_first:
            self._stop_streams()

    def _close(self, *, discard: bool) -> None:
        with self._closing:  # Report every dropped frame before the stop event.
            for item in self._input_queue.close(discard=discard):
                self._scheduler.drop(item, "stopped")

    def _give_up(self, timeout: float | None) -> None:
        stage = self._scheduler.stage
        where = "" if stage is None else f", in the stage {stage!r}"
        error = PipelineError(
            f"the pipeline {self._runtime.id!r} has finished no frame for {timeout} s{where}, so "
            "the remaining frames are dropped"
        )
        self._events.emit("pipeline_error", stage=stage, error=error, raised=True)
        for result_queue in list(self._result_queues):
            result_queue.put(error)
        self._request_stop(drain=False)
        if not self.done.wait(_GRACE):
            for result_queue in list(self._result_queues):
                result_queue.end()
        raise error

    def _main(self) -> None:
        in_callback.depth += 1
        try:
            with self._runtime.engine.activate():
                self._scheduler.work()
        except BaseException as error:
            self._events.emit("pipeline_error", error=error)
            for result_queue in list(self._result_queues):
                result_queue.lift_limit()
                result_queue.put(error)
        try:
            self._tear_down()
        finally:
            with self._lock:
                self._is_over = True
            _running.discard(self)
            try:
                for function in self._at_end:
                    function()
            finally:
                self.done.set()
                for result_queue in self._result_queues:
                    result_queue.end()

    def _tear_down(self) -> None:
        self._request_stop(drain=True)
        self._streams_stopped.wait()
        self._close(discard=True)
        if self._scheduler.is_aborted:
            self._runtime.executors.close(kill=True)
        self._staging.close()
        self._cleanup.close()
        self._events.emit("pipeline_stop", pending=self._pending, dropped=self._scheduler.dropped)


@atexit.register
def _stop_all() -> None:
    """Stop all pipelines, because a driver may crash if a thread submits work during exit."""
    for lifecycle in list(_running):
        with suppress(PipelineError):
            lifecycle.stop(drain=False, timeout=_GRACE)
