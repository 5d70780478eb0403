"""The scheduler thread, which dequeues frames, runs them and delivers the results in order."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from polytape_pipeline._queue import InputQueue, Join, QueueItem, StreamRemoved
from polytape_pipeline._results import Result, ResultQueue
from polytape_pipeline._run.merging import ArrivalMerger
from polytape_pipeline._run.run import Aborted, Resumable, Run, main_value
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._steps.step import HostStep, Step
from polytape_pipeline._values import Values

POLL = 0.005  # Seconds between polls of a linked pipeline's progress.


@dataclass(eq=False)
class _Job:
    """A run in flight. `suspended_on` is set while it is suspended on an executor."""

    items: list[QueueItem]
    run: Run
    coroutine: Resumable[Values | None] = field(init=False)
    suspended_on: tuple[Step, Future] | None = None
    outputs: Values | None = None
    error: BaseException | None = None
    streams: Sequence[str] = ()


def offloaded_steps(routes: Iterable[Route]) -> list[HostStep]:
    """Return the steps that run on a thread or process executor."""
    steps = (step for route in routes for step in route.stage._steps)
    return [step for step in steps if isinstance(step, HostStep) and step.executor != "inline"]


class Scheduler:
    """Pipelines the runs: while one waits for an executor, later ones advance up to that step.

    Runs never overtake each other.
    """

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        input_queue: InputQueue,
        result_queues: list[ResultQueue],
        *,
        join: Join | None,
        stacks: bool,
        stall: float,
        must_not_block: Callable[[], bool],
    ) -> None:
        self._runtime, self._plan, self._input_queue, self._result_queues = (
            runtime,
            plan,
            input_queue,
            result_queues,
        )
        self._stacks, self._stall_threshold = stacks, stall
        self._join, self._must_not_block = join, must_not_block
        self._jobs: deque[_Job] = deque()
        self._depth = 1 + sum(
            step.workers + 1 for step in offloaded_steps([*plan.per_stream, *plan.merged])
        )
        # Groups of different streams take different paths, and could overtake each other.
        if self._join and offloaded_steps(plan.per_stream):
            self._depth = 1
        self._merger = ArrivalMerger(self._is_over, lambda: runtime.stats.count("unmerged"))
        self.streams: dict[str, None] = {}  # An ordered set, which includes ended streams.
        self.has_streams = self.is_aborted = False
        self.finished = self.dropped = 0

    @property
    def pending(self) -> int:
        return self._input_queue.waiting + sum(len(job.items) for job in list(self._jobs))

    @property
    def stage(self) -> str | None:
        """The id of the stage that the oldest frame is in."""
        return next((job.run.stage.id for job in list(self._jobs) if job.run.stage), None)

    def work(self) -> None:
        """Run until the queue is closed and empty, or all own and upstream streams have ended."""
        while (job := self._next()) is not None:
            start_time = time.perf_counter()
            self._advance(job)
            while self._jobs and self._jobs[0].suspended_on is None:
                self._deliver(self._jobs.popleft())
            seconds = time.perf_counter() - start_time
            if seconds > self._stall_threshold:
                self._runtime.stats.stall(seconds)
                self._runtime.events.emit("stall", stream=job.items[0].stream, seconds=seconds)
            del job  # Release the frames while waiting for the next job.

    def drop(self, item: QueueItem, reason: str) -> None:
        if item.error is None:
            self.dropped += reason == "stopped"
            self._runtime.stats.drop(item.stream)
            details = {"reason": reason, "index": item.index, "frame_time": item.time}
            self._runtime.events.emit("frame_dropped", stream=item.stream, **details)  # type: ignore[arg-type]

    def wake(self, done: object = None) -> None:
        with self._input_queue.changed:
            self._input_queue.changed.notify()

    def _next(self) -> _Job | None:
        input_queue = self._input_queue
        with input_queue.changed:
            while True:
                if (job := self._resumable()) is not None:
                    return job
                now, due = time.perf_counter(), math.inf
                if len(self._jobs) < self._depth:
                    items, due = input_queue.take(now)
                    if items:
                        break
                if not self._jobs:
                    input_queue.is_idle = due == math.inf
                    has_ended = input_queue.is_closed or (self.has_streams and not input_queue.open)
                    if has_ended and input_queue.is_empty:
                        if input_queue.is_closed or not self._has_upstream_frames():
                            return None
                        due = now + POLL
                input_queue.changed.wait(None if due == math.inf else due - now)
        job = _Job(items, Run(self._runtime, self._plan, lambda: self.is_aborted))
        job.coroutine = self._run_job(job)
        self._jobs.append(job)
        return job

    def _has_upstream_frames(self) -> bool:
        return any(source.has_pending_frames for source in self._runtime.links.upstream())

    def _resumable(self) -> _Job | None:
        taken = set()
        for job in self._jobs:
            if job.suspended_on is not None:
                step, future = job.suspended_on
                if step not in taken and (future.done() or self.is_aborted):
                    return job
                taken.add(step)
        return None

    def _advance(self, job: _Job) -> None:
        if job.suspended_on is not None:
            job.suspended_on[1].cancel()  # This has an effect only when the run is aborted.
        job.suspended_on = None
        try:
            job.suspended_on = next(job.coroutine)
            job.suspended_on[1].add_done_callback(self.wake)
        except StopIteration as end:
            job.outputs = end.value
        except Aborted as error:
            job.error = error
        except BaseException as error:
            job.error = error
            job.run.report(error)
            if job.items[0].stream is None and job.run.stage is not None:
                self._runtime.events.emit("pipeline_error", error=error, raised=True)

    def _run_job(self, job: _Job) -> Resumable[Values | None]:
        run, items, links = job.run, job.items, self._runtime.links
        first = items[0]
        if first.error is not None:
            job.error = first.error
            return None
        if first.stream is None:
            given = links.with_feedback(first.values)
            try:
                return (yield from run.run_all(given))
            finally:
                links.consume(given)
        if self._join and self._join.unmatched == "drop" and len(items) < len(self.streams):
            job.error = _Unmatched()
            return None
        frames = {x.stream or "": x.values for x in items}
        if self._stacks:
            frames[first.stream] = run.stacked([x.values for x in items])
        outputs: Values | None = {}
        found = {}
        for stream, values in frames.items():
            outputs = yield from run.run_per_stream(links.with_standing_inputs(values), stream)
            value = main_value(outputs or {}) if self._plan.merged else None
            if value is not None:
                found[stream] = value
        if self._plan.merged:
            run.flush()
            if not self._join and found:
                found = self._merger.offer(first.stream, found[first.stream], first.arrived) or {}
            job.streams = [stream for stream in list(self.streams) if stream in found]
            inputs = {f"stream_{stream}": found[stream] for stream in job.streams}
            outputs = (yield from run.run_merged(inputs)) if inputs else None
        run.finish(outputs or {})
        return outputs

    def _deliver(self, job: _Job) -> None:
        runtime, items, first = self._runtime, job.items, job.items[0]
        self.finished += 1
        delivered: Result | BaseException | None = job.error
        if isinstance(job.error, Aborted | _Unmatched):
            for item in items:
                self.drop(item, "stopped" if isinstance(job.error, Aborted) else "unmatched")
            return
        if isinstance(job.error, StreamRemoved):
            return self._forget(first.stream)
        if job.error is not None:
            runtime.stats.count("failed", len(items) if first.error is None else 0)
            runtime.links.forward_error(job.error, live=first.live)
        else:
            kept = {key: self._result(job, x, key[1]) for key, x in job.run.kept.items()}
            delivered = self._result(job, job.outputs, None) if job.outputs else None
            runtime.stats.count("completed", len(items))
            seconds = time.perf_counter() - first.arrived
            runtime.complete(kept, delivered, seconds, job.run.timings, items)
        for result_queue in list(self._result_queues) if delivered is not None else ():
            result_queue.put(delivered, self._must_not_block)  # type: ignore[arg-type]

    def _result(self, job: _Job, values: Values, stream: str | None) -> Result:
        items = job.items
        if self._join and len(items) > 1:
            order = list(self.streams)
            items = [min(items, key=lambda x: (x.stream != stream, order.index(x.stream or "")))]
        first, times = items[0], [item.time for item in items]
        own = [] if first.stream is None else [first.stream]
        streams = own if stream is not None else job.streams or own
        stacked = self._stacks and first.stream is not None
        return Result(
            values, self._runtime.engine, first.stream, first.index, times, streams, stacked=stacked
        )

    def _forget(self, stream: str | None) -> None:
        self._runtime.forget(stream=stream)
        with self._input_queue.changed:
            if stream is not None and self._is_over(stream):
                self.streams.pop(stream, None)

    def _is_over(self, stream: str) -> bool:
        return stream not in self._input_queue.open and not self._input_queue.has_frames_of(stream)


class _Unmatched(Exception):
    """Marks frames for which a join found no match."""
