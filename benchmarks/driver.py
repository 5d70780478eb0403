"""Drives a run: generates the problems, measures the contenders, and then runs the probes."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import problems
from benchmarks.contender import entries
from benchmarks.measure import measure
from benchmarks.pool import Job, Pool, Result
from benchmarks.probes import FIRST_CALLED, PROBES
from benchmarks.results import Run
from benchmarks.workloads import WORKLOADS

_SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take three quarters of the card.
    "TORCHINDUCTOR_COMPILE_THREADS": "4",  # Each PyTorch would start a process for every core.
}


class Driver:
    """Fills in a run. After each result, it prints a line and saves the run."""

    def __init__(self, run: Run, folder: Path, timeout: float, file: Path | None) -> None:
        self._run, self._folder, self._timeout, self._file = run, folder, timeout, file
        self._start = time.monotonic()
        self._problems: dict[str, Result] = {}

    def measure(self, names: Sequence[str], contenders: Sequence[str]) -> None:
        workloads = [name for name in names if name in WORKLOADS]
        pairs = [(n, who) for n in workloads for c in contenders for who in entries(c, n)]
        self._run.workloads = {name: {} for name, _ in pairs}
        needed = [*self._run.workloads, *([FIRST_CALLED] if "first-call" in names else [])]
        self._make_problems({WORKLOADS[name].same_as or name for name in needed})
        self._measure_contenders(pairs)
        self._probe([name for name in names if name in PROBES])
        self._run.finished = True
        self._save()

    def _make_problems(self, names: set[str]) -> None:
        def done(name: str, result: Result) -> None:
            self._problems[name] = result
            self._report(f"{name}: inputs and answer", result)

        jobs = [
            Job(problems.write, (n, self._run.shrink, self._folder), functools.partial(done, n))
            for n in sorted(names, key=lambda name: (not WORKLOADS[name].slow, name))
        ]
        Pool(max(self._run.jobs, (os.cpu_count() or 1) // 2), self._timeout).run(jobs)

    def _measure_contenders(self, pairs: list[tuple[str, str]]) -> None:
        def done(name: str, who: str, result: Result) -> None:
            self._run.workloads[name][who] = result
            count = sum(map(len, self._run.workloads.values()))
            self._report(f"{count}/{len(pairs)} {name}, {who}", result)

        shared = self._run.jobs > 1
        if shared:  # Start the slowest jobs first, so that they do not finish last.
            pairs = sorted(pairs, key=lambda p: (not WORKLOADS[p[0]].slow, "compiled" not in p[1]))
        jobs = []
        for name, who in pairs:
            workload, record = WORKLOADS[name], functools.partial(done, name, who)
            error = self._problems[workload.same_as or name].get("error")
            if error:
                record({"error": f"there is no answer to check it against: {error}"})
                continue
            environment = _SHARING if shared else {}
            jobs.append(
                Job(measure, (who, name, self._folder), record, environment, workload.large)
            )
        Pool(self._run.jobs, self._timeout).run(jobs)

    def _probe(self, names: list[str]) -> None:
        def done(key: str, result: Result) -> None:
            self._run.probes[key] = result
            self._report(key, result)

        Pool(1, self._timeout).run(
            Job(
                probe.function,
                (self._run.devices[0], self._folder),
                functools.partial(done, probe.key),
                {key: value.format(self._folder) for key, value in probe.environment.items()},
            )
            for name in names
            for probe in PROBES[name]
        )

    def _report(self, what: str, result: Result) -> None:
        self._save()
        shown = "microseconds", "seconds", "launches", "relative_error", "process_seconds"
        summary = ", ".join(f"{key} {result[key]:.5g}" for key in shown if key in result)
        summary = f"FAILED: {result['error']}" if "error" in result else summary
        print(f"{time.monotonic() - self._start:4.0f} s  {what}: {summary}", flush=True)
        if log := result.get("log"):
            print(*log.splitlines()[-8:], sep="\n", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self._file:
            self._run.write(self._file)
