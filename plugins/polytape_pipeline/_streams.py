"""Streams, which are the sources of a pipeline's frames."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

import polytape as pt
from polytape_pipeline._errors import PipelineError, check_choice, check_name, is_number, to_python
from polytape_pipeline._threads import thread
from polytape_pipeline._values import Data, to_data

TYPES = ("audio", "video", "screen")
Time = Fraction | float
_STOP_TIMEOUT = 10  # Seconds that a stop waits for an iterator's next item.


class Sink(Protocol):
    """The interface of a running pipeline that a stream pushes to."""

    def put(self, stream: MediaStream, data: Mapping[str, Data], time: Time | None) -> bool: ...

    def end(self, stream: MediaStream, error: BaseException | None) -> None: ...


class MediaStream:
    """A source of frames that you supply by calling `push`.

    A subclass opens its device in `start_capture` and closes it in `stop_capture`. One stream can
    feed several pipelines, each from the moment it starts.

    Args:
        id: The stream's id, which must be unique in its pipeline.
        type: `"audio"`, `"video"` or `"screen"`. Only an audio stream converts host integers to
            float32: 8-bit and 16-bit samples are scaled to the range -1 to 1, and wider ones keep
            their values.
        name: A display name, by default the id.
        live: Whether the queue may drop frames. Otherwise `push` blocks under every strategy.
        copy: Copy host data, so that a capture buffer can be reused at once. Otherwise the data
            must stay unchanged until its result has arrived and been used. Memory from
            `Engine.pinned` with `copy=False` is the fastest.

    Example:
        >>> from polytape_pipeline import MediaStream, Pipeline
        >>> with Pipeline("demo") as pipeline:
        ...     microphone = pipeline.add_stream(MediaStream("microphone", "audio"))
        ...     results = pipeline.results()
        ...     pipeline.start().running and microphone.push(np.int16([16384]))
        ...     next(results).numpy().tolist()
        True
        [0.5]
    """

    _starts_immediately = False  # Whether it produces frames by itself as soon as it starts.

    def __init__(
        self,
        id: str,
        type: str = "video",
        *,
        name: str | None = None,
        live: bool = True,
        copy: bool = True,
    ) -> None:
        self.id, self.type = (
            check_name(id, "a stream's id"),
            check_choice(type, TYPES, "a stream's type"),
        )
        self.name, self.live, self._copies = id if name is None else name, live, copy
        self._sinks: tuple[Sink, ...] = ()
        self._lock = threading.Lock()
        self._has_started = self._has_ended = self._is_capturing = False

    @property
    def active(self) -> bool:
        """Whether a running pipeline is accepting this stream's frames."""
        return bool(self._sinks) and not self._has_ended

    def start_capture(self) -> None:
        """Open the source when the first of its pipelines starts. This should return quickly."""

    def stop_capture(self) -> None:
        """Close the source when the last of its pipelines stops, including at end of stream."""

    def push(self, data: Any, time: Time | None = None) -> bool:
        """Send a frame to the stream's pipelines, from any thread.

        Args:
            data: A tensor, a `Frame`, an `Audio` chunk, host data, or a dict of these by input
                name. Host data is a number, a list, or an array with any strides and byte order.
            time: The timestamp in seconds. It defaults to the data's own or, for a live stream, to
                the time since the pipeline started.

        Returns:
            False if the frame was dropped or the pipeline has stopped.
        """
        if not self._has_started:
            raise PipelineError(f"the stream {self.id!r} has not started: start its pipeline first")
        if self._has_ended:
            raise PipelineError(f"the stream {self.id!r} has ended")
        value = data if isinstance(data, Mapping) else {"input": data}
        if time is None:
            times = (getattr(x, "time", None) for x in value.values())
            time = next(filter(is_number, times), None)
        else:
            time = to_python(time)
            if not is_number(time) or time != time:  # The second test rejects NaN.
                raise pt.DTypeError(f"a frame's time must be a number of seconds, not {time!r:.60}")
        found = {check_name(name, "an input's name"): self._convert(x) for name, x in value.items()}
        taken = [sink.put(self, found, time) for sink in self._sinks]
        return bool(taken) and all(taken)

    def end(self, error: BaseException | None = None) -> None:
        """Signal the end of the stream. Queued frames are still processed.

        Args:
            error: The reason for a failure, which the results raise after the queued frames.
        """
        if not self._has_started:
            raise PipelineError(f"the stream {self.id!r} has not started: start its pipeline first")
        if not self._has_ended:
            self._has_ended = True
            for sink in self._sinks:
                sink.end(self, error)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}: {self.type}>"

    def _convert(self, value: Any) -> Data:
        is_audio = type(value).__name__ == "Audio"  # Importing the class would require PyAV.
        if self.type == "audio" and isinstance(value, bytes | bytearray):
            raise pt.DTypeError("raw bytes have no sample format: convert them with np.frombuffer")
        data = to_data(value.samples if is_audio else value, "a frame")
        if self.type == "audio" and isinstance(data, np.ndarray) and data.dtype.kind in "iu":
            return _pcm_to_float(data)
        return data

    def _attach(self, sink: Sink) -> None:
        with self._lock:
            if self._is_capturing and self._starts_immediately and not self.live:
                raise PipelineError(
                    f"the stream {self.id!r} is already being read by another pipeline, so this "
                    "one would miss its first frames: give each its own stream, or link the two"
                )
            is_first, self._sinks = not self._is_capturing, (*self._sinks, sink)
            if is_first:
                self._has_started, self._has_ended, self._is_capturing = True, False, True
        if not is_first:
            if self._has_ended:
                sink.end(self, None)
            return
        try:
            self.start_capture()
        except BaseException:
            self._sinks, self._is_capturing = (), False
            raise

    def _detach(self, sink: Sink) -> None:
        with self._lock:
            self._sinks = tuple(other for other in self._sinks if other is not sink)

    def _stop_if_unused(self) -> None:
        with self._lock:
            is_last = self._is_capturing and not self._sinks
            self._is_capturing = self._is_capturing and not is_last
        if is_last:
            self.stop_capture()


def _pcm_to_float(data: np.ndarray) -> np.ndarray:
    """Convert PCM to float32. Only 8-bit and 16-bit samples are scaled to the range -1 to 1."""
    if data.itemsize > 2:
        return data.astype(np.float32)
    half = np.float32(1 << 8 * data.itemsize - 1)
    offset = half if data.dtype.kind == "u" else np.float32(0)
    return (data.astype(np.float32) - offset) / half


class IterableStream(MediaStream):
    """A stream that pushes each item of an iterable from its own thread, and then ends.

    Args:
        id: The stream's id.
        items: The frames, such as a `VideoReader` or an `AudioReader`.
        type: `"audio"`, `"video"` or `"screen"`, as for `MediaStream`.
        name: A display name, by default the id.
        realtime: Make the stream live, and pace each item by its `time`. Only a real-time stream
            can feed several pipelines.
        copy: Whether to copy host data, as for `MediaStream`.
    """

    _starts_immediately = True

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
                f"items must be an iterable of frames, not {items!r:.60}: for a file, pass a "
                "VideoReader or an AudioReader from polytape_media"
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
        """Stop the thread. Raise PipelineError if the iterator blocks for 10 more seconds."""
        self._stopping.set()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(_STOP_TIMEOUT)
            if self._thread.is_alive():
                raise PipelineError(f"the stream {self.id!r} is still waiting for its next item")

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
        except (Exception, SystemExit) as exception:
            error = exception
        if not stopping.is_set():
            self.end(error)
