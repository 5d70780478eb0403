"""The values that flow between steps, with lazily cached copies on the host and on devices."""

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
    """Immutable data with a cached copy for each engine that has needed it.

    A step that writes a key creates a new value, so no copy ever goes stale.

    Attributes:
        copies: The copies by engine, with None for the host.
        borrowed: Whether the host copy is a view of the caller's memory.
        pinned: Whether to leave the upload to the call that reads the value, so that it overlaps
            earlier kernels.
        pixel_aspect: None if a step may have changed the aspect of anamorphic video.
    """

    __slots__ = ("borrowed", "copies", "pinned", "pixel_aspect", "signature", "spec")
    spec: Spec  # For a frame, the spec of its RGB image.
    signature: Hashable  # Everything about the value that a recording depends on.

    def __init__(self, data: Data | None = None, *, borrowed: bool = False) -> None:
        self.copies: dict[pt.Engine | None, Any] = {}
        self.borrowed, self.pinned = borrowed, False
        self.pixel_aspect: Fraction | int | None = 1
        if data is not None:
            self.fill(data)

    @property
    def pending(self) -> bool:
        """Whether the tape that computes this value has yet to run."""
        return not self.copies

    def fill(self, data: Data) -> None:
        self.spec = self.signature = spec_of(data)
        if isinstance(data, Frame):
            buffers, fixed = data.tree_flatten()
            aspect = data.pixel_aspect
            if aspect != 1:  # An aspect of 1 may only be the default of a frame that a step built.
                self.pixel_aspect = aspect
            self.signature = (fixed, *[x.shape for x in buffers])
            engine = next((x.device for x in buffers if isinstance(x, pt.Tensor)), None)
        else:
            engine = data.device if isinstance(data, pt.Tensor) else None
        self.copies[engine] = map_buffers(data, _read_only) if engine is None else data

    def on(self, engine: pt.Engine | None) -> Any:
        """Return the copy on an engine, or on the host for None. Transfers go through the host."""
        if (found := self.copies.get(engine)) is None:
            if engine is None:
                found = map_buffers(next(iter(self.copies.values())), _read_only)
            else:
                found = map_buffers(self.on(None), lambda x: pt.asarray(x, device=engine))
            self.copies[engine] = found
        return found

    def operand(self, engine: pt.Engine) -> Any:
        """Return the data to pass as a tape's argument."""
        if self.pinned and engine not in self.copies:
            self.pinned = False
            return self.copies[None]
        return self.on(engine)

    def take_ownership(self, shader_engine: pt.Engine | None) -> None:
        """Copy the data out of the caller's memory, and off an engine that will be closed."""
        if self.borrowed:
            self.borrowed = False
            if None in self.copies:
                self.copies[None] = map_buffers(self.copies[None], lambda x: _read_only(x.copy()))
        if shader_engine is not None and shader_engine in self.copies:
            self.on(None)
            self.copies.pop(shader_engine, None)


Values = dict[str, Value]


def derived_aspect(
    sources: Iterable[Value | None], *, keeps_pixel_aspect: bool
) -> Fraction | int | None:
    """Return the pixel aspect of a step's results. Square pixels are assumed to stay square."""
    aspects = {x.pixel_aspect for x in sources if x is not None}
    if aspects <= {1}:
        return 1
    return aspects.pop() if keeps_pixel_aspect and len(aspects) == 1 else None


def spec_of(data: Data) -> Spec:
    if isinstance(data, Frame):
        return Spec((data.height, data.width, 3), pt.float32)
    return data.spec if isinstance(data, pt.Tensor) else Spec(data.shape, data.dtype)


def map_buffers(data: Any, function: Callable[[Any], Any]) -> Any:
    """Apply a function to an array or a tensor, or to each buffer of a frame."""
    if not isinstance(data, Frame):
        return function(data)
    buffers, fixed = data.tree_flatten()
    frame = Frame.tree_unflatten(fixed, [function(x) for x in buffers])
    frame.time = data.time
    return frame


def detached(data: Any) -> Any:
    """Detach tensors, so that in-place updates of the original and the result are independent."""
    return map_buffers(data, lambda x: x.detach() if isinstance(x, pt.Tensor) else x)


def as_tensor(data: pt.Tensor | Frame) -> pt.Tensor:
    return data.to_rgb(pt.float32) if isinstance(data, Frame) else data


def to_data(data: Any, what: str) -> Data:
    """Convert user data without copying arrays. Python numbers become 32-bit, as in a tensor."""
    if isinstance(data, pt.Tensor | Frame):
        return detached(data)
    if hasattr(data, "__cuda_array_interface__"):
        return pt.asarray(data)
    try:
        array = np.asarray(memoryview(data) if isinstance(data, bytes) else data)
    except ValueError as error:
        raise pt.DTypeError(f"{what} cannot be converted to an array: {error}") from None
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise pt.DTypeError(f"{what} must be an array, a tensor or a Frame, not {data!r:.60}")
    if type(data) in (list, tuple, float, int, complex):
        fits = array.dtype == np.int64 and np.array_equal(array, array.astype(np.int32))
        return array.astype(np.int32 if fits else _NARROWED.get(array.dtype.name, array.dtype))
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def copy_host_data(data: Data) -> Data:
    """Copy the data's host buffers."""
    return map_buffers(data, lambda x: x.copy() if isinstance(x, np.ndarray) else x)


def primary_key(names: Collection[str]) -> str | None:
    """Return the key of the main value: `output`, `input`, or else the only key."""
    if "output" in names:
        return "output"
    if "input" in names:
        return "input"
    return next(iter(names)) if len(names) == 1 else None


def is_default_key(key: str) -> bool:
    """Return whether a key is an automatic name rather than one that the user chose."""
    return key in ("input", "output") or (key.startswith("temp_") and key[5:].isdigit())


def _read_only(data: Any) -> np.ndarray:
    view = np.asarray(data).view()
    view.flags.writeable = False
    return view
