"""Threads and processes that run CPU steps beside the submitting thread."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from polytape_pipeline._run.worker import Worker
from polytape_pipeline._steps.step import Given, HostStep
from polytape_pipeline._threads import inside, thread


class _Pool:
    """A step's threads. Unlike a `ThreadPoolExecutor`'s they are daemons, and let Python exit."""

    def __init__(self, step: HostStep) -> None:
        self.jobs: queue.SimpleQueue[tuple[Future, Given] | None] = queue.SimpleQueue()
        self.workers = [
            Worker(step.function) for _ in range(step.workers * (step.executor == "process"))
        ]
        functions: Sequence[Callable[..., Any]] = self.workers or [step.function] * step.workers
        self.threads = [thread("step", self._serve, step, function) for function in functions]
        for made in self.threads:
            made.start()

    def _serve(self, step: HostStep, function: Callable[..., Any]) -> None:
        inside.depth += 1
        while (job := self.jobs.get()) is not None:
            if job[0].set_running_or_notify_cancel():
                try:
                    job[0].set_result(step.run(function, job[1]))
                except BaseException as error:
                    job[0].set_exception(error)
            del job  # Else it would hold its frame until the next.
        if isinstance(function, Worker):
            function.close()


class Executors:
    """A pool for each step, from its first use until `close`."""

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

    def submit(self, step: HostStep, given: Given) -> Future:
        future: Future = Future()
        with self._lock:
            self.prepare(step).jobs.put((future, given))
        return future

    def close(self, *, kill: bool = False) -> None:
        """Tell them to end after the work that they have. With `kill`, processes end at once."""
        with self._lock:
            pools, self._pools = self._pools.values(), {}
            for pool in pools:
                for worker in pool.workers if kill else ():
                    worker.kill()
                for _ in pool.threads:
                    pool.jobs.put(None)
                self._ending += pool.threads

    def join(self, timeout: float | None) -> bool:
        """Whether all that were told to end have."""
        for ending in list(self._ending):
            if ending is not threading.current_thread():
                ending.join(timeout)
        with self._lock:
            self._ending = [
                x for x in self._ending if x.is_alive() and x is not threading.current_thread()
            ]
            return not self._ending
