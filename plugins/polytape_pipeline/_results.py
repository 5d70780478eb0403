"""The result of a run, and the queue and iterator that deliver results to a reader."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

import polytape as pt
from polytape_media import Frame, MediaError
from polytape_pipeline._errors import join_names, unknown_name
from polytape_pipeline._queue import LONG_WAIT
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import WAIT_SLICE, never
from polytape_pipeline._values import Value, Values, detached

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("polytape")


class Result(Mapping[str, Any]):
    """The outputs of one run, as a mapping from names to tensors.

    An output is a `Frame` if its step returned one. A CPU step's output is uploaded only when it is
    looked up. For stacked frames, `stream`, `index` and `time` are those of the first frame; for
    merged frames, those of the leading stream; and for `run_once`, None.

    Attributes:
        stream: The id of the frame's stream.
        index: The frame's number in its stream.
        time: The frame's timestamp in seconds, if it has one.
        times: The timestamps of all stacked frames.
        streams: The ids of all merged streams.
    """

    def __init__(
        self,
        values: Values,
        engine: pt.Engine,
        stream: str | None = None,
        index: int | None = None,
        times: Sequence[Time | None] = (),
        streams: Sequence[str] = (),
        *,
        stacked: bool = False,
    ) -> None:
        self._values, self._engine, self._stacked = values, engine, stacked
        self.stream, self.index, self.time = stream, index, times[0] if times else None
        self.times, self.streams = tuple(times), tuple(streams)

    def __getitem__(self, name: str) -> Any:
        return detached(self._value(name).on(self._engine))

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __repr__(self) -> str:
        found = join_names(f"{name}: {value.spec}" for name, value in self._values.items())
        origin = f" of {self.stream!r}, {self.index}" if self.stream else ""
        return f"<Result ({found}){origin}>"

    def numpy(self, name: str | None = None) -> Any:
        """Return an output on the host, read-only. A CPU step's output is not copied.

        Args:
            name: The output's name. It may be omitted for `output` or an only output.
        """
        return self._value(name).on(None)

    def write(self, writer: Any, name: str | None = None) -> None:
        """Write an output to a `VideoWriter` at the frame's timestamp, or to an `AudioWriter`.

        Pixel values are rounded and clamped to the range 0 to 255.

        An image from anamorphic video keeps its pixel aspect through built-in ops, expressions,
        merges, splits and links. Your own functions, models and shaders may change it, and so may
        mixing it with data of another aspect. The writer then needs an explicit `pixel_aspect`: 1
        after `letterbox`, or the reader's after a crop or a colour change. A `Frame` that a step
        returns with an aspect other than 1 is written with that aspect. After another step,
        `letterbox` receives a plain tensor, so pass it `pixel_aspect=reader.pixel_aspect`. Square
        pixels need none of this.

        Args:
            writer: A writer from `polytape_media`.
            name: The output's name. It may be omitted for `output` or an only output.

        Raises:
            MediaError: If the pixel aspect is unknown and the writer was not given one.
        """
        value = self._value(name)
        with self._engine.activate():
            if not hasattr(writer, "fps"):
                for samples in value.on(None) if self._stacked else [value.on(None)]:
                    writer.write(samples)
                return
            if value.pixel_aspect is None and getattr(writer, "pixel_aspect", None) is None:
                raise MediaError(
                    "this image comes from anamorphic video through a step that may have changed "
                    "its pixel aspect. Give the writer pixel_aspect: 1 after a letterbox of the "
                    "Frame, or the reader's pixel_aspect after a crop or a colour change"
                )
            data = value.copies.get(self._engine)
            images = _to_uint8(value.on(None) if data is None else data)
            pairs = zip(images, self.times, strict=True) if self._stacked else [(images, self.time)]
            for image, at in pairs:
                if value.pixel_aspect in (1, None) or isinstance(image, Frame):
                    writer.write(image, at)
                else:
                    writer.write(Frame.from_array(image, pixel_aspect=value.pixel_aspect), at)

    def _value(self, name: str | None) -> Value:
        if name is None:
            name = next(iter(self._values)) if len(self._values) == 1 else "output"
        if name not in self._values:
            raise pt.UnknownNameError(unknown_name("output", name, self._values))
        return self._values[name]


def _to_uint8(image: Any) -> Any:
    if isinstance(image, Frame) or image.dtype == np.uint8:
        return image
    engine = pt.current_engine()
    return engine.cached(_round_to_uint8, lambda: pt.jit(_round_to_uint8, tune="off"))(image)


def _round_to_uint8(image: pt.Tensor) -> pt.Tensor:
    return pt.round(pt.clip(image.astype(pt.float32), 0, 255)).astype(pt.uint8)


class ResultQueue:
    """A bounded queue of results for one reader. The pipeline blocks while it is full."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._changed = limit, threading.Condition()
        self._items: deque[Result | BaseException] = deque()
        self._wakers: list[Callable[[], object]] = []
        self._has_warned = self.is_over = self.is_attached = False

    def put(self, item: Result | BaseException, must_not_block: Callable[[], bool] = never) -> None:
        """Enqueue a result. If `must_not_block()` is true, exceed the limit instead of blocking."""
        with self._changed:
            start_time = None
            while (
                self._limit is not None and len(self._items) >= self._limit and not must_not_block()
            ):
                start_time = start_time or time.monotonic()
                self._changed.wait(WAIT_SLICE)
                if time.monotonic() - start_time >= LONG_WAIT and not self._has_warned:
                    self._has_warned = True
                    log.warning(
                        "a pipeline is blocked until its results are read or their iterator is "
                        "closed"
                    )
            if not self.is_over:
                self._items.append(item)
                self._wake()

    def lift_limit(self) -> None:
        with self._changed:
            self._limit = None
            self._changed.notify_all()

    def end(self, *, discard: bool = False) -> None:
        with self._changed:
            self.is_over, self._limit = True, None
            if discard:
                self._items.clear()
            self._wake()

    def get(self, waker: Callable[[], object] | None = None) -> Result | BaseException | None:
        """Dequeue an item, or return None at the end.

        With a `waker`, return None instead of blocking, and call it when there is news.
        """
        with self._changed:
            while not (self._items or self.is_over):
                if waker is not None:
                    self._wakers.append(waker)
                    return None
                self._changed.wait(WAIT_SLICE)
            self._changed.notify_all()
            return self._items.popleft() if self._items else None

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._wakers:
            self._wakers.pop()()


