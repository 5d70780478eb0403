"""Thread and process pools that run CPU steps off the submitting thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from polytape_pipeline._run.worker import Worker
from polytape_pipeline._steps.step import HostStep, StepArguments
from polytape_pipeline._threads import in_callback, thread


class _Pool:
    """One step's threads. Unlike `ThreadPoolExecutor`'s they are daemons, so Python can exit."""

    def __init__(self, step: HostStep) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future, StepArguments] | None] = queue.SimpleQueue()
        processes = step.workers if step.executor == "process" else 0
        self.workers = [Worker(step.function) for _ in range(processes)]
        functions: Sequence[Callable[..., Any]] = self.workers or [step.function] * step.workers
        self.threads = [thread("step", self._serve, step, function) for function in functions]
        for made in self.threads:
            made.start()

    def _serve(self, step: HostStep, function: Callable[..., Any]) -> None:
        in_callback.depth += 1
        while (job := self.jobs.get()) is not None:
            if job[0].set_running_or_notify_cancel():
                try:
                    job[0].set_result(step.run(function, job[1]))
                except BaseException as error:
                    job[0].set_exception(error)
            del job  # Release the frame while waiting for the next job.
        if isinstance(function, Worker):
            function.close()


class Executors:
    """One pool for each offloaded step, created on first use and kept until `close`."""

    def __init__(self) -> None:
        self._pools: dict[HostStep, _Pool] = {}
        self._ending: list[threading.Thread] = []
        self._lock = threading.RLock()

    def prepare(self, step: HostStep) -> _Pool:
        with self._lock:
            if step not in self._pools:
                self._pools[step] = _Pool(step)
            return self._pools[step]

    def has_this_thread(self) -> bool:
        return any(threading.current_thread() in x.threads for x in list(self._pools.values()))

    def submit(self, step: HostStep, call: StepArguments) -> Future:
        future: Future = Future()
        with self._lock:
            self.prepare(step).jobs.put((future, call))
        return future

    def close(self, *, kill: bool = False) -> None:
        """Ask the pools to exit after their queued jobs. With `kill`, kill processes at once."""
        with self._lock:
            pools, self._pools = self._pools.values(), {}
            for pool in pools:
                for worker in pool.workers if kill else ():
                    worker.kill()
                for _ in pool.threads:
                    pool.jobs.put(None)
                self._ending += pool.threads

    def join(self, timeout: float | None) -> bool:
        """Wait for the closed pools' threads, and return whether all of them have exited."""
        for ending in list(self._ending):
            if ending is not threading.current_thread():
                ending.join(timeout)
        with self._lock:
            self._ending = [
                x for x in self._ending if x.is_alive() and x is not threading.current_thread()
            ]
            return not self._ending
