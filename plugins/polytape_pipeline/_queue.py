"""A pipeline's input queue: backpressure, frame dropping, batching and timestamp joins."""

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
from polytape_pipeline._errors import check_choice, check_count, check_seconds
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import WAIT_SLICE, never
from polytape_pipeline._values import Values

log = logging.getLogger("polytape")

STRATEGIES = ("latest_only", "latest_n", "drop_on_overrun", "batched", "process_all")
LONG_WAIT = 10  # A warning is logged after blocking for this many seconds.


@dataclass(frozen=True)
class Queue:
    """The policy for frames that arrive faster than the pipeline processes them.

    The strategies are:

    - `process_all` drops nothing. When `max_total_items` frames are queued, `push` blocks.
    - `batched` blocks likewise, and runs frames only once `batch_size` are queued or the oldest is
      `max_age` seconds old.
    - `latest_only` replaces a stream's queued frame with its new one.
    - `latest_n` keeps `max_items_per_stream` frames for each stream, and drops the oldest.
    - `drop_on_overrun` drops the new frame when `max_total_items` frames are queued.

    A stream that is not live, such as a file, blocks under every strategy, even across links. The
    pipeline's own steps and listeners never block, and may exceed the limit. Each dropped frame is
    counted in `Stats` and emits a `frame_dropped` event.

    Attributes:
        strategy: The strategy's name.
        max_items_per_stream: The capacity for each stream under `latest_n`.
        max_total_items: The capacity under `process_all`, `batched` and `drop_on_overrun`.
        batch_size: The batch size under `batched`.
        max_age: How many seconds an incomplete batch may wait.
        stack: Under `batched`, stack a stream's frames of the same shape along a new first axis and
            process them in one run.
    """

    strategy: str = "process_all"
    _: KW_ONLY
    max_items_per_stream: int = 1
    max_total_items: int = 10
    batch_size: int = 1
    max_age: float = 0.1
    stack: bool = False

    def __post_init__(self) -> None:
        check_choice(self.strategy, STRATEGIES, "a queue's strategy")
        for name in ("max_items_per_stream", "max_total_items", "batch_size"):
            check_count(getattr(self, name), name)
        check_seconds(self.max_age, "max_age")
        if self.stack and self.strategy != "batched":
            raise pt.ArgumentError("only the strategy 'batched' can stack frames")


@dataclass(frozen=True)
class Join:
    """Synchronizes streams by timestamp for a merged stage. See `Pipeline.add_stage`.

    The earliest queued frame is merged with the next frame of each other stream that is within
    `tolerance` of it. Frames without timestamps are matched by index. The join waits for every
    stream that has not ended, which applies backpressure to the faster ones.

    Attributes:
        tolerance: The largest difference between matched timestamps, in seconds.
        timeout: How many seconds to wait for the other streams, or None for no limit.
        unmatched: `"run"` processes a frame even if some stream has no match, and `"drop"` drops
            it.
    """

    tolerance: float = 0.001
    _: KW_ONLY
    timeout: float | None = None
    unmatched: str = "run"

    def __post_init__(self) -> None:
        check_seconds(self.tolerance, "a join's tolerance")
        check_seconds(self.timeout or 0, "a join's timeout")
        check_choice(self.unmatched, ("run", "drop"), "unmatched")


class StreamRemoved(Exception):
    """An end-of-stream marker that follows a removed stream's last frame through the queue."""


