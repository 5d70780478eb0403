"""Prints a kernel as C. A dialect fills in its language's tables and declarations."""

from __future__ import annotations

import functools
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from polytape._base.dtypes import DType, int32, kind, widened
from polytape._base.errors import UnsupportedError
from polytape._kernel import ir, ptx
from polytape._kernel.overlap import with_wait
from polytape._kernel.vectors import vectorized

LANES = "xyzw"
_ENTRY = "__entry__"
_TYPE_FIELD = re.compile(r"\{\{|\{[TUS]\}")  # A doubled brace starts no field.
_FUNCTIONS = (
    "exp",
    "log",
    "log1p",
    "log2",
    "log10",
    "sqrt",
    "sin",
    "cos",
    "tanh",
    "erf",
    "floor",
    "rint",
)


@functools.cache
def _name(dtype: DType) -> str:
    """NumPy works a name out anew each time, which would be half of the time of printing."""
    return dtype.name


@dataclass(frozen=True)
class Source:
    """A printed kernel. Its name ends in a hash of its text, so equal names mean equal code.

    `local_bytes` is workgroup memory that the text leaves to the launch.
    """

    name: str
    text: str
    threads: int
    slots: int
    scalars: int
    local_bytes: int = 0


class Chaining(NamedTuple):
    """The statements that order a chain's stages, each given a `{stage}` and its `{count}`.

    The frame has to number a chain's workgroups in the order in which they start. Then each waits
    only for some that are running or done, however few of them the device holds at once.
    """

    stages: int  # The most that there are counters for.
    finish: str  # Makes this workgroup's writes visible to all, and counts it.
    wait: str  # Until `count` have finished that stage.
    reset: str  # For `finish` in the last stage, whose last workgroup zeroes the counters.


