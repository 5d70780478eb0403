"""Drives a run: generates the problems, measures the contenders, and then runs the probes."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks.contender import entries
from benchmarks.measure import measure
from benchmarks.pool import Job, Pool, Result
from benchmarks.probes import PROBES
from benchmarks.problems import Store
from benchmarks.results import Run
from benchmarks.workloads import WORKLOADS

_SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # JAX would take three quarters of the card.
    "TORCHINDUCTOR_COMPILE_THREADS": "4",  # Each PyTorch would start a process for every core.
}


class Driver:
    """Fills in a run. After each result, it prints a line and saves the run.

    `scratch` is an empty folder for the probes' caches. Problems in the store are reused.
    """

    def __init__(
        self, run: Run, store: Store, scratch: Path, timeout: float, file: Path | None
    ) -> None:
        self._run, self._store, self._scratch = run, store, scratch
        self._timeout, self._file = timeout, file
        self._start = time.monotonic()
        self._errors: dict[str, str] = {}  # Why a problem could not be generated.

    def measure(self, names: Sequence[str], contenders: Sequence[str]) -> None:
        workloads = [name for name in names if name in WORKLOADS]
        pairs = [(n, who) for n in workloads for c in contenders for who in entries(c, n)]
        self._run.workloads = {name: {} for name, _ in pairs}
        probes = [name for name in names if name in PROBES]
        needed = [*self._run.workloads, *(p.workload for n in probes for p in PROBES[n])]
        self._make_problems({WORKLOADS[name].same_as or name for name in needed if name})
        self._measure_contenders(pairs)
        self._probe(probes)
        self._run.finished = True
        self._save()

    def _make_problems(self, names: set[str]) -> None:
        def done(name: str, result: Result) -> None:
            if "error" in result:
                self._errors[name] = result["error"]
            self._report(f"{name}: inputs and answer", result)

        absent = [
            name for name in WORKLOADS if name in names and not self._store.path(name).exists()
        ]
        # Exports take longest. The jobs run side by side, so none should use all the cores.
        absent.sort(key=lambda name: (not WORKLOADS[name].needs, not WORKLOADS[name].slow))
        width = max(self._run.jobs, (os.cpu_count() or 1) // 2)
        threads = max((os.cpu_count() or 1) // max(min(width, len(absent)), 1), 1)
        environment = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        Pool(width, self._timeout).run(
            Job(
                self._store.write, (n,), functools.partial(done, n), environment, WORKLOADS[n].large
            )
            for n in absent
        )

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
            error = self._errors.get(workload.same_as or name)
            if error:
                record({"error": f"there is no answer to check it against: {error}"})
                continue
            environment = _SHARING if shared else {}
            jobs.append(Job(measure, (who, name, self._store), record, environment, workload.large))
        Pool(self._run.jobs, self._timeout).run(jobs)

    def _probe(self, names: list[str]) -> None:
        def done(key: str, result: Result) -> None:
            self._run.probes[key] = result
            self._report(key, result)

        jobs = []
        for name in names:
            for number, device in enumerate(self._run.devices):
                folder = self._scratch / f"{name}-{number}"
                folder.mkdir()
                for probe in (p for p in PROBES[name] if p.each_device or number == 0):
                    key = f"{probe.key}:{device}" if probe.each_device else probe.key
                    environment = {k: x.format(folder) for k, x in probe.environment.items()}
                    record = functools.partial(done, key)
                    jobs.append(Job(probe.function, (device, self._store), record, environment))
        Pool(1, self._timeout).run(jobs)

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
