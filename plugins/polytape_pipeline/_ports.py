"""The input and output ports of a stage."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from polytape.op import Spec
from polytape_pipeline._errors import PortError, check_count, check_name, to_python

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    """An input port, whose value is checked before its stage runs.

    A stage without ports takes the previous stage's result as `input`. Otherwise:

    - The port `input` gets the previous stage's result, which is its `output` or its only value. If
      the stage also takes that result by name, `input` gets the run's input instead.
    - Any other port gets the run's input or an earlier stage's output of the same name.
    - If there is no such value, a stage's only port accepts an unnamed one: the `input` or `output`
      before it.

    A value never goes to a port of another name, and nothing is guessed among several values. If an
    optional input is missing, a run input that no stage reads is reported as a misspelling. A
    missing or mismatched value raises `PortError`. A video frame counts as float32 of shape (H, W,
    3).

    Attributes:
        name: The port's name.
        shape: The required shape, in which None matches any size.
        dtype: The required dtype.
        min_dimensions: The smallest allowed rank.
        max_dimensions: The largest allowed rank.
        required: Whether the value must be present. Functions get None for a missing one.
        check: A predicate, called with an object that has the value's `shape` and `dtype`.
        asset: Feed the port from this asset, as a tensor. Flat data is reshaped to `shape`, an
            array must already have that shape, and an integer `dtype` must hold the values.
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
        check_name(self.name, "a port's name")
        if self.shape is not None:
            object.__setattr__(self, "shape", check_shape(self.shape, self.name, allow_none=True))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", check_dtype(self.dtype))
        least = check_count(self.min_dimensions or 0, "min_dimensions", 0)
        if self.max_dimensions is not None:
            check_count(self.max_dimensions, "max_dimensions", least)

    @classmethod
    def audio(cls, name: str = "input", channels: int | None = None, **options: Any) -> Input:
        """Return a port for audio of shape (samples,) or (channels, samples)."""

        def has_channels(spec: Spec) -> bool:
            return channels in (None, (1, *spec.shape)[-2])

        has_channels.__name__ = f"channels={channels}"
        return cls(name, min_dimensions=1, max_dimensions=2, check=has_channels, **options)

    @classmethod
    def video(cls, name: str = "input", channels: int | None = None, **options: Any) -> Input:
        """Return a port for images of shape (H, W, C) or (B, H, W, C)."""

        def has_channels(spec: Spec) -> bool:
            return channels in (None, spec.shape[-1])

        has_channels.__name__ = f"channels={channels}"
        return cls(name, min_dimensions=3, max_dimensions=4, check=has_channels, **options)

    def _check_spec(self, spec: Spec) -> None:
        expected = self._unmet_requirement(spec)
        if expected:
            raise PortError(f"the input {self.name!r} takes {expected}, but got {spec}")

    def _unmet_requirement(self, spec: Spec) -> str | None:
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
            return f"a value that passes its check ({getattr(self.check, '__name__', self.check)})"
        return None


class ShapeRule(NamedTuple):
    """Computes a shape from a shader's input shapes and the stage's parameters.

    `parameters` selects, from the declared names, those that `compute` reads.
    """

    compute: Callable[[Mapping[str, Shape], Mapping[str, Any]], Sequence[int]]
    parameters: Callable[[Collection[str]], Collection[str]]


@dataclass(frozen=True)
class Output:
    """An output port of a stage.

    A stage without output ports returns its last step's result as `output`.

    Attributes:
        name: The key that the port returns. A stage's only port takes the last result, unless the
            port and the result have different explicit names.
        shape: The shape of a shader's output with this key. A tuple is also checked against the
            value's element count. A function receives the shader's input shapes by key, and the
            parameters in its signature.
        history: Return a sliding window of this many values, stacked along a new first axis with
            the newest last. It starts as zeros, and each stream has its own.

    Example:
        >>> from polytape_pipeline import Pipeline, StageBuilder
        >>> with Pipeline("demo", [StageBuilder("s").output(history=3).build()]) as pipeline:
        ...     [pipeline.run_once(x).numpy().tolist() for x in (1, 2)]
        [[0, 0, 1], [0, 1, 2]]
    """

    name: str = "output"
    shape: Sequence[int] | Callable[..., Sequence[int]] | None = None
    _: KW_ONLY
    history: int | None = None

    def __post_init__(self) -> None:
        check_name(self.name, "a port's name")
        if not (self.shape is None or callable(self.shape) or isinstance(self.shape, ShapeRule)):
            object.__setattr__(self, "shape", check_shape(self.shape, self.name))
        if self.history is not None:
            check_count(self.history, "history")

    @property
    def _is_fixed(self) -> bool:
        return type(self.shape) is tuple

    def _check_spec(self, spec: Spec) -> None:
        size = math.prod(self.shape)  # type: ignore[arg-type]
        if spec.size != size:
            raise PortError(
                f"the output {self.name!r} has the shape {self.shape} of {size} elements, "
                f"but got {spec}"
            )


def check_shape(value: Any, name: str, *, allow_none: bool = False) -> Any:
    """Check a shape and return it as a tuple. With `allow_none`, a size may be None."""
    value = to_python(value)
    if not isinstance(value, Sequence):
        value = [value]
    return tuple(
        x if allow_none and x is None else check_count(x, f"a size of {name!r}", 0) for x in value
    )


def check_dtype(value: Any) -> np.dtype:
    try:
        return np.dtype(pt.bfloat16 if value == "bfloat16" else value)
    except (TypeError, ValueError):
        raise pt.DTypeError(f"{value!r:.60} is not a dtype") from None
