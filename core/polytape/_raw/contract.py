"""What a backend tells the core about a kernel in its own language."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import isfinite
from typing import Any, Literal, NamedTuple, Protocol

from polytape._base.dtypes import DType, Spec, kind, real_dtype, uint8, uint32
from polytape._base.errors import ArgumentError, CompileError, DTypeError, ShapeError

Triple = tuple[int, int, int]


@dataclass(frozen=True)
class Code:
    """A user's source, and how to build it. Make one with `checked`."""

    source: str
    entry: str | None
    threads: Triple | None
    constants: tuple[tuple[str, bool | int | float], ...]

    @staticmethod
    def checked(
        source: str,
        entry: str | None,
        threads: int | Sequence[int] | None,
        constants: Mapping[str, Any] | None,
    ) -> Code:
        """The code for a user's arguments, or an error that names the wrong one."""
        if not isinstance(source, str):
            raise DTypeError(f"the source is a string, not {type(source).__name__}: read it first")
        if "\0" in source:
            raise CompileError(
                "the source has a zero character: was it read as the right encoding?"
            )
        values = {n: x.item() if hasattr(x, "item") else x for n, x in (constants or {}).items()}
        for name, value in values.items():
            if not (
                str(name).isidentifier() and isinstance(value, int | float) and isfinite(value)
            ):
                raise ArgumentError(
                    f"constants are names and finite numbers, not {name!r}: {value!r}"
                )
        sizes = None if threads is None else triple(threads, "threads", least=1)
        return Code(source.removeprefix("\ufeff"), entry, sizes, tuple(values.items()))

    @property
    def macros(self) -> list[tuple[str, str]]:
        """The constants as C writes them. A float is a float32."""
        return [(n, f"{x!r}f" if isinstance(x, float) else f"{x:d}") for n, x in self.constants]

    def choose(self, entries: Sequence[str]) -> str:
        """The entry point, among those that the source has."""
        if not entries:
            raise CompileError("the source has no compute entry point")
        entry = self.entry or (entries[0] if len(entries) == 1 else "main")
        if entry not in entries:
            raise ArgumentError(
                f"the source has no entry point {entry!r}: give entry= one of {', '.join(entries)}"
            )
        return entry

    def refusal(self, log: str, line: int | None = None) -> CompileError:
        """The error for a compiler's message, with the user's line, which counts from 1."""
        lines = self.source.split("\n")
        if line is None or not 1 <= line <= len(lines):
            return CompileError(f"the shader does not compile:\n{log.strip()}")
        return CompileError(
            f"the shader does not compile, at line {line}: {lines[line - 1].strip()}\n{log.strip()}"
        )


@dataclass(frozen=True)
class Parameter:
    """A variable or an argument that is bound.

    A `buffer` takes a tensor of `least` bytes or more. Where that is known, the source declares its
    elements with numbers of these `dtypes` and `unit` bytes, as structs, or as three numbers
    `padded` to four. `convert` is given anything else. It gives
    bytes or an array for a buffer, bytes for a `value`, and a `Resource` for a `resource`.
    """

    name: str
    slot: tuple[int, int]  # The group, and the binding or position.
    kind: Literal["buffer", "value", "resource"]
    convert: Callable[[Any], Any]
    writable: bool = False
    dtypes: tuple[DType, ...] = ()
    unit: int = 1
    least: int = 1
    is_struct: bool = False
    padded: bool = False
    used: bool = True

    def check(self, spec: Spec, most: int, *, typed: bool = True) -> None:
        """Raise unless such a tensor can be bound here. Bytes that were packed are not `typed`."""
        if typed and not self._takes(spec.dtype):
            raise DTypeError(
                f"{self.name!r} is declared with {' and '.join(map(str, self.dtypes))}, and got "
                f"{spec}: convert with astype"
            )
        if typed and self.padded and len(spec.shape) > 1 and spec.shape[-1] == 3:
            raise ShapeError(
                f"the vectors of {self.name!r} take the room of four numbers: pad {spec}"
            )
        if spec.nbytes + -spec.nbytes % 4 < self.least:  # Memory comes in whole words.
            raise ShapeError(
                f"{self.name!r} needs at least {self.least} bytes, and {spec} has {spec.nbytes}"
            )
        if spec.nbytes > most:
            raise ShapeError(
                f"{self.name!r} got {spec}, of {spec.nbytes} bytes, and a binding holds {most}"
            )

    def _takes(self, dtype: DType) -> bool:
        """Bytes can hold anything, and unsigned words any dtype that is packed into them."""
        dtype, integers = real_dtype(dtype), [x for x in self.dtypes if kind(x) in "ui"]
        if not self.dtypes or dtype in self.dtypes or (self.is_struct and dtype == uint8):
            return True
        if any(x.itemsize == dtype.itemsize for x in integers) and kind(dtype) in "ui":
            return True
        (declared, *_), is_word = self.dtypes, self.dtypes == (uint32,) and not self.is_struct
        return declared.itemsize == 1 or (is_word and dtype.itemsize <= self.unit)


class Span(NamedTuple):
    """The first `size` bytes of one of a launch's windows."""

    window: int
    size: int


class Compiled(Protocol):
    """What a device's `compile_shader(code, cache)` gives. `grid` is the most workgroups."""

    parameters: list[Parameter]
    threads: Triple | None
    grid: Triple

    def call(self, arguments: Mapping[str, Any], grid: Triple) -> Any:
        """The kernel for a `Launch`, given a span, bytes or a resource for each used parameter."""


def triple(given: int | Sequence[int], what: str, *, least: int = 0) -> Triple:
    try:
        sizes = [operator.index(n) for n in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise DTypeError(f"{what} must be integers, not {given!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < least:
        raise ArgumentError(f"{what} must be one to three integers from {least} on, not {given!r}")
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def checked_grid(given: int | Sequence[int], limits: Triple) -> Triple:
    grid = triple(given, "the workgroups")
    for axis, count, limit in zip("xyz", grid, limits, strict=True):
        if count > limit:
            raise ArgumentError(
                f"{count} workgroups in {axis} are beyond the device's limit of {limit}: "
                "spread them over more axes, or give each more to do"
            )
    return grid
