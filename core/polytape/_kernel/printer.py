"""Prints a kernel in a C-like language. A dialect supplies the types, ops and declarations."""

from __future__ import annotations

import functools
import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from polytape._base.dtypes import DType, int32, kind, widened
from polytape._base.errors import UnsupportedError
from polytape._base.symbolic.sizes import map_fields
from polytape._kernel import ir
from polytape._kernel.dependent_launch import with_wait
from polytape._kernel.simd import ScalarPrinter, vectorized

LANES = "xyzw"
_ENTRY = "__entry__"
_TYPE_FIELD = re.compile(r"\{\{|\{[TUS]\}")  # A doubled brace is not a field.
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
    """Cache the name, which NumPy computes on every access. That would double the printing time."""
    return dtype.name


@dataclass(frozen=True)
class Source:
    """A printed kernel, as `KernelDevice.compile` receives it.

    Attributes:
        name: The entry point. It ends in a hash of the text, so equal names mean equal code.
        text: The source code.
        threads: The size of a workgroup.
        slots: The number of buffer parameters.
        scalars: The number of run-time integers.
        local_bytes: Dynamic workgroup memory, which the launch must provide.
        tensor_maps: The descriptors that the launch passes after the scalars.
    """

    name: str
    text: str
    threads: int
    slots: int
    scalars: int
    local_bytes: int = 0
    tensor_maps: tuple[ir.TensorMap, ...] = ()

    def map_sizes(self, visit: Callable[[Any], Any]) -> Source:
        """Replace the dynamic sizes in its tensor maps. This is for the compiler."""
        return map_fields(self, visit, "tensor_maps")


class PersistentKernel(NamedTuple):
    """The statements that synchronize the stages of a persistent kernel.

    A persistent kernel runs several dependent bodies in one launch, and counts the finished
    workgroups of each stage in device memory. Each statement is a format with the fields `{stage}`
    and `{count}`, the number of workgroups in that stage.

    `Dialect.frame` must number the workgroups in the order in which they start, for instance by an
    atomic ticket. A workgroup then waits only for others that are running or finished, so there is
    no deadlock however few of them the device can hold at once.

    Attributes:
        stages: The most stages that there are counters for.
        finish: Makes this workgroup's writes visible to all others, and counts it as finished.
        wait: Waits until `count` workgroups have finished that stage.
        reset: Replaces `finish` in the last stage. Its last workgroup zeroes the counters.
    """

    stages: int
    finish: str
    wait: str
    reset: str


