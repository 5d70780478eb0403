"""A pipeline's frame counters and latency statistics."""

from __future__ import annotations

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

WINDOW = 1024


@dataclass(frozen=True)
class Latency:
    """Latency percentiles and the maximum over the last 1,024 runs, in seconds."""

    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class Stats:
    """A pipeline's statistics since it was created, returned by `Pipeline.stats`.

    Times are measured on the host, and end when the work is queued on the device. A stage's time
    lasts until its tape is queued, so fused stages report about the same time.

    Attributes:
        received: The number of frames received, which is the sum of the next four counts.
        completed: Frames that went through all stages.
        failed: Frames for which a stage raised an error.
        dropped: Frames dropped by the queue, a join or a stop.
        pending: Frames that are queued or in flight.
        unmerged: Completed frames that a merge by arrival skipped.
        dropped_by_stream: The dropped frames by stream id.
        latency: The time from `push` to the result, or None before the first run.
        stages: The time of each stage, by id.
        stalls: How often a frame blocked the submitting thread for longer than `stall_threshold`,
            as compilation, an inline step or a slow reader can.
        longest_stall: The longest of those stalls, in seconds.
        recordings: The number of tapes recorded.
    """

    received: int
    completed: int
    failed: int
    dropped: int
    pending: int
    unmerged: int
    dropped_by_stream: Mapping[str | None, int]
    latency: Latency | None
    stages: Mapping[str, Latency]
    stalls: int
    longest_stall: float
    recordings: int


class StatsCollector:
    """Accumulates `Stats` from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._frames: Counter[str] = Counter()
        self._dropped: Counter[str | None] = Counter()
        self._latencies: deque[float] = deque(maxlen=WINDOW)
        self._stages: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=WINDOW))
        self._stalls, self._longest = 0, 0.0

    def count(self, what: str, frames: int = 1) -> None:
        with self._lock:
            self._frames[what] += frames

    def drop(self, stream: str | None) -> None:
        with self._lock:
            self._dropped[stream] += 1

    def time(self, latency: float, stages: Mapping[str, float]) -> None:
        with self._lock:
            self._latencies.append(latency)
            for stage, seconds in stages.items():
                self._stages[stage].append(seconds)

    def stall(self, seconds: float) -> None:
        self._stalls, self._longest = self._stalls + 1, max(self._longest, seconds)

    def read(self, recordings: int) -> Stats:
        with self._lock:
            frames = [
                self._frames[what] for what in ("received", "completed", "failed", "unmerged")
            ]
            dropped, latencies = Counter(self._dropped), list(self._latencies)
            stages = {stage: list(seconds) for stage, seconds in self._stages.items()}
        received, completed, failed, unmerged = frames
        return Stats(
            received,
            completed,
            failed,
            dropped.total(),
            received - completed - failed - dropped.total(),
            unmerged,
            dict(dropped),
            _latency(latencies) if latencies else None,
            {stage: _latency(seconds) for stage, seconds in stages.items()},
            self._stalls,
            self._longest,
            recordings,
        )


def _latency(seconds: Iterable[float]) -> Latency:
    return Latency(*np.percentile(list(seconds), [50, 90, 99, 100]).tolist())
