"""Measures one contender on one workload: makes the first call, checks it, and times it.

The warm-up lasts 0.25 s, or 1.25 s on WebGPU. The figure is the median of seven batches of about
50 ms, by the wall clock, with one synchronization at the end of each.
"""

from __future__ import annotations

import statistics
import time

from benchmarks import problems
from benchmarks.checks import check, observe
from benchmarks.contender import Contender, Step, open_contender
from benchmarks.device_lock import DeviceLock
from benchmarks.pool import Result
from benchmarks.workloads import WORKLOADS

BATCHES = 7
_BATCH_SECONDS = 0.05
_LONGEST_BATCH_SECONDS = 0.2
_FEWEST_STEPS = 5  # Per batch, to amortize the synchronization at its end.


def measure(who: str, name: str, store: problems.Store, lock: DeviceLock) -> Result:
    contender = open_contender(who, WORKLOADS[name], lock)
    step, result = checked_step(contender, store.read(name))
    lock.pause_others()
    return _timed(contender, step) | result | contender.figures()


def checked_step(contender: Contender, problem: problems.Problem) -> tuple[Step, Result]:
    """Build and check a step. The first call is timed from creating the model to its result."""
    start = time.perf_counter()
    step = getattr(contender, contender.workload.method)(problem.given)
    first = step()
    contender.wait(first)
    seconds = time.perf_counter() - start
    found = observe(contender, problem.given, step, first)
    return step, {
        "with": contender.description,
        "on_cpu": contender.on_cpu,
        "first_call_seconds": seconds,
        **check(found, problem.expected, contender),
    }


def _timed(contender: Contender, step: Step) -> Result:
    def seconds(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            result = step()
        contender.wait(result)
        return (time.perf_counter() - start) / steps

    seconds(1)  # Wait for any work that the paused processes had queued.
    steps, warm = 1, time.perf_counter() + contender.warm_up_seconds
    while time.perf_counter() < warm:
        each = seconds(steps)
        fewest = min(_FEWEST_STEPS, _LONGEST_BATCH_SECONDS / each)
        steps = int(max(_BATCH_SECONDS / each, fewest, 1))
    times = [seconds(steps) * 1e6 for _ in range(BATCHES)]
    return {
        "microseconds": statistics.median(times),
        "fastest": min(times),
        "slowest": max(times),
        "steps_a_batch": steps,
    }