@dataclass(eq=False, slots=True)
class QueueItem:
    """A stream's frame, a run queued by a link (with no `stream`), or an `error` in their place.

    Only a `live` item may be dropped. `linked` holds the inputs that the frame has set through
    links so far, by target.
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


class InputQueue:
    """A queue with many producers and one consumer, and a FIFO lane for each stream.

    The consumer holds `changed` while it calls `take`, and waits on it.
    """

    def __init__(self, queue: Queue, join: Join | None) -> None:
        self._queue, self._join = queue, join
        lock = threading.Lock()
        self.changed = threading.Condition(lock)
        self._room = threading.Condition(lock)
        self._lanes: dict[str | None, deque[QueueItem]] = defaultdict(deque)
        self._numbers: dict[str | None, itertools.count] = defaultdict(itertools.count)
        self._order = itertools.count()
        self._released = self._blocked = 0
        self._closed = self._discards = self._has_warned = False
        self.open: set[str] = set()  # The streams that have not ended.
        self._leaving: set[str | None] = set()
        self.waiting = 0
        self.is_idle = True  # Nothing is running, and nothing can run until another frame arrives.

    @property
    def is_closed(self) -> bool:
        return self._closed

    @property
    def is_empty(self) -> bool:
        return not (self.waiting or self._blocked)

    def has_frames_of(self, stream: str) -> bool:
        return bool(self._lanes.get(stream))

    def put(
        self, item: QueueItem, must_not_block: Callable[[], bool] = never
    ) -> list[tuple[QueueItem, str]]:
        """Enqueue an item, and return the dropped items with reasons. It may itself be dropped.

        If `must_not_block()` is true, the producer exceeds the capacity instead of blocking.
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
                    self._wait_for_room(lane, item, must_not_block)
                    if self._discards:
                        return [(item, "stopped")]
                elif strategy == "drop_on_overrun":
                    return [(item, "overrun")]
                else:
                    oldest = next((other for other in lane if other.live), None)
                    if oldest is not None:
                        lane.remove(oldest)
                        dropped.append((oldest, "replaced"))
                        self.waiting -= 1
            item.order = next(self._order)
            lane.append(item)
            self.waiting += 1
            self.is_idle = False
            self.changed.notify()
        return dropped

    def unblock_stream(self, stream: str) -> None:
        """Unblock the producer of a stream that is being removed."""
        with self.changed:
            self._leaving.add(stream)
            self._room.notify_all()

    def close(self, *, discard: bool) -> list[QueueItem]:
        """Refuse new items, and return the discarded ones.

        Blocked producers still enqueue their frames, unless `discard` is set.
        """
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

    def take(self, now: float) -> tuple[list[QueueItem], float]:
        """Dequeue the frames of the next run. If there are none, also return when to retry."""
        lanes = [lane for lane in self._lanes.values() if lane]
        if not lanes:
            return [], math.inf
        lanes.sort(key=lambda lane: lane[0].order)
        alone = [lane for lane in lanes if lane[0].error or lane[0].stream is None]
        if alone and (self._join or self._queue.stack):
            taken, due = alone[:1], math.inf
        elif self._join:
            taken, due = self._take_joined(lanes, self._join, now)
        elif self._queue.strategy == "batched":
            taken, due = self._take_batched(lanes, now)
        else:
            taken, due = lanes[:1], math.inf
        self.waiting -= len(taken)
        if taken and self._blocked:
            # Only under plain `process_all` can every producer use the freed slot.
            is_any = self._queue.strategy == "process_all" and not self._join
            self._room.notify(len(taken) if is_any else self._blocked)
        items = [lane.popleft() for lane in taken]
        if items and items[0].error and not (taken[0] or self._blocked):
            del self._lanes[items[0].stream]
        return items, due

    def _take_joined(
        self, lanes: list[deque[QueueItem]], join: Join, now: float
    ) -> tuple[list[deque[QueueItem]], float]:
        due = lanes[0][0].arrived + (math.inf if join.timeout is None else join.timeout)
        is_complete = self.open <= {lane[0].stream for lane in lanes}
        if not (is_complete or now >= due or (self._closed and not self._blocked)):
            return [], due
        times = [lane[0].index if lane[0].time is None else lane[0].time for lane in lanes]
        pairs = zip(lanes, times, strict=True)
        return [lane for lane, at in pairs if at - min(times) <= join.tolerance], math.inf

    def _take_batched(
        self, lanes: list[deque[QueueItem]], now: float
    ) -> tuple[list[deque[QueueItem]], float]:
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
                stackable = itertools.takewhile(lambda x, head=head: _can_stack(x, head), lane)  # type: ignore[misc]
                return [lane for _ in itertools.islice(stackable, size)], math.inf
        return [], due

    def _is_full(self, lane: deque[QueueItem]) -> bool:
        """Return whether a lane is full. A lane always has room to complete a join or a stack."""
        queue = self._queue
        if queue.strategy in ("latest_only", "latest_n"):
            return len(lane) >= (queue.max_items_per_stream if queue.strategy == "latest_n" else 1)
        if len(lane) < (queue.batch_size if queue.stack else bool(self._join)):
            return False
        least = queue.batch_size if queue.strategy == "batched" else 1
        return self.waiting >= max(queue.max_total_items, least)

    def _wait_for_room(
        self, lane: deque[QueueItem], item: QueueItem, must_not_block: Callable[[], bool]
    ) -> None:
        self._blocked += 1
        try:
            while self._is_full(lane):
                if self._closed or item.stream in self._leaving or must_not_block():
                    break
                self._room.wait(WAIT_SLICE)
                is_late = time.perf_counter() - item.arrived >= LONG_WAIT
                missing = [x for x in self.open if self._join and not self._lanes[x]]
                if is_late and missing and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "the stream %r is blocked until the join gets a frame from %r",
                        item.stream,
                        missing[0],
                    )
        finally:
            self._blocked -= 1
            self.changed.notify()


def _can_stack(item: QueueItem, other: QueueItem) -> bool:
    def signatures(x: QueueItem) -> dict[str, object]:
        return {name: value.signature for name, value in x.values.items()}

    return item.error is None and signatures(item) == signatures(other)
