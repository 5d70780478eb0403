"""What flows between steps: data with a copy on each side that has needed it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np

import polytape as pt
from polytape.op import Spec
from polytape_media import Frame

Data = np.ndarray | pt.Tensor | Frame
_NARROWED = {"float64": np.float32, "complex128": np.complex64}


class Value:
    """It is never written, so no copy goes stale: a step that writes a key makes a new value.

    One that a tape has yet to give is `pending`. One that is `borrowed` is over the caller's
    memory. One that is `pinned` is best uploaded by the call that reads it, beside earlier kernels.
    `pixel_aspect` is None if it comes from anamorphic video by a step that may have changed that.
    """

    __slots__ = ("borrowed", "copies", "kind", "pinned", "pixel_aspect", "spec")
    spec: Spec  # A frame has that of its RGB.
    kind: Hashable  # All that a recording depends on.

    def __init__(self, data: Data | None = None, *, borrowed: bool = False) -> None:
        self.copies: dict[pt.Engine | None, Any] = {}
        self.borrowed, self.pinned = borrowed, False
        self.pixel_aspect: Fraction | int | None = 1
        if data is not None:
            self.fill(data)

    @property
    def pending(self) -> bool:
        return not self.copies

    def fill(self, data: Data) -> None:
        self.spec = self.kind = spec_of(data)
        if isinstance(data, Frame):
            buffers, fixed = data.tree_flatten()
            if (aspect := data.pixel_aspect) != 1:  # A step's new frame has 1 merely by default.
                self.pixel_aspect = aspect
            self.kind = (fixed, *[x.shape for x in buffers])
            engine = next((x.device for x in buffers if isinstance(x, pt.Tensor)), None)
        else:
            engine = data.device if isinstance(data, pt.Tensor) else None
        self.copies[engine] = mapped(data, _read_only) if engine is None else data

    def on(self, engine: pt.Engine | None) -> Any:
        """The copy on an engine or, for None, on the host. Between engines it goes by the host."""
        if (found := self.copies.get(engine)) is None:
            if engine is None:
                found = mapped(next(iter(self.copies.values())), _read_only)
            else:
                found = mapped(self.on(None), lambda x: pt.asarray(x, device=engine))
            self.copies[engine] = found
        return found

    def operand(self, engine: pt.Engine) -> Any:
        """As the argument of a tape."""
        if self.pinned and engine not in self.copies:
            self.pinned = False
            return self.copies[None]
        return self.on(engine)

    def outlast(self, helper: pt.Engine | None) -> None:
        """Stop depending on the caller's memory, and on an engine that the pipeline will close."""
        if self.borrowed:
            self.borrowed = False
            if None in self.copies:
                self.copies[None] = mapped(self.copies[None], lambda x: _read_only(x.copy()))
        if helper is not None and helper in self.copies:
            self.on(None)
            self.copies.pop(helper, None)


Values = dict[str, Value]


def derived_aspect(sources: Iterable[Value | None], *, keeps_pixels: bool) -> Fraction | int | None:
    """The pixel aspect of a step's results. Square pixels are taken to stay square."""
    aspects = {x.pixel_aspect for x in sources if x is not None}
    if aspects <= {1}:
        return 1
    return aspects.pop() if keeps_pixels and len(aspects) == 1 else None


def spec_of(data: Data) -> Spec:
    if isinstance(data, Frame):
        return Spec((data.height, data.width, 3), pt.float32)
    return data.spec if isinstance(data, pt.Tensor) else Spec(data.shape, data.dtype)


def mapped(data: Any, function: Callable[[Any], Any]) -> Any:
    """The function of an array or a tensor, or of each of a frame's buffers."""
    if not isinstance(data, Frame):
        return function(data)
    buffers, fixed = data.tree_flatten()
    frame = Frame.tree_unflatten(fixed, [function(x) for x in buffers])
    frame.time = data.time
    return frame


def detached(data: Any) -> Any:
    """A later write through the one does not show in the other."""
    return mapped(data, lambda x: x.detach() if isinstance(x, pt.Tensor) else x)


def as_tensor(data: pt.Tensor | Frame) -> pt.Tensor:
    return data.to_rgb(pt.float32) if isinstance(data, Frame) else data


def admitted(given: Any, what: str) -> Data:
    """Nothing is copied that is an array already. Python's numbers get 32 bits, as in a tensor."""
    if isinstance(given, pt.Tensor | Frame):
        return detached(given)
    if hasattr(given, "__cuda_array_interface__"):
        return pt.asarray(given)
    try:
        array = np.asarray(memoryview(given) if isinstance(given, bytes) else given)
    except ValueError as error:
        raise pt.DTypeError(f"{what} is no array: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise pt.DTypeError(f"{what} is an array, a tensor or a Frame, not {given!r:.60}")
    if type(given) in (list, tuple, float, int, complex):
        fits = array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32))
        return array.astype(np.int32 if fits else _NARROWED.get(array.dtype.name, array.dtype))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def copied(data: Data) -> Data:
    """With host memory of its own."""
    return mapped(data, lambda x: x.copy() if isinstance(x, np.ndarray) else x)


def primary(names: Collection[str]) -> str | None:
    """The name of the one value that stands for all: `output`, `input`, or else an only one."""
    if "output" in names:
        return "output"
    if "input" in names:
        return "input"
    return next(iter(names)) if len(names) == 1 else None


def is_default_key(key: str) -> bool:
    """Whether it is what a value is called when nobody has named it."""
    return key in ("input", "output") or (key.startswith("temp_") and key[5:].isdigit())


def _read_only(data: Any) -> np.ndarray:
    view = np.asarray(data).view()
    view.flags.writeable = False
    return view