class Dialect(ABC):
    """Prints one kernel. A backend subclasses it for its language.

    A subclass sets `TYPES`, `BARRIER`, `VECTOR_TYPE` and `VECTOR`, implements `frame` and
    `from_bits`, and overrides whatever else its language spells differently from C.

    `OPS` maps each op to a format string. The most specific key for the dtype of the last argument
    wins: `add:int32`, then `add:i`, then `add`. A format of None refuses the op. A format can use
    the arguments by position, `{T}` for the result's type, `{U}` for the unsigned type of the same
    size, and `{S}` for the last argument's type. C has no syntax for three ops, which every dialect
    must add: `bitcast`, between a float and the unsigned integer of its size, and `to_half` and
    `from_half`, between a float32 and the bits of an fp16 number in a uint32.

    Attributes:
        kernel: The kernel to print.
        tensor_maps: Those that the printed body uses, as the parameters `map0`, `map1` and so on.
        TYPES: The language's name for each dtype. Integers of 8 and 16 bits appear only in slots.
        SUFFIXES: The suffix of a literal of each dtype.
        BARRIER: The workgroup barrier statement.
        LOOP_START: An int32 expression for zero, the first value of a loop's counter.
        NO_UNROLL: The text before a loop that should not be unrolled.
        WAIT: For `DeviceSpec.dependent_launch`, the statement that waits for all earlier launches.
        PERSISTENT: For `DeviceSpec.chain`, the statements that synchronize a persistent kernel.
        VECTOR_TYPE: The format of a vec4's type, given the type of its elements.
        VECTOR: The format of a vec4 of type `{T}`, given its comma-separated lanes.
        WIDE_VECTORS: Whether the language has OpenCL C's vectors of up to 16 lanes.
        SCALAR_ONLY: The ops that must not be applied to such vectors.
        GLOBAL: The address space qualifier of a pointer to a slot.
        OPS: The format of each op.
        INSTRUCTIONS: The instructions that a format cannot express. Each is a function from the
            texts of the targets and of the arguments to a statement.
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
    LOOP_START: ClassVar[str] = "0"
    NO_UNROLL: ClassVar[str] = ""
    WAIT: ClassVar[str] = ""
    PERSISTENT: ClassVar[PersistentKernel | None] = None
    VECTOR_TYPE: ClassVar[str]
    VECTOR: ClassVar[str]
    WIDE_VECTORS: ClassVar[bool] = False
    SCALAR_ONLY: ClassVar[tuple[str, ...]] = ()
    GLOBAL: ClassVar[str] = ""
    INSTRUCTIONS: ClassVar[Mapping[str, Callable[[Sequence[str], Sequence[str]], str]]] = {}
    OPS: ClassVar[Mapping[str, str | None]] = {
        "copy": "{0}",
        "keep": "{0}",  # Arithmetic must not be reassociated across this value.
        "min_max_operand": "{0}",  # An integer that is about to go into a minimum or a maximum.
        "in_register": "{0}",  # A constant that is better kept in a register than folded.
        "to_bfloat16": "{1}",  # It gets the float, and the result as integer ops emulate it.
        "force_evaluation": "",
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
        "modulo": "{0} % {1}",  # Integer division is always unsigned, and never by 0.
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
        # fmax and fmin would not propagate a NaN.
        "maximum:f": "({0} > {1} || {0} != {0}) ? {0} : {1}",
        "minimum:f": "({0} < {1} || {0} != {0}) ? {0} : {1}",
        "abs": "fabs({0})",
        "fast_exp2": "exp2({0})",  # It may be off by a few ulp, and flush subnormal results.
        "fast_reciprocal": "1 / {0}",  # It may be off by an ulp. Its operand is from 1 to 2.
        "fma": "fma({0}, {1}, {2})",
        **{name: f"{name}({{0}}, {{1}})" for name in ("pow", "atan2", "fmod")},
        **{name: f"{name}({{0}})" for name in _FUNCTIONS},
    }

    def __init__(self, kernel: ir.Kernel) -> None:
        self.kernel = kernel
        self.tensor_maps: list[ir.TensorMap] = []
        self._section, self._wait = kernel.sections[0], self.WAIT
        self._formats: dict[object, Callable[..., str]] = {}
        self._numbers: dict[ir.Literal, str] = {}

    def source(self) -> Source:
        """Print the kernel, or raise an UnsupportedError that names what the language lacks."""
        kernel = self.kernel
        text = self.frame(_ENTRY, indent(self._body()))
        maps = tuple(self.tensor_maps)
        digest = hashlib.sha256(f"{text}{maps or ''}".encode()).hexdigest()
        name = f"{kernel.name}_{digest[:12]}"
        counts = kernel.threads, len(kernel.slots), kernel.scalars, self.dynamic_local_bytes
        return Source(name, text.replace(_ENTRY, name), *counts, maps)

    @property
    def dynamic_local_bytes(self) -> int:
        """The workgroup memory that `frame` does not declare, and leaves to the launch."""
        return 0

    @abstractmethod
    def frame(self, name: str, body: list[str]) -> str:
        """Return the whole source: the function `name` with its declarations, around `body`.

        The body expects the slots as `slot0`, `slot1` and so on, the scalars, the arrays in
        workgroup memory, and two ints: `thread_id`, the thread's position in its workgroup, and
        `launch_id`, the workgroup's position in the launch.
        """

    @abstractmethod
    def from_bits(self, bits: int, dtype: DType) -> str:
        """Return the expression for a float that has no literal, such as infinity or NaN."""

    def read(self, memory: int | ir.Local, index: str, targets: Sequence[ir.Name]) -> list[str]:
        """Return the statements that load the targets. With four targets, `index` counts vec4s."""
        element, first = self._element(memory, index, len(targets)), targets[0]
        if len(targets) == 1:
            return [self.let(first.text, first.dtype, element)]
        vector = f"{first.text}_vec4"
        return [
            f"const {self.type(self._dtype(memory), 4)} {vector} = {element};",
            *self.unpack(vector, targets),
        ]

    def write(self, memory: int | ir.Local, index: str, values: Sequence[str]) -> list[str]:
        """Return the statements that store one value or four, addressed as in `read`."""
        dtype = self._dtype(memory)
        cast = f"({self.type(dtype)})" if dtype != widened(dtype) else ""
        value = ", ".join(cast + value for value in values)
        if len(values) == 4:
            value = self.VECTOR.format(value, T=self.type(dtype, 4))
        return [f"{self._element(memory, index, len(values))} = {value};"]

    def pointer(self, slot: ir.Slot, width: int = 1) -> str:
        """Return the type of a pointer into a slot."""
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
        """Whether to tell the compiler that slots do not alias, as by `restrict`.

        They never do alias. But a compiler that knows this may sink a load that a template has
        issued before a barrier down to its use, which defeats the prefetch.
        """
        return not (self.kernel.locals or self.kernel.stage_starts)

    def type(self, dtype: DType, width: int = 1) -> str:
        """Return the language's name for a dtype, or for a vector of `width` such elements."""
        if (name := self.TYPES.get(_name(dtype))) is None:
            raise UnsupportedError(f"kernels have no {dtype} on this device")
        return name if width == 1 else self.VECTOR_TYPE.format(name)

    def local_name(self, local: ir.Local) -> str:
        """Return the name of an array in workgroup memory."""
        prefix = "local" if local.alignment == 16 else "tiles"
        return f"{prefix}_{_name(local.dtype)}x{local.width}_{local.number}"

    def scalar(self, position: int) -> str:
        """Return the expression for one of the launch's run-time integers."""
        return f"scalar{position}"

    def let(self, name: str, dtype: DType, value: str) -> str:
        """Return the statement that defines an immutable value."""
        return f"const {self.type(dtype)} {name} = {value};"

    def variable(self, name: str, dtype: DType, value: str) -> str:
        """Return the statement that declares and initializes a variable."""
        return f"{self.type(dtype)} {name} = {value};"

    def unpack(self, vector: str, targets: Sequence[ir.Name]) -> list[str]:
        """Return the statements that define the targets from the lanes of a vec4."""
        lanes = zip(targets, LANES, strict=True)
        return [" ".join(self.let(t.text, t.dtype, f"{vector}.{lane}") for t, lane in lanes)]

    def number(self, value: np.generic) -> str:
        """Return a literal, in parentheses if it is negative."""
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
        """Return the expression for a name, a literal or a run-time integer."""
        if isinstance(term, ir.Name):
            return term.text
        if isinstance(term, ir.Argument):
            return self.scalar(self._section.first_scalar + term.position)
        if (text := self._numbers.get(term)) is None:
            text = self._numbers[term] = self.number(np.frombuffer(term.bits, term.dtype)[0])
        return text

    def expression(self, let: ir.Let) -> str:
        """Return the right-hand side of a definition, using its format in `OPS`."""
        dtype, result = let.arguments[-1].dtype, let.target.dtype
        if (format_ := self._formats.get((let.op, dtype, result))) is None:
            format_ = self._formats[let.op, dtype, result] = self._format(let.op, dtype, result)
        return format_(*map(self.term, let.arguments))

    def _format(self, op: str, dtype: DType, result: DType) -> Callable[..., str]:
        keys = (f"{op}:{_name(dtype)}", f"{op}:{kind(dtype)}", op)
        format_ = next((self.OPS[key] for key in keys if key in self.OPS), None)
        if format_ is None:
            raise UnsupportedError(f"kernels have no {op} for {dtype} on this device")
        unsigned = self.TYPES.get(f"uint{8 * result.itemsize}")
        types = {"{T}": self.type(result), "{U}": str(unsigned), "{S}": self.type(dtype)}
        return _TYPE_FIELD.sub(lambda field: types.get(field[0], field[0]), format_).format

    def _body(self) -> list[str]:
        kernel, lines, first = self.kernel, list[str](), 0
        for section, (wait, last) in zip(
            kernel.sections, self._stage_synchronization(), strict=True
        ):
            self._section, self._wait = section, wait
            position = f"launch_id - {first}" if first else "launch_id"
            if kernel.first_workgroup is not None:
                position += f" + {self.scalar(kernel.first_workgroup)}"
            code = with_wait(section, kernel) if wait else section.body.statements
            body = [self.let("group_id", int32, position), *self._block(code), *last]
            if len(kernel.sections) == 1 and kernel.extent is None:
                return body
            first += section.body.workgroups
            end = first if kernel.extent is None else self.scalar(kernel.extent)
            lines += [f"{'} else ' if lines else ''}if (launch_id < {end}) {{", *indent(body)]
        return [*lines, "}"]

    def _stage_synchronization(self) -> list[tuple[str, list[str]]]:
        """Return each section's wait statement, and the statements that it ends with."""
        sections, starts = self.kernel.sections, self.kernel.stage_starts
        if not starts:
            return [(self.WAIT, [])] * len(sections)
        if self.PERSISTENT is None or len(starts) >= self.PERSISTENT.stages:
            raise UnsupportedError(f"kernels cannot have {len(starts) + 1} stages on this device")
        statements, wait = list[tuple[str, list[str]]](), ""
        for stage, (first, end) in enumerate(pairwise((0, *starts, len(sections)))):
            count = sum(section.body.workgroups for section in sections[first:end])
            last = self.PERSISTENT.finish if stage < len(starts) else self.PERSISTENT.reset
            statements += [(wait, [last.format(stage=stage, count=count)])] * (end - first)
            wait = self.PERSISTENT.wait.format(stage=stage, count=count)
        return statements

    def _block(self, body: Sequence[ir.Statement]) -> list[str]:
        lines = []
        for statement in body:
            if isinstance(statement, ir.Let):  # The common case, handled without making a list.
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
            case ir.Instruction():
                return self._instruction(statement)
            case ir.Assign(target, value, declare=True):
                return [self.variable(target.text, target.dtype, self.term(value))]
            case ir.Assign(target, value):
                return [f"{target.text} = {self.term(value)};"]
            case ir.Load(targets, memory, index):
                return self.read(*self._address(memory, index, len(targets)), targets)
            case ir.Store(values, memory, index):
                texts = [self.term(value) for value in values]
                return self.write(*self._address(memory, index, len(values)), texts)
            case ir.SimdLoop() if lines := self._vectorized(statement):
                return lines
            case ir.Loop(counter, count, body):
                i, start = counter.text, self.LOOP_START
                head = f"for ({self.variable(i, int32, start)} {i} < {self.term(count)}; {i}++) {{"
                hint = self.NO_UNROLL if isinstance(statement, ir.RolledLoop) else ""
                return [hint + head, *indent(self._block(body)), "}"]
            case ir.Branch(condition, body):
                return [f"if ({self.term(condition)}) {{", *indent(self._block(body)), "}"]
            case ir.Barrier():
                return [self.BARRIER]
            case ir.Wait():
                return [self._wait]

    def _instruction(self, instruction: ir.Instruction) -> list[str]:
        op, targets = instruction.op, [target.text for target in instruction.targets]
        arguments = [self.term(argument) for argument in instruction.arguments]
        for i, memory in enumerate(instruction.memory):
            arguments[i] = self._pointer_into(memory, instruction.arguments[i])
        if op in self.INSTRUCTIONS:
            statement = self.INSTRUCTIONS[op](targets, arguments)
        elif (format_ := self.OPS.get(op)) is not None:
            statement = format_.format(*targets, *arguments)
        else:
            raise UnsupportedError(f"kernels have no {op} on this device")
        if instruction.in_place:
            return [statement]
        return [" ".join(f"{self.type(x.dtype)} {x.text};" for x in instruction.targets), statement]

    def _pointer_into(self, memory: int | ir.Local | ir.TensorMap, index: ir.Term) -> str:
        if not isinstance(memory, ir.TensorMap):
            return f"(&{self._element(*self._address(memory, index, 1), 1)})"
        binding = self._section.bindings[memory.memory]
        if binding.offset is not None:
            raise UnsupportedError("a tensor map needs a binding that starts with its tensor")
        bound = memory._replace(memory=binding.slot)
        if bound not in self.tensor_maps:
            self.tensor_maps.append(bound)
        return f"(&map{self.tensor_maps.index(bound)})"

    def _vectorized(self, loop: ir.SimdLoop) -> list[str] | None:
        if not self.WIDE_VECTORS:
            return None

        def element(memory: int | ir.Local, index: ir.Term) -> str:
            return self._element(*self._address(memory, index, 1), 1)

        def stored_dtype(memory: int | ir.Local) -> DType:
            if isinstance(memory, ir.Local):
                return memory.dtype
            return self._dtype(self._section.bindings[memory].slot)

        ops = {**self.OPS, **dict.fromkeys(self.SCALAR_ONLY)}
        scalar = ScalarPrinter(
            ops, self.type, self.term, self.let, self._statement, element, stored_dtype
        )
        return vectorized(scalar, loop)

    def _address(
        self, memory: int | ir.Local, index: ir.Term, width: int
    ) -> tuple[int | ir.Local, str]:
        if isinstance(memory, ir.Local):
            return memory, self.term(index)
        binding = self._section.bindings[memory]
        if binding.offset is None:
            return binding.slot, self.term(index)
        offset = self.scalar(binding.offset)
        if width == 4:
            offset = f"{offset} / 4"
        return binding.slot, f"({self.term(index)} + {offset})"


def indent(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]