class Dialect(ABC):
    """One printing of one kernel.

    `OPS` maps an op to a format. The most specific key wins: `add:int32`, then `add:i`, then
    `add`, by the dtype of the last argument; a format of None refuses. Besides the arguments, a
    format can use `{T}` for the result's type, `{U}` for the unsigned type of its size, and `{S}`
    for the last argument's type. C has no words for `bitcast`, between a float and the unsigned
    integer of its size, nor for `to_half` and `from_half`, between a float32 and a float16's bits
    in a uint32: each dialect adds these. `TYPES` has the integers of 8 and 16 bits for slots alone.
    A dialect for NVIDIA's compilers can add `PTX` to its ops, for `Limits.tensor_cores`.
    """

    TYPES: ClassVar[Mapping[str, str]]
    SUFFIXES: ClassVar[Mapping[str, str]] = {
        "int32": "",
        "uint32": "u",
        "int64": "LL",
        "uint64": "ULL",
        "float32": "f",
        "float64": "",
    }
    BARRIER: ClassVar[str]
    # For a device that overlaps launches: what waits until all earlier ones have finished.
    WAIT: ClassVar[str] = ""
    CHAIN: ClassVar[Chaining | None] = None  # For `Limits.chain`.
    PTX: ClassVar[Mapping[str, str]] = ptx.OPS
    VECTOR_TYPE: ClassVar[str]  # Of four, given the element's type.
    VECTOR: ClassVar[str]  # A value of that type `{T}`, given its lanes.
    WIDE_VECTORS: ClassVar[bool] = False  # Whether it has OpenCL C's, of up to 16 lanes.
    GLOBAL: ClassVar[str] = ""  # What marks a pointer to a slot.
    OPS: ClassVar[Mapping[str, str | None]] = {
        "copy": "{0}",
        "keep": "{0}",  # A float around which arithmetic must not be regrouped.
        "to_bfloat16": "{1}",  # Of a float, and of its bits as other ops have worked them out.
        "needed": "",
        "cast": "({T}){0}",
        "select": "{0} ? {1} : {2}",
        "index_add": "{0} + {1}",
        "index_multiply": "{0} * {1}",
        "index_divide": "({T})(({U}){0} / ({U}){1})",
        "index_modulo": "({T})(({U}){0} % ({U}){1})",
        "add": "{0} + {1}",
        "subtract": "{0} - {1}",
        "multiply": "{0} * {1}",
        # Signed overflow is undefined in C, and wraps in NumPy.
        "add:i": "({T})(({U}){0} + ({U}){1})",
        "subtract:i": "({T})(({U}){0} - ({U}){1})",
        "multiply:i": "({T})(({U}){0} * ({U}){1})",
        "divide": "{0} / {1}",
        "modulo": "{0} % {1}",  # As `divide`, of unsigned integers that are not 0.
        "negate": "-{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "xor": "{0} ^ {1}",
        "not": "~{0}",
        "xor:b": "{0} != {1}",
        "not:b": "!{0}",
        "shift_left": "({T})(({U}){0} << {1})",
        "shift_right": "{0} >> {1}",
        "less": "{0} < {1}",
        "less_equal": "{0} <= {1}",
        "equal": "{0} == {1}",
        "isnan": "{0} != {0}",
        "maximum": "max({0}, {1})",
        "minimum": "min({0}, {1})",
        # fmax and fmin drop a NaN.
        "maximum:f": "({0} > {1} || {0} != {0}) ? {0} : {1}",
        "minimum:f": "({0} < {1} || {0} != {0}) ? {0} : {1}",
        "abs": "fabs({0})",
        "fma": "fma({0}, {1}, {2})",
        **{name: f"{name}({{0}}, {{1}})" for name in ("pow", "atan2", "fmod")},
        **{name: f"{name}({{0}})" for name in _FUNCTIONS},
    }

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self._section, self._wait = kernel.sections[0], self.WAIT
        self._forms: dict[object, Callable[..., str]] = {}
        self._numbers: dict[ir.Literal, str] = {}

    def source(self) -> Source:
        """The kernel's text, or an UnsupportedError that names what the language lacks."""
        kernel = self.kernel
        text = self.frame(_ENTRY, indent(self._body()))
        name = f"{kernel.name}_{hashlib.sha256(text.encode()).hexdigest()[:12]}"
        text = text.replace(_ENTRY, name)
        return Source(name, text, kernel.threads, len(kernel.slots), kernel.scalars)

    @abstractmethod
    def frame(self, name: str, body: list[str]) -> str:
        """The whole text. It defines the ints `thread_id` and `launch_id` for the body."""

    @abstractmethod
    def from_bits(self, bits: int, dtype: DType) -> str:
        """A float that has no literal."""

    def read(self, memory: int | ir.Local, index: str, targets: Sequence[ir.Name]) -> list[str]:
        """Define the targets from a slot or local memory. With four, `index` counts in fours."""
        element, first = self._element(memory, index, len(targets)), targets[0]
        if len(targets) == 1:
            return [self.let(first.text, first.dtype, element)]
        vector = f"{first.text}_quad"
        return [
            f"const {self.type(self._dtype(memory), 4)} {vector} = {element};",
            *self.unpack(vector, targets),
        ]

    def write(self, memory: int | ir.Local, index: str, values: Sequence[str]) -> list[str]:
        """The counterpart of `read`."""
        dtype = self._dtype(memory)
        cast = f"({self.type(dtype)})" * (dtype != widened(dtype))
        value = ", ".join(cast + value for value in values)
        if len(values) == 4:
            value = self.VECTOR.format(value, T=self.type(dtype, 4))
        return [f"{self._element(memory, index, len(values))} = {value};"]

    def pointer(self, slot: ir.Slot, width: int = 1) -> str:
        """The type of a pointer into a slot."""
        return f"{self.GLOBAL}{'' if slot.writes else 'const '}{self.type(slot.dtype, width)}*"

    def _dtype(self, memory: int | ir.Local) -> DType:
        return (memory if isinstance(memory, ir.Local) else self.kernel.slots[memory]).dtype

    def _element(self, memory: int | ir.Local, index: str, width: int) -> str:
        if isinstance(memory, ir.Local):
            return f"{self.local_name(memory)}[{index}]"
        if width == 1:
            return f"slot{memory}[{index}]"
        return f"(({self.pointer(self.kernel.slots[memory], width)})slot{memory})[{index}]"

    @property
    def loads_may_move(self) -> bool:
        """Whether to tell the compiler that slots never overlap, which is always true.

        NVIDIA's would then move a load that a template put before a barrier down to its use.
        """
        return not (self.kernel.locals or self.kernel.starts)

    def type(self, dtype: DType, width: int = 1) -> str:
        """The language's name for a dtype, or for a vector of `width` of it."""
        if (name := self.TYPES.get(_name(dtype))) is None:
            raise UnsupportedError(f"kernels have no {dtype} on this device")
        return name if width == 1 else self.VECTOR_TYPE.format(name)

    def local_name(self, local: ir.Local) -> str:
        """The name of an array in workgroup memory."""
        return f"local_{_name(local.dtype)}x{local.width}_{local.number}"

    def scalar(self, position: int) -> str:
        """The expression for one of the launch's run-time integers."""
        return f"scalar{position}"

    def let(self, name: str, dtype: DType, value: str) -> str:
        """The statement that defines a value which never changes."""
        return f"const {self.type(dtype)} {name} = {value};"

    def variable(self, name: str, dtype: DType, value: str) -> str:
        """The statement that declares a variable and sets it."""
        return f"{self.type(dtype)} {name} = {value};"

    def unpack(self, vector: str, targets: Sequence[ir.Name]) -> list[str]:
        """Define the targets from the lanes of a vector."""
        lanes = zip(targets, LANES, strict=True)
        return [" ".join(self.let(t.text, t.dtype, f"{vector}.{lane}") for t, lane in lanes)]

    def number(self, value: np.generic) -> str:
        """A literal, in parentheses if it is negative."""
        dtype = value.dtype
        self.type(dtype)
        if kind(dtype) == "b":
            return "true" if value else "false"
        suffix = self.SUFFIXES[_name(dtype)]
        if kind(dtype) == "f" and not np.isfinite(value):
            return self.from_bits(int.from_bytes(value.tobytes(), "little"), dtype)
        if kind(dtype) == "i" and value.item() == -(1 << (8 * dtype.itemsize - 1)):
            return f"({value.item() + 1}{suffix} - 1{suffix})"
        text = f"{value.item()!r}{suffix}"
        return f"({text})" if text.startswith("-") else text

    def term(self, term: ir.Term) -> str:
        """The expression for a name, a literal or a run-time integer."""
        if isinstance(term, ir.Name):
            return term.text
        if isinstance(term, ir.Argument):
            return self.scalar(self._section.first_scalar + term.position)
        if (text := self._numbers.get(term)) is None:
            text = self._numbers[term] = self.number(np.frombuffer(term.bits, term.dtype)[0])
        return text

    def expression(self, let: ir.Let) -> str:
        """The right side of a definition, by its format in `OPS`."""
        dtype, result = let.arguments[-1].dtype, let.target.dtype
        if (form := self._forms.get((let.op, dtype, result))) is None:
            form = self._forms[let.op, dtype, result] = self._form(let.op, dtype, result)
        return form(*map(self.term, let.arguments))

    def _form(self, op: str, dtype: DType, result: DType) -> Callable[..., str]:
        keys = (f"{op}:{_name(dtype)}", f"{op}:{kind(dtype)}", op)
        form = next((self.OPS[key] for key in keys if key in self.OPS), None)
        if form is None:
            raise UnsupportedError(f"kernels have no {op} for {dtype} on this device")
        unsigned = self.TYPES.get(f"uint{8 * result.itemsize}")
        types = {"{T}": self.type(result), "{U}": str(unsigned), "{S}": self.type(dtype)}
        return _TYPE_FIELD.sub(lambda field: types.get(field[0], field[0]), form).format

    def _body(self) -> list[str]:
        kernel, lines, first = self.kernel, list[str](), 0
        for section, (wait, last) in zip(kernel.sections, self._links(), strict=True):
            self._section, self._wait = section, wait
            position = f"launch_id - {first}" if first else "launch_id"
            code = with_wait(section, kernel) if wait else section.routine.body
            body = [self.let("group_id", int32, position), *self._block(code), *last]
            if len(kernel.sections) == 1 and kernel.extent is None:
                return body
            first += section.routine.workgroups
            end = first if kernel.extent is None else self.scalar(kernel.extent)
            lines += [f"{'} else ' if lines else ''}if (launch_id < {end}) {{", *indent(body)]
        return [*lines, "}"]

    def _links(self) -> list[tuple[str, list[str]]]:
        """What each section waits with, and what it ends with."""
        sections, starts = self.kernel.sections, self.kernel.starts
        if not starts:
            return [(self.WAIT, [])] * len(sections)
        if self.CHAIN is None or len(starts) >= self.CHAIN.stages:
            raise UnsupportedError(f"kernels cannot have {len(starts) + 1} stages on this device")
        links, wait = list[tuple[str, list[str]]](), ""
        for stage, (first, end) in enumerate(pairwise((0, *starts, len(sections)))):
            count = sum(section.routine.workgroups for section in sections[first:end])
            last = self.CHAIN.finish if stage < len(starts) else self.CHAIN.reset
            links += [(wait, [last.format(stage=stage, count=count)])] * (end - first)
            wait = self.CHAIN.wait.format(stage=stage, count=count)
        return links

    def _block(self, body: Sequence[ir.Statement]) -> list[str]:
        lines = []
        for statement in body:
            if isinstance(statement, ir.Let):  # Most are, and this spares each a list.
                lines.append(self._definition(statement))
            else:
                lines += self._statement(statement)
        return lines

    def _definition(self, let: ir.Let) -> str:
        return self.let(let.target.text, let.target.dtype, self.expression(let))

    def _statement(self, statement: ir.Statement) -> list[str]:
        match statement:
            case ir.Let():
                return [self._definition(statement)]
            case ir.Instruction(targets, op, arguments):
                if (form := self.OPS.get(op)) is None:
                    raise UnsupportedError(f"kernels have no {op} on this device")
                names = " ".join(f"{self.type(x.dtype)} {x.text};" for x in targets)
                return [names, form.format(*map(self.term, (*targets, *arguments)))]
            case ir.Assign(target, value, declare=True):
                return [self.variable(target.text, target.dtype, self.term(value))]
            case ir.Assign(target, value):
                return [f"{target.text} = {self.term(value)};"]
            case ir.Load(targets, memory, index):
                return self.read(*self._address(memory, index, len(targets)), targets)
            case ir.Store(values, memory, index):
                texts = [self.term(value) for value in values]
                return self.write(*self._address(memory, index, len(values)), texts)
            case ir.Lanes() if self.WIDE_VECTORS and (lines := vectorized(self, statement)):
                return lines
            case ir.Loop(counter, count, body):
                i = counter.text
                head = f"for ({self.variable(i, int32, '0')} {i} < {self.term(count)}; {i}++) {{"
                return [head, *indent(self._block(body)), "}"]
            case ir.Branch(condition, body):
                return [f"if ({self.term(condition)}) {{", *indent(self._block(body)), "}"]
            case ir.Barrier():
                return [self.BARRIER]
            case ir.Wait():
                return [self._wait]

    def _address(
        self, memory: int | ir.Local, index: ir.Term, width: int
    ) -> tuple[int | ir.Local, str]:
        if isinstance(memory, ir.Local):
            return memory, self.term(index)
        binding = self._section.bindings[memory]
        if binding.offset is None:
            return binding.slot, self.term(index)
        offset = self.scalar(binding.offset)
        return binding.slot, f"({self.term(index)} + {offset if width == 1 else f'{offset} / 4'})"


def indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
