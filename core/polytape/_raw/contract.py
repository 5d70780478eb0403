"""The interface through which a backend describes a user's shader to the core."""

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
    """A user's shader source and its build options. Create one with `checked`.

    Attributes:
        source: The source text.
        entry: The entry point's name, if the user gave one.
        threads: The workgroup size, if the user gave one.
        constants: Pairs of a name and a value, for WGSL overrides or C macros.
    """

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
        """Validate the arguments of `Shader`, and raise an error that names any invalid one."""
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
        sizes = None if threads is None else triple(threads, "threads", minimum=1)
        return Code(source.removeprefix("\ufeff"), entry, sizes, tuple(values.items()))

    @property
    def macros(self) -> list[tuple[str, str]]:
        """The constants as C macro definitions. Floats are written as float32 literals."""
        return [(n, f"{x!r}f" if isinstance(x, float) else f"{x:d}") for n, x in self.constants]

    def choose(self, entries: Sequence[str]) -> str:
        """Select among the source's entry points: the requested one, the only one, or `main`."""
        if not entries:
            raise CompileError("the source has no compute entry point")
        entry = self.entry or (entries[0] if len(entries) == 1 else "main")
        if entry not in entries:
            raise ArgumentError(
                f"the source has no entry point {entry!r}: give entry= one of {', '.join(entries)}"
            )
        return entry

    def refusal(self, log: str, line: int | None = None) -> CompileError:
        """Return a CompileError for a compiler log, quoting source line `line` (counted from 1)."""
        lines = self.source.split("\n")
        if line is None or not 1 <= line <= len(lines):
            return CompileError(f"the shader does not compile:\n{log.strip()}")
        return CompileError(
            f"the shader does not compile, at line {line}: {lines[line - 1].strip()}\n{log.strip()}"
        )


@dataclass(frozen=True)
class Parameter:
    """A shader variable or kernel argument that can be bound.

    Attributes:
        name: Its name in the source.
        slot: The group and the binding in WGSL, or 0 and the argument's position in C.
        kind: A `"buffer"` takes a tensor, a `"value"` takes host data, and a `"resource"` takes a
            texture or a sampler.
        convert: Converts a bound value that is not a tensor. It returns bytes or an array for a
            buffer, bytes for a value, and a `Resource` for a resource.
        writable: Whether the shader may write it.
        dtypes: The scalar types that a buffer's elements are declared with. Empty if unknown.
        unit: The size of one element in bytes.
        least: The minimum size of a buffer in bytes.
        is_struct: Whether the elements are structs.
        padded: Whether the elements are vectors of three numbers that take the space of four.
        used: Whether the entry point uses it.
    """

    name: str
    slot: tuple[int, int]
    kind: Literal["buffer", "value", "resource"]
    convert: Callable[[Any], Any]
    writable: bool = False
    dtypes: tuple[DType, ...] = ()
    unit: int = 1
    least: int = 1
    is_struct: bool = False
    padded: bool = False
    used: bool = True

    def check(self, spec: Spec, max_bytes: int, *, typed: bool = True) -> None:
        """Raise unless a tensor of this type can be bound. Pass `typed=False` for packed bytes."""
        if typed and not self._accepts(spec.dtype):
            raise DTypeError(
                f"{self.name!r} is declared with {' and '.join(map(str, self.dtypes))}, and got "
                f"{spec}: convert with astype"
            )
        if typed and self.padded and len(spec.shape) > 1 and spec.shape[-1] == 3:
            raise ShapeError(
                f"the vectors of {self.name!r} take the room of four numbers: pad {spec}"
            )
        if spec.nbytes + -spec.nbytes % 4 < self.least:  # Sizes round up to whole words.
            raise ShapeError(
                f"{self.name!r} needs at least {self.least} bytes, and {spec} has {spec.nbytes}"
            )
        if spec.nbytes > max_bytes:
            raise ShapeError(
                f"{self.name!r} got {spec}, of {spec.nbytes} bytes, and a binding holds {max_bytes}"
            )

    def _accepts(self, dtype: DType) -> bool:
        """Bytes can hold any dtype, and unsigned words any dtype that can be packed into them."""
        dtype, integers = real_dtype(dtype), [x for x in self.dtypes if kind(x) in "ui"]
        if not self.dtypes or dtype in self.dtypes or (self.is_struct and dtype == uint8):
            return True
        if any(x.itemsize == dtype.itemsize for x in integers) and kind(dtype) in "ui":
            return True
        is_word = self.dtypes == (uint32,) and not self.is_struct
        return self.dtypes[0].itemsize == 1 or (is_word and dtype.itemsize <= self.unit)


class Span(NamedTuple):
    """The first `size` bytes of one of a launch's windows."""

    window: int
    size: int


class Compiled(Protocol):
    """A compiled shader, as a device's `compile_shader(code, cache)` returns it.

    Attributes:
        parameters: Everything that can be bound, in slot order.
        threads: The workgroup size, if it is known.
        grid: The maximum number of workgroups on each axis.
    """

    parameters: list[Parameter]
    threads: Triple | None
    grid: Triple

    def call(self, arguments: Mapping[str, Any], grid: Triple) -> Any:
        """Return the kernel handle for a `Launch`.

        `arguments` has a `Span`, bytes or a resource for each used parameter.
        """


def triple(given: int | Sequence[int], what: str, *, minimum: int = 0) -> Triple:
    """Validate one to three integers, and pad them with ones."""
    try:
        sizes = [operator.index(n) for n in (given if isinstance(given, Sequence) else [given])]
    except TypeError:
        raise DTypeError(f"{what} must be integers, not {given!r}") from None
    if not 1 <= len(sizes) <= 3 or min(sizes) < minimum:
        raise ArgumentError(
            f"{what} must be one to three integers from {minimum} on, not {given!r}"
        )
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
