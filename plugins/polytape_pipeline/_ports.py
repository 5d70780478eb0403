"""What a stage takes and gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape.op import Spec
from polytape_pipeline._errors import PortError, count, name_of, plain

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    """A port that is checked before its stage runs. A frame counts as float32 of (H, W, 3).

    A None in `shape` is any size. `check` gets an object with `shape` and `dtype`, and returns
    whether that is right. With `asset`, the port is that asset as a tensor of `dtype` and `shape`.
    """

    name: str = "input"
    shape: Sequence[int | None] | None = None
    dtype: Any = None
    _: KW_ONLY
    min_dimensions: int | None = None
    max_dimensions: int | None = None
    required: bool = True
    check: Callable[[Spec], object] | None = None
    asset: str | None = None

    def __post_init__(self) -> None:
        name_of(self.name, "a port's name")
        if self.shape is not None:
            object.__setattr__(self, "shape", sizes(self.shape, self.name, open=True))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", dtype_of(self.dtype))
        least = count(self.min_dimensions or 0, "min_dimensions", 0)
        if self.max_dimensions is not None:
            count(self.max_dimensions, "max_dimensions", least)

    @classmethod
    def audio(cls, name: str = "input", channels: int | None = None, **options: Any) -> Input:
        """(samples) or (channels, samples)."""

        def has_channels(spec: Spec) -> bool:
            return channels in (None, (1, *spec.shape)[-2])

        has_channels.__name__ = f"channels={channels}"
        return cls(name, min_dimensions=1, max_dimensions=2, check=has_channels, **options)

    @classmethod
    def video(cls, name: str = "input", channels: int | None = None, **options: Any) -> Input:
        """(H, W, C) or (B, H, W, C)."""

        def has_channels(spec: Spec) -> bool:
            return channels in (None, spec.shape[-1])

        has_channels.__name__ = f"channels={channels}"
        return cls(name, min_dimensions=3, max_dimensions=4, check=has_channels, **options)

    def _admit(self, spec: Spec) -> None:
        if wanted := self._wants(spec):
            raise PortError(f"the input {self.name!r} takes {wanted}, and got {spec}")

    def _wants(self, spec: Spec) -> str | None:
        rank = len(spec.shape)
        if self.shape is not None and (
            rank != len(self.shape)
            or any(size not in (None, found) for size, found in zip(self.shape, spec.shape))  # noqa: B905
        ):
            return f"the shape {self.shape}"
        if self.dtype is not None and spec.dtype != self.dtype:
            return str(self.dtype)
        if rank < (self.min_dimensions or 0):
            return f"at least {self.min_dimensions} dimensions"
        if self.max_dimensions is not None and rank > self.max_dimensions:
            return f"at most {self.max_dimensions} dimensions"
        if self.check is not None and not self.check(spec):
            return f"what passes its check ({getattr(self.check, '__name__', self.check)})"
        return None


class ShapeRule(NamedTuple):
    """A shape from those of a shader's inputs by key, and from the `parameters` that it names."""

    compute: Callable[[Mapping[str, Shape], Mapping[str, Any]], Sequence[int]]
    parameters: Callable[[Collection[str]], Collection[str]]


@dataclass(frozen=True)
class Output:
    """A value that a stage gives.

    `shape` sizes a shader's output of this name. If it is a tuple, the number of elements is also
    checked. A function gets the shapes of the shader's inputs by key, and the parameters that it
    names. With `history`, the port gives so many of its last values, the newest last.
    """

    name: str = "output"
    shape: Sequence[int] | Callable[..., Sequence[int]] | None = None
    _: KW_ONLY
    history: int | None = None

    def __post_init__(self) -> None:
        name_of(self.name, "a port's name")
        if not (self.shape is None or callable(self.shape) or isinstance(self.shape, ShapeRule)):
            object.__setattr__(self, "shape", sizes(self.shape, self.name))
        if self.history is not None:
            count(self.history, "history")

    @property
    def _is_fixed(self) -> bool:
        return type(self.shape) is tuple

    def _admit(self, spec: Spec) -> None:
        if spec.size != (size := math.prod(self.shape)):  # type: ignore[arg-type]
            raise PortError(
                f"the output {self.name!r} has the shape {self.shape}, of {size} elements, "
                f"and got {spec}"
            )


def sizes(given: Any, name: str, *, open: bool = False) -> Any:
    given = given if isinstance(given := plain(given), Sequence) else [given]
    return tuple(x if open and x is None else count(x, f"a size of {name!r}", 0) for x in given)


def dtype_of(given: Any) -> np.dtype:
    try:
        return np.dtype(pt.bfloat16 if given == "bfloat16" else given)
    except (TypeError, ValueError):
        raise pt.DTypeError(f"{given!r:.60} is no dtype") from None
