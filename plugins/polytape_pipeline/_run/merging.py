"""Merging by arrival: each frame of a leading stream, with the latest of each other one."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from polytape_pipeline._values import Value

_LEADER = 3, 0.05  # So many intervals of silence, and at least so many seconds, end the lead.
_OTHER = 4, 0.25  # Likewise until a stream's last frame is too old.


@dataclass
class _Seen:
    value: Value
    at: float
    interval: float = 0.0
    is_merged: bool = False

    def is_silent(self, now: float, intervals: int, least: float) -> bool:
        return now - self.at > max(intervals * self.interval, least)


class Latest:
    """Times are those of arrival, so a slow run does not make a stream look silent."""

    def __init__(self, is_over: Callable[[str], bool], passed_over: Callable[[], object]) -> None:
        self._is_over, self._passed_over = is_over, passed_over
        self._seen: dict[str, _Seen] = {}
        self._leader: str | None = None

    def offer(self, stream: str, value: Value, now: float) -> dict[str, Value] | None:
        """The values to merge by stream, if this one leads."""
        old, interval = self._seen.get(stream), 0.0
        if old is not None:
            interval = (3 * (old.interval or now - old.at) + now - old.at) / 4
            if not old.is_merged:
                self._passed_over()
        self._seen[stream] = _Seen(value, now, interval)
        leader = self._leader
        if leader is None or self._seen[leader].is_silent(now, *_LEADER) or self._is_over(leader):
            self._leader = stream
        if self._leader != stream:
            return None
        old_ones = {name for name, x in self._seen.items() if x.is_silent(now, *_OTHER)}
        for name in filter(self._is_over, old_ones):
            del self._seen[name]
        found = {name: x for name, x in self._seen.items() if name not in old_ones}
        for seen in found.values():
            seen.is_merged = True
        return {name: x.value for name, x in found.items()}
