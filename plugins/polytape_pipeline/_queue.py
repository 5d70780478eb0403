"""How frames wait for a pipeline, and which of them run together."""

from __future__ import annotations

import itertools
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import polytape as pt
from polytape_pipeline._errors import count, duration, one_of
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import NAP, never
from polytape_pipeline._values import Values

log = logging.getLogger("polytape")

STRATEGIES = ("latest_only", "latest_n", "drop_on_overrun", "batched", "process_all")
LONG_WAIT = 10  # Seconds after which a wait is logged.


@dataclass(frozen=True)
class Queue:
    """What happens to frames that come faster than they are run. See `docs/pipelines.md`."""

    strategy: str = "process_all"
    _: KW_ONLY
    max_items_per_stream: int = 1
    max_total_items: int = 10
    batch_size: int = 1
    max_age: float = 0.1
    stack: bool = False

    def __post_init__(self) -> None:
        one_of(self.strategy, STRATEGIES, "a queue's strategy")
        for name in ("max_items_per_stream", "max_total_items", "batch_size"):
            count(getattr(self, name), name)
        duration(self.max_age, "max_age")
        if self.stack and self.strategy != "batched":
            raise pt.ArgumentError("only the strategy 'batched' can stack frames")


@dataclass(frozen=True)
class Join:
    """Merges the frames whose times are within `tolerance` seconds, one of each stream.

    It waits for each stream that has not ended, or at most `timeout` seconds. Frames for which a
    stream has no partner are run without it, or with `unmatched="drop"` are dropped.
    """

    tolerance: float = 0.001
    _: KW_ONLY
    timeout: float | None = None
    unmatched: str = "run"

    def __post_init__(self) -> None:
        duration(self.tolerance, "a join's tolerance")
        duration(self.timeout or 0, "a join's timeout")
        one_of(self.unmatched, ("run", "drop"), "unmatched")


class Removed(Exception):
    """Follows a stream's last frame through the queue, once that stream has been removed."""


@dataclass(eq=False, slots=True)
class Item:
    """A frame, a link's run (which has no stream), or an `error` that takes the place of either.

    Only a `live` one may be dropped by a queue. `linked` has the inputs that its frame has set
    through links so far, by their target.
    """

    stream: str | None
    values: Values
    time: Time | None
    arrived: float
    error: BaseException | None = None
    live: bool = False
    linked: Mapping[object, Values] | None = None
    index: int = 0
    order: int = 0


