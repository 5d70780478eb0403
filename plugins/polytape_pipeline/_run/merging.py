"""Merging by arrival: each frame of a leading stream is paired with the others' latest frames."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from polytape_pipeline._values import Value

# A stream times out after a silence of both this many frame intervals and this many seconds.
_LEADER_TIMEOUT = 3, 0.05  # The leader is replaced.
_FRAME_TIMEOUT = 4, 0.25  # Another stream's last frame expires.


@dataclass
class _LastFrame:
    value: Value
    at: float
    interval: float = 0.0
    is_merged: bool = False

    def is_silent(self, now: float, intervals: int, min_seconds: float) -> bool:
        return now - self.at > max(intervals * self.interval, min_seconds)


class ArrivalMerger:
    """Tracks each stream's last frame by arrival time, so a slow run does not look like silence."""

    def __init__(self, is_over: Callable[[str], bool], on_skip: Callable[[], object]) -> None:
        self._is_over, self._on_skip = is_over, on_skip
        self._last: dict[str, _LastFrame] = {}
        self._leader: str | None = None

    def offer(self, stream: str, value: Value, now: float) -> dict[str, Value] | None:
        """Record a frame. If its stream leads, return the values to merge by stream."""
        old, interval = self._last.get(stream), 0.0
        if old is not None:
            interval = (3 * (old.interval or now - old.at) + now - old.at) / 4
            if not old.is_merged:
                self._on_skip()
        self._last[stream] = _LastFrame(value, now, interval)
        leader = self._leader
        if (
            leader is None
            or self._last[leader].is_silent(now, *_LEADER_TIMEOUT)
            or self._is_over(leader)
        ):
            self._leader = stream
        if self._leader != stream:
            return None
        expired = {name for name, x in self._last.items() if x.is_silent(now, *_FRAME_TIMEOUT)}
        for name in filter(self._is_over, expired):
            del self._last[name]
        found = {name: x for name, x in self._last.items() if name not in expired}
        for frame in found.values():
            frame.is_merged = True
        return {name: x.value for name, x in found.items()}