class Results:
    """A synchronous and asynchronous iterator over results, returned by `Pipeline.results`.

    It ends when the pipeline has stopped. A failed frame or stream raises its error in its place,
    and iteration can continue afterwards. It is closed by `close`, by a `with` block, or when it is
    garbage collected.
    """

    def __init__(
        self, result_queue: ResultQueue, start: Callable[[], object], *, raises: bool
    ) -> None:
        self._result_queue, self._start, self._raises = result_queue, start, raises

    def close(self) -> None:
        """Discard the unread results. The pipeline continues without waiting for this reader."""
        self._result_queue.end(discard=True)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        self._begin()
        while (item := self._result_queue.get()) is not None:
            result = self._unwrap(item)
            if result is not None:
                return result
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        import asyncio  # Slow to import.

        self._begin()
        # Yield to the event loop, or a fast pipeline would starve other tasks.
        await asyncio.sleep(0)
        while True:
            woken, was_over = asyncio.Event(), self._result_queue.is_over
            item = self._result_queue.get(_waker(asyncio.get_running_loop(), woken))
            if item is not None:
                result = self._unwrap(item)
                if result is not None:
                    return result
            elif was_over:
                raise StopAsyncIteration
            elif not self._result_queue.is_over:
                await woken.wait()

    def _begin(self) -> None:
        if not (self._result_queue.is_attached or self._result_queue.is_over):
            self._start()

    def _unwrap(self, item: Result | BaseException) -> Result | None:
        if isinstance(item, Result):
            return item
        if isinstance(item, StopIteration | StopAsyncIteration) and self._raises:
            raise RuntimeError(f"a step raised {type(item).__name__}") from item
        if self._raises:
            raise item
        return None


def _waker(loop: asyncio.AbstractEventLoop, woken: asyncio.Event) -> Callable[[], None]:
    def wake() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(woken.set)

    return wake