class Inbox:
    """Any thread puts. One takes, and holds `changed` for that and to wait."""

    def __init__(self, queue: Queue, join: Join | None) -> None:
        self._queue, self._join = queue, join
        self.changed = threading.Condition(lock := threading.Lock())
        self._room = threading.Condition(lock)
        self._lanes: dict[str | None, deque[Item]] = defaultdict(deque)
        self._numbers: dict[str | None, itertools.count] = defaultdict(itertools.count)
        self._order = itertools.count()
        self._released = self._blocked = 0
        self._closed = self._discards = self._has_warned = False
        self.open: set[str] = set()  # The streams that have not ended.
        self._leaving: set[str | None] = set()
        self.waiting = 0
        self.is_idle = True  # Nothing is running, and nothing can run until another frame comes.

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._blocked)

    def has_frames_of(self, stream: str) -> bool:
        return bool(self._lanes.get(stream))

    def put(self, item: Item, must_hurry: Callable[[], bool] = never) -> list[tuple[Item, str]]:
        """What is dropped for it, which may be itself.

        A producer that `must_hurry` exceeds the limit instead of waiting for room.
        """
        strategy, dropped = self._queue.strategy, []
        with self.changed:
            lane = self._lanes[item.stream]
            if item.error is None:
                item.index = next(self._numbers[item.stream])
            elif item.stream is not None:
                self._numbers.pop(item.stream, None)
                self._leaving.discard(item.stream)
            if self._closed:
                return [(item, "stopped")]
            if (item.error is None or item.stream is None) and self._is_full(lane):
                if not item.live or strategy in ("batched", "process_all"):
                    self._wait_for_room(lane, item, must_hurry)
                    if self._discards:
                        return [(item, "stopped")]
                elif strategy == "drop_on_overrun":
                    return [(item, "overrun")]
                elif oldest := next((other for other in lane if other.live), None):
                    lane.remove(oldest)
                    dropped.append((oldest, "replaced"))
                    self.waiting -= 1
            item.order = next(self._order)
            lane.append(item)
            self.waiting += 1
            self.is_idle = False
            self.changed.notify()
        return dropped

    def let_in(self, stream: str) -> None:
        """The last frames of a stream that is being removed do not wait for room."""
        with self.changed:
            self._leaving.add(stream)
            self._room.notify_all()

    def close(self, *, discard: bool) -> list[Item]:
        """Take no more. Producers that wait get their frames in, unless all are discarded."""
        with self.changed:
            self._closed, self._discards = True, self._discards or discard
            self.is_idle = False
            found = [item for lane in self._lanes.values() for item in lane] if discard else []
            if discard:
                self._lanes.clear()
                self.waiting = 0
            self._room.notify_all()
            self.changed.notify()
        return sorted(found, key=lambda item: item.order)

    def take(self, now: float) -> tuple[list[Item], float]:
        """The frames of the next run. With none, the time at which there may be some."""
        lanes = [lane for lane in self._lanes.values() if lane]
        if not lanes:
            return [], math.inf
        lanes.sort(key=lambda lane: lane[0].order)
        alone = [lane for lane in lanes if lane[0].error or lane[0].stream is None]
        if alone and (self._join or self._queue.stack):
            taken, due = alone[:1], math.inf
        elif self._join:
            taken, due = self._joined(lanes, self._join, now)
        elif self._queue.strategy == "batched":
            taken, due = self._batched(lanes, now)
        else:
            taken, due = lanes[:1], math.inf
        self.waiting -= len(taken)
        if taken and self._blocked:
            # Under `process_all` alone, any producer can take the room.
            is_any = self._queue.strategy == "process_all" and not self._join
            self._room.notify(len(taken) if is_any else self._blocked)
        items = [lane.popleft() for lane in taken]
        if items and items[0].error and not (taken[0] or self._blocked):
            del self._lanes[items[0].stream]
        return items, due

    def _joined(
        self, lanes: list[deque[Item]], join: Join, now: float
    ) -> tuple[list[deque[Item]], float]:
        due = lanes[0][0].arrived + (math.inf if join.timeout is None else join.timeout)
        is_whole = self.open <= {lane[0].stream for lane in lanes}
        if not (is_whole or now >= due or (self._closed and not self._blocked)):
            return [], due
        times = [lane[0].index if lane[0].time is None else lane[0].time for lane in lanes]
        pairs = zip(lanes, times, strict=True)
        return [lane for lane, at in pairs if at - min(times) <= join.tolerance], math.inf

    def _batched(self, lanes: list[deque[Item]], now: float) -> tuple[list[deque[Item]], float]:
        size, due = self._queue.batch_size, lanes[0][0].arrived + self._queue.max_age
        if not self._queue.stack:
            if self.waiting >= size or now >= due or self._closed or not self.open:
                self._released = self._released or min(size, self.waiting)
            if not self._released:
                return [], due
            self._released -= 1
            return lanes[:1], math.inf
        for lane in lanes:
            head, is_over = lane[0], self._closed or lane[0].stream not in self.open
            if len(lane) >= size or is_over or now >= head.arrived + self._queue.max_age:
                alike = itertools.takewhile(lambda x, head=head: _is_alike(x, head), lane)  # type: ignore[misc]
                return [lane for _ in itertools.islice(alike, size)], math.inf
        return [], due

    def _is_full(self, lane: deque[Item]) -> bool:
        """A join or a stack must be able to fill, whatever other streams have waiting."""
        queue = self._queue
        if queue.strategy in ("latest_only", "latest_n"):
            return len(lane) >= (queue.max_items_per_stream if queue.strategy == "latest_n" else 1)
        if len(lane) < (queue.batch_size if queue.stack else bool(self._join)):
            return False
        least = queue.batch_size if queue.strategy == "batched" else 1
        return self.waiting >= max(queue.max_total_items, least)

    def _wait_for_room(self, lane: deque[Item], item: Item, must_hurry: Callable[[], bool]) -> None:
        self._blocked += 1
        try:
            while self._is_full(lane):
                if self._closed or item.stream in self._leaving or must_hurry():
                    break
                self._room.wait(NAP)
                is_late = time.perf_counter() - item.arrived >= LONG_WAIT
                absent = [x for x in self.open if self._join and not self._lanes[x]]
                if is_late and absent and not self._has_warned:
                    self._has_warned = True
                    log.warning("the stream %r waits until a join gets %r", item.stream, absent[0])
        finally:
            self._blocked -= 1
            self.changed.notify()


def _is_alike(item: Item, other: Item) -> bool:
    kinds = ({name: value.kind for name, value in x.values.items()} for x in (item, other))
    return item.error is None and next(kinds) == next(kinds)
