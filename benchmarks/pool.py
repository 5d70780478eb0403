"""Runs each job in a fresh process, so that a crash or a hang costs only that job.

Several may prepare at once. While one is timed, the others and their children are stopped.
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
    """`function` gets the arguments and then a `Turn`. `done` gets its result, or an error."""

    function: Callable[..., Result]
    arguments: tuple[Any, ...]
    done: Callable[[Result], object]
    environment: Mapping[str, str] = field(default_factory=dict)
    large: bool = False


class Pool:
    """`timeout` bounds a job's seconds, without those in which it waits for others."""

    def __init__(self, width: int, timeout: float) -> None:
        self._width, self._timeout = width, timeout
        self._pending: list[Job] = []
        self._running: list[Job] = []
        self._processes: set[subprocess.Popen] = set()
        self._alone: subprocess.Popen | None = None
        self._cancelled = False
        self._books = threading.Lock()
        self._turn = threading.Lock()
        self._quiet = threading.Lock()  # Held while one is timed, so that no process starts.

    def run(self, jobs: Iterable[Job]) -> None:
        self._pending = list(jobs)
        with ThreadPoolExecutor(self._width) as threads:
            try:
                for lane in [threads.submit(self._lane) for _ in range(self._width)]:
                    lane.result()
            except BaseException:
                self._cancelled = True
                self._signal(signal.SIGKILL)
                raise

    def _lane(self) -> None:
        """It may end before a large job can start, as the lanes that have one then take it."""
        while not self._cancelled:
            with self._books:
                room = sum(job.large for job in self._running) < _LARGE_AT_ONCE
                job = next((job for job in self._pending if room or not job.large), None)
                if job is None:
                    return
                self._pending.remove(job)
                self._running.append(job)
            result = self._result(job)
            with self._books:
                self._running.remove(job)
                if not self._cancelled:
                    job.done(result)

    def _result(self, job: Job) -> Result:
        ours, theirs = multiprocessing.Pipe()
        with ours, tempfile.TemporaryFile("w+", errors="replace") as log:
            # The process ends first, so that its teardown disturbs no other's timing.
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
        with pipe, self._quiet:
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
            if self._alone in (None, process):
                spent += time.monotonic() - start
            if not ready:
                if process.poll() is not None and not pipe.poll():  # A child has the pipe open.
                    raise EOFError
                continue
            match pipe.recv():
                case "take":
                    held.enter_context(self._turn)
                case "give":
                    held.close()
                case "alone":
                    held.enter_context(self._others_stopped(process))
                case result:
                    return {**result, "process_seconds": round(spent, 1)}
            pipe.send(None)
        return {"error": f"it had not finished after {self._timeout:g} s"}

    @contextlib.contextmanager
    def _others_stopped(self, process: subprocess.Popen) -> Iterator[None]:
        with self._quiet:
            self._alone = process
            self._signal(signal.SIGSTOP, but=process)
            try:
                yield
            finally:
                self._signal(signal.SIGCONT)
                self._alone = None

    def _signal(self, number: int, but: subprocess.Popen | None = None) -> None:
        for process in self._processes - {but}:
            _signal_group(process, number)


def _signal_group(process: subprocess.Popen, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
