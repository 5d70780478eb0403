"""What a run gives, and the iterator over a pipeline's runs."""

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
from polytape_pipeline._errors import listed, unknown
from polytape_pipeline._queue import LONG_WAIT
from polytape_pipeline._streams import Time
from polytape_pipeline._threads import NAP, never
from polytape_pipeline._values import Value, Values, detached

if TYPE_CHECKING:
    import asyncio

log = logging.getLogger("polytape")


class Result(Mapping[str, Any]):
    """Tensors by name, or frames where a step gave those. Each moves only when it is asked for.

    `stream`, `index` and `time` are the frame's, and None for `run_once`. Of stacked frames they
    are the first one's, and `times` has them all. Of merged ones they are the leader's, and
    `streams` names all that took part.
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
        found = listed(f"{name}: {value.spec}" for name, value in self._values.items())
        return f"<Result ({found}){f' of {self.stream!r}, {self.index}' * bool(self.stream)}>"

    def numpy(self, name: str | None = None) -> Any:
        """An output, or the only one, on the host and read-only. A CPU step's is not copied."""
        return self._value(name).on(None)

    def write(self, writer: Any, name: str | None = None) -> None:
        """Give an output to a `VideoWriter` at the frame's time, or to an `AudioWriter`.

        An image's numbers are from 0 to 255, and are rounded and clamped to that. An image from
        anamorphic video needs the writer's `pixel_aspect` if a step may have changed that.
        """
        value = self._value(name)
        with self._engine.activate():
            if not hasattr(writer, "fps"):
                for samples in value.on(None) if self._stacked else [value.on(None)]:
                    writer.write(samples)
                return
            if value.pixel_aspect is None and getattr(writer, "pixel_aspect", None) is None:
                raise MediaError(
                    "this image comes from video whose pixels are not square, by a step that may "
                    "have changed their shape. Give the writer pixel_aspect: 1 after a letterbox "
                    "of the Frame, or the reader's pixel_aspect after a crop or a change of colours"
                )
            data = value.copies.get(self._engine)
            images = _as_bytes(value.on(None) if data is None else data)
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
            raise pt.UnknownNameError(unknown("output", name, self._values))
        return self._values[name]


def _as_bytes(image: Any) -> Any:
    if isinstance(image, Frame) or image.dtype == np.uint8:
        return image
    engine = pt.current_engine()
    return engine.cached(_rounded, lambda: pt.jit(_rounded, tune="off"))(image)


def _rounded(image: pt.Tensor) -> pt.Tensor:
    return pt.round(pt.clip(image.astype(pt.float32), 0, 255)).astype(pt.uint8)


class Outbox:
    """Results on their way to one reader. The pipeline waits while `limit` of them are unread."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._changed = limit, threading.Condition()
        self._items: deque[Result | BaseException] = deque()
        self._wakers: list[Callable[[], object]] = []
        self._has_warned = self.is_over = self.is_attached = False

    def put(self, item: Result | BaseException, must_hurry: Callable[[], bool] = never) -> None:
        """A pipeline that `must_hurry` exceeds the limit instead of waiting for the reader."""
        with self._changed:
            began = None
            while self._limit is not None and len(self._items) >= self._limit and not must_hurry():
                began = began or time.monotonic()
                self._changed.wait(NAP)
                if time.monotonic() - began >= LONG_WAIT and not self._has_warned:
                    self._has_warned = True
                    log.warning("a pipeline waits until its results are read, or closed")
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
        """None at the end, or in place of waiting if there is a `waker` to call later."""
        with self._changed:
            while not (self._items or self.is_over):
                if waker is not None:
                    self._wakers.append(waker)
                    return None
                self._changed.wait(NAP)
            self._changed.notify_all()
            return self._items.popleft() if self._items else None

    def _wake(self) -> None:
        self._changed.notify_all()
        while self._wakers:
            self._wakers.pop()()


class Results:
    """An iterator, plain or async, that ends when the pipeline has stopped.

    A frame or a stream that failed raises its error in its place, and the iterator can go on
    after that. It lets the pipeline go when it is closed, or when nothing refers to it.
    """

    def __init__(self, outbox: Outbox, start: Callable[[], object], *, raises: bool) -> None:
        self._outbox, self._start, self._raises = outbox, start, raises

    def close(self) -> None:
        """Drop the unread results. The pipeline goes on, and waits for this reader no more."""
        self._outbox.end(discard=True)

    __del__ = close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Result:
        self._begin()
        while (item := self._outbox.get()) is not None:
            if (result := self._unwrapped(item)) is not None:
                return result
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Result:
        import asyncio  # Slow to import.

        self._begin()
        await asyncio.sleep(0)  # Else a fast pipeline would keep other tasks from running.
        while True:
            woken, was_over = asyncio.Event(), self._outbox.is_over
            item = self._outbox.get(_waker(asyncio.get_running_loop(), woken))
            if item is not None:
                if (result := self._unwrapped(item)) is not None:
                    return result
            elif was_over:
                raise StopAsyncIteration
            elif not self._outbox.is_over:
                await woken.wait()

    def _begin(self) -> None:
        if not (self._outbox.is_attached or self._outbox.is_over):
            self._start()

    def _unwrapped(self, item: Result | BaseException) -> Result | None:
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
