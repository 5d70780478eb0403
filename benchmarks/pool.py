"""Runs each job in a fresh process, so that a crash or a hang costs only that job.

Several jobs may prepare at once. While one is timed, the others and their children are paused.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import IO, Any

Result = dict[str, Any]

_LARGE_AT_ONCE = 2
_TICK_SECONDS = 0.5
_LOG_CHARACTERS = 4000


@dataclass(frozen=True, eq=False)
class Job:
    """Calls `function(*arguments, lock)` in a worker, and passes the result or error to `done`."""

    function: Callable[..., Result]
    arguments: tuple[Any, ...]
    done: Callable[[Result], object]
    environment: Mapping[str, str] = field(default_factory=dict)
    large: bool = False


class Pool:
    """Runs up to `width` jobs at once. `timeout` excludes the time that a job waits for others."""

    def __init__(self, width: int, timeout: float) -> None:
        self._width, self._timeout = width, timeout
        self._pending: list[Job] = []
        self._running: list[Job] = []
        self._processes: set[subprocess.Popen] = set()
        self._being_timed: subprocess.Popen | None = None
        self._cancelled = False
        self._state_lock = threading.Lock()
        self._device_lock = threading.Lock()
        self._spawn_lock = threading.Lock()  # Held during timing, so that no process starts.

    def run(self, jobs: Iterable[Job]) -> None:
        self._pending = list(jobs)
        with ThreadPoolExecutor(self._width) as threads:
            try:
                for thread in [threads.submit(self._run_jobs) for _ in range(self._width)]:
                    thread.result()
            except BaseException:
                self._cancelled = True
                self._signal(signal.SIGKILL)
                raise

    def _run_jobs(self) -> None:
        """Run jobs until none can start. Threads that run a large job take the remaining ones."""
        while not self._cancelled:
            with self._state_lock:
                room = sum(job.large for job in self._running) < _LARGE_AT_ONCE
                job = next((job for job in self._pending if room or not job.large), None)
                if job is None:
                    return
                self._pending.remove(job)
                self._running.append(job)
            result = self._result(job)
            with self._state_lock:
                self._running.remove(job)
                if not self._cancelled:
                    job.done(result)

    def _result(self, job: Job) -> Result:
        ours, theirs = multiprocessing.Pipe()
        with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
            # The process exits before its locks are released, so its teardown disturbs no timing.
            with contextlib.ExitStack() as held, self._process(job, theirs, log) as process:
                try:
                    ours.send((job.function, job.arguments, self._width > 1))
                    result = self._serve(process, ours, held)
                except (EOFError, ConnectionError):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        process.wait(5)
                    result = {"error": f"the process ended with the status {process.returncode}"}
            if "error" in result:
                log.seek(0)
                result["log"] = log.read()[-_LOG_CHARACTERS:]
        return result

    @contextlib.contextmanager
    def _process(self, job: Job, pipe: Connection, log: IO[str]) -> Iterator[subprocess.Popen]:
        with pipe, self._spawn_lock:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.worker", str(pipe.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={**os.environ, **job.environment},
                pass_fds=[pipe.fileno()],
                process_group=0,
            )
            self._processes.add(process)
        try:
            yield process
        finally:
            _signal_group(process, signal.SIGKILL)
            process.wait()
            self._processes.remove(process)

    def _serve(
        self, process: subprocess.Popen, pipe: Connection, held: contextlib.ExitStack
    ) -> Result:
        spent = 0.0
        while spent < self._timeout and not self._cancelled:
            start = time.monotonic()
            ready = pipe.poll(_TICK_SECONDS)
            if self._being_timed in (None, process):
                spent += time.monotonic() - start
            if not ready:
                if process.poll() is not None and not pipe.poll():  # A child has the pipe open.
                    raise EOFError
                continue
            match pipe.recv():
                case "acquire":
                    held.enter_context(self._device_lock)
                case "release":
                    held.close()
                case "pause_others":
                    held.enter_context(self._others_paused(process))
                case result:
                    return {**result, "process_seconds": round(spent, 1)}
            pipe.send(None)
        return {"error": f"it had not finished after {self._timeout:g} s"}

    @contextlib.contextmanager
    def _others_paused(self, process: subprocess.Popen) -> Iterator[None]:
        with self._spawn_lock:
            self._being_timed = process
            self._signal(signal.SIGSTOP, excluding=process)
            try:
                yield
            finally:
                self._signal(signal.SIGCONT)
                self._being_timed = None

    def _signal(self, number: int, excluding: subprocess.Popen | None = None) -> None:
        for process in self._processes - {excluding}:
            _signal_group(process, number)


def _signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
