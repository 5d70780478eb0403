"""Where frames come from."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

import polytape as pt
from polytape_pipeline._errors import PipelineError, is_number, name_of, one_of, plain
from polytape_pipeline._threads import thread
from polytape_pipeline._values import Data, admitted

TYPES = ("audio", "video", "screen")
Time = Fraction | float
_PATIENCE = 10  # Seconds for an iterator to give its next item, at a stop.


class Sink(Protocol):
    """A running pipeline, as a stream sees it."""

    def put(self, stream: MediaStream, data: Mapping[str, Data], time: Time | None) -> bool: ...

    def end(self, stream: MediaStream, error: BaseException | None) -> None: ...


class MediaStream:
    """Frames are given to `push`, from any thread.

    A subclass opens and closes its source in `start_capture` and `stop_capture`. `name` is a label
    for people, by default the id.

    A stream that is not `live` waits for room under every queue strategy. Without `copy`, host
    data is used where it is, and must stay as it is until its result has come.
    """

    _pulls = False  # Whether frames come as soon as it starts.

    def __init__(
        self,
        id: str,
        type: str = "video",
        *,
        name: str | None = None,
        live: bool = True,
        copy: bool = True,
    ) -> None:
        self.id, self.type = name_of(id, "a stream's id"), one_of(type, TYPES, "a stream's type")
        self.name, self.live, self._copies = id if name is None else name, live, copy
        self._sinks: tuple[Sink, ...] = ()
        self._changing = threading.Lock()
        self._has_started = self._has_ended = self._captures = False

    @property
    def active(self) -> bool:
        """Whether a running pipeline takes its frames."""
        return bool(self._sinks) and not self._has_ended

    def start_capture(self) -> None:
        """Called when the first of its pipelines starts."""

    def stop_capture(self) -> None:
        """Called when the last of its pipelines stops, also at the end of the stream."""

    def push(self, data: Any, time: Time | None = None) -> bool:
        """Give an array, a tensor, a `Frame`, an `Audio`, or a dict of these by input name.

        `time` is in seconds, by default the data's own or, if it is live, that since the start.
        It is False if the frame was dropped, or if no pipeline runs any more.
        """
        if not self._has_started:
            raise PipelineError(f"the stream {self.id!r} has not started: start its pipeline first")
        if self._has_ended:
            raise PipelineError(f"the stream {self.id!r} has ended")
        given = data if isinstance(data, Mapping) else {"input": data}
        if time is None:
            time = next(
                (t for x in given.values() if is_number(t := getattr(x, "time", None))), None
            )
        elif not is_number(time := plain(time)) or time != time:
            raise pt.DTypeError(f"a frame's time is a number of seconds, not {time!r:.60}")
        found = {name_of(name, "an input's name"): self._admitted(x) for name, x in given.items()}
        taken = [sink.put(self, found, time) for sink in self._sinks]
        return bool(taken) and all(taken)

    def end(self, error: BaseException | None = None) -> None:
        """Say that no more frames come, perhaps for an error. Those that wait are still run."""
        if not self._has_started:
            raise PipelineError(f"the stream {self.id!r} has not started: start its pipeline first")
        if not self._has_ended:
            self._has_ended = True
            for sink in self._sinks:
                sink.end(self, error)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}: {self.type}>"

    def _admitted(self, given: Any) -> Data:
        is_audio = type(given).__name__ == "Audio"  # To import it would need PyAV.
        if self.type == "audio" and isinstance(given, bytes | bytearray):
            raise pt.DTypeError("bytes do not tell their samples' type: use np.frombuffer")
        data = admitted(given.samples if is_audio else given, "a frame")
        if self.type == "audio" and isinstance(data, np.ndarray) and data.dtype.kind in "iu":
            return _samples(data)
        return data

    def _attach(self, sink: Sink) -> None:
        with self._changing:
            if self._captures and self._pulls and not self.live:
                raise PipelineError(
                    f"the stream {self.id!r} is being read for another pipeline, and this one "
                    "would miss its first frames: give each a stream, or link the two"
                )
            is_first, self._sinks = not self._captures, (*self._sinks, sink)
            if is_first:
                self._has_started, self._has_ended, self._captures = True, False, True
        if not is_first:
            if self._has_ended:
                sink.end(self, None)
            return
        try:
            self.start_capture()
        except BaseException:
            self._sinks, self._captures = (), False
            raise

    def _detach(self, sink: Sink) -> None:
        with self._changing:
            self._sinks = tuple(other for other in self._sinks if other is not sink)

    def _stop_if_unused(self) -> None:
        with self._changing:
            is_last = self._captures and not self._sinks
            self._captures = self._captures and not is_last
        if is_last:
            self.stop_capture()


def _samples(data: np.ndarray) -> np.ndarray:
    """Integers of 8 and 16 bits go to the range from -1 to 1, and wider ones by their value."""
    if data.itemsize > 2:
        return data.astype(np.float32)
    half = np.float32(1 << 8 * data.itemsize - 1)
    return (data.astype(np.float32) - half * (data.dtype.kind == "u")) / half


class IterableStream(MediaStream):
    """Pushes each item, such as those of a `VideoReader`, from a thread of its own, and then ends.

    With `realtime` it is live, and each item comes at its own `time`.
    """

    _pulls = True

    def __init__(
        self,
        id: str,
        items: Iterable[Any],
        type: str = "video",
        *,
        name: str | None = None,
        realtime: bool = False,
        copy: bool = True,
    ) -> None:
        super().__init__(id, type, name=name, live=realtime, copy=copy)
        if isinstance(items, str | bytes) or not isinstance(items, Iterable):
            raise pt.DTypeError(
                f"the items are frames to iterate over, not {items!r:.60}: for a file, give a "
                "VideoReader or an AudioReader of polytape_media"
            )
        self._items = items
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()

    def start_capture(self) -> None:
        """Start the thread that iterates."""
        self._stopping = threading.Event()
        self._thread = thread(f"stream-{self.id}", self._pump, self._stopping)
        self._thread.start()

    def stop_capture(self) -> None:
        """End that thread. It is an error if the iterator gives no item for 10 seconds."""
        self._stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_PATIENCE)
            if self._thread.is_alive():
                raise PipelineError(f"the stream {self.id!r} still waits for its next item")

    def _pump(self, stopping: threading.Event) -> None:
        error, origin = None, None
        try:
            for item in self._items:
                due: Any = getattr(item, "time", None)
                if self.live and is_number(due):
                    origin = time.monotonic() - float(due) if origin is None else origin
                    stopping.wait(origin + float(due) - time.monotonic())
                if not stopping.is_set():
                    self.push(item)
                if stopping.is_set() or not self._sinks:
                    return
        except (Exception, SystemExit) as raised:
            error = raised
        if not stopping.is_set():
            self.end(error)
