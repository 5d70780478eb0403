"""The submitting thread: it takes frames from the queue, and delivers their results in order."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from polytape_pipeline._queue import Inbox, Item, Join, Removed
from polytape_pipeline._results import Outbox, Result
from polytape_pipeline._run.merging import Latest
from polytape_pipeline._run.run import Abandoned, Going, Run, main_value
from polytape_pipeline._run.runtime import Plan, Route, Runtime
from polytape_pipeline._steps.step import HostStep, Step
from polytape_pipeline._values import Values

POLL = 0.005  # Seconds between looks at a linked pipeline's progress.


@dataclass(eq=False)
class _Job:
    """A run of some frames. It `waits` for an executor, or else has ended or is about to start."""

    items: list[Item]
    run: Run
    going: Going[Values | None] = field(init=False)
    waits: tuple[Step, Future] | None = None
    outputs: Values | None = None
    error: BaseException | None = None
    streams: Sequence[str] = ()


def beside(routes: Iterable[Route]) -> list[HostStep]:
    """The steps that run on an executor."""
    steps = (step for route in routes for step in route.stage._steps)
    return [step for step in steps if isinstance(step, HostStep) and step.executor != "inline"]


class Scheduler:
    """While a frame waits for an executor, later ones go on up to that step. None overtakes."""

    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        inbox: Inbox,
        outboxes: list[Outbox],
        *,
        join: Join | None,
        stacks: bool,
        stall: float,
        must_hurry: Callable[[], bool],
    ) -> None:
        self._runtime, self._plan, self._inbox, self._outboxes = runtime, plan, inbox, outboxes
        self._stacks, self._stall = stacks, stall
        self._join, self._must_hurry = join, must_hurry
        self._jobs: deque[_Job] = deque()
        self._depth = 1 + sum(step.workers + 1 for step in beside([*plan.each, *plan.merged]))
        if self._join and beside(plan.each):  # Groups of other streams would take other ways.
            self._depth = 1
        self._latest = Latest(self._is_over, lambda: runtime.meter.count("unmerged"))
        self.streams: dict[str, None] = {}  # In the order of their adding, ended ones too.
        self.has_streams = self.is_abandoned = False
        self.finished = self.dropped = 0

    @property
    def pending(self) -> int:
        return self._inbox.waiting + sum(len(job.items) for job in list(self._jobs))

    @property
    def stage(self) -> str | None:
        """Where the oldest frame is."""
        return next((job.run.stage.id for job in list(self._jobs) if job.run.stage), None)

    def work(self) -> None:
        """Until the queue is closed and empty, or all streams have ended, upstream ones too."""
        while (job := self._next()) is not None:
            began = time.perf_counter()
            self._advance(job)
            while self._jobs and self._jobs[0].waits is None:
                self._deliver(self._jobs.popleft())
            if (seconds := time.perf_counter() - began) > self._stall:
                self._runtime.meter.stall(seconds)
                self._runtime.events.emit("stall", stream=job.items[0].stream, seconds=seconds)
            del job  # Else it would hold its frames until the next.

    def drop(self, item: Item, reason: str) -> None:
        if item.error is None:
            self.dropped += reason == "stopped"
            self._runtime.meter.drop(item.stream)
            details = {"reason": reason, "index": item.index, "frame_time": item.time}
            self._runtime.events.emit("frame_dropped", stream=item.stream, **details)  # type: ignore[arg-type]

    def wake(self, done: object = None) -> None:
        with self._inbox.changed:
            self._inbox.changed.notify()

    def _next(self) -> _Job | None:
        inbox = self._inbox
        with inbox.changed:
            while True:
                if (job := self._resumable()) is not None:
                    return job
                now, due = time.perf_counter(), math.inf
                if len(self._jobs) < self._depth:
                    items, due = inbox.take(now)
                    if items:
                        break
                if not self._jobs:
                    inbox.is_idle = due == math.inf
                    has_ended = inbox.is_closed or (self.has_streams and not inbox.open)
                    if has_ended and inbox.is_empty:
                        if inbox.is_closed or not self._is_fed():
                            return None
                        due = now + POLL
                inbox.changed.wait(None if due == math.inf else due - now)
        job = _Job(items, Run(self._runtime, self._plan, lambda: self.is_abandoned))
        job.going = self._going(job)
        self._jobs.append(job)
        return job

    def _is_fed(self) -> bool:
        return any(source.has_frames_to_come for source in self._runtime.links.upstream())

    def _resumable(self) -> _Job | None:
        taken = set()
        for job in self._jobs:
            if job.waits is not None:
                step, future = job.waits
                if step not in taken and (future.done() or self.is_abandoned):
                    return job
                taken.add(step)
        return None

    def _advance(self, job: _Job) -> None:
        if job.waits is not None:
            job.waits[1].cancel()  # If it is abandoned.
        job.waits = None
        try:
            job.waits = next(job.going)
            job.waits[1].add_done_callback(self.wake)
        except StopIteration as end:
            job.outputs = end.value
        except Abandoned as error:
            job.error = error
        except BaseException as error:
            job.error = error
            job.run.report(error)
            if job.items[0].stream is None and job.run.stage is not None:
                self._runtime.events.emit("pipeline_error", error=error, raised=True)

    def _going(self, job: _Job) -> Going[Values | None]:
        run, items, links = job.run, job.items, self._runtime.links
        first = items[0]
        if first.error is not None:
            job.error = first.error
            return None
        if first.stream is None:
            given = links.with_feedback(first.values)
            try:
                return (yield from run.whole(given))
            finally:
                links.use_up(given)
        if self._join and self._join.unmatched == "drop" and len(items) < len(self.streams):
            job.error = _Unmatched()
            return None
        frames = {x.stream or "": x.values for x in items}
        if self._stacks:
            frames[first.stream] = run.stacked([x.values for x in items])
        outputs: Values | None = {}
        found = {}
        for stream, values in frames.items():
            outputs = yield from run.each(links.under(values), stream)
            if self._plan.merged and (value := main_value(outputs or {})) is not None:
                found[stream] = value
        if self._plan.merged:
            run.flush()
            if not self._join and found:
                found = self._latest.offer(first.stream, found[first.stream], first.arrived) or {}
            job.streams = [stream for stream in list(self.streams) if stream in found]
            inputs = {f"stream_{stream}": found[stream] for stream in job.streams}
            outputs = (yield from run.merged(inputs)) if inputs else None
        run.finish(outputs or {})
        return outputs

    def _deliver(self, job: _Job) -> None:
        runtime, items, first = self._runtime, job.items, job.items[0]
        self.finished += 1
        delivered: Result | BaseException | None = job.error
        if isinstance(job.error, Abandoned | _Unmatched):
            for item in items:
                self.drop(item, "stopped" if isinstance(job.error, Abandoned) else "unmatched")
            return
        if isinstance(job.error, Removed):
            return self._forget(first.stream)
        if job.error is not None:
            runtime.meter.count("failed", len(items) * (first.error is None))
            runtime.links.forward_error(job.error, live=first.live)
        else:
            kept = {key: self._result(job, x, key[1]) for key, x in job.run.kept.items()}
            delivered = self._result(job, job.outputs, None) if job.outputs else None
            runtime.meter.count("completed", len(items))
            seconds = time.perf_counter() - first.arrived
            runtime.complete(kept, delivered, seconds, job.run.timings, items)
        for outbox in list(self._outboxes) if delivered is not None else ():
            outbox.put(delivered, self._must_hurry)  # type: ignore[arg-type]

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
        with self._inbox.changed:
            if stream is not None and self._is_over(stream):
                self.streams.pop(stream, None)

    def _is_over(self, stream: str) -> bool:
        return stream not in self._inbox.open and not self._inbox.has_frames_of(stream)


class _Unmatched(Exception):
    """A join has found no partner for these frames."""
