"""A shadow of one frame's value stack, which tells the log what each instruction reads.

A trace function cannot see the real stack. So each load is done here too, just before the real
one, and the results of all else are UNKNOWN. A value that becomes UNKNOWN is first `use`d.
"""

from __future__ import annotations

import ctypes
import importlib.util
import io
import operator
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from polytape._base import versioned
from polytape._base.errors import RecordingError
from polytape._jit.bytecode import Instruction
from polytape._jit.code_kinds import Kind, kind_of
from polytape._jit.slots import Attribute, Cell, Elements, Global, Item, Slot, View, is_python
from polytape._jit.state import has_foreign_attributes, is_stored
from polytape._jit.values import (
    MISSING,
    SEQUENCES,
    UNKNOWN,
    class_attribute,
    has_identity_hash,
    has_plain_new,
    is_a,
    is_atom,
)
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._jit.tracer import Tracer

NULL: Any = object()  # Beside a callable.
_SIZES = ("shape", "dtype", "ndim", "size")
_SIZED = (*SEQUENCES, *versioned.CONTAINERS, dict, set, np.ndarray)
_DEFINITIONS = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
_METHODS = (types.FunctionType, classmethod, staticmethod)
_NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_TYPES = (type, types.UnionType)
_INTEGER_OPS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


class ShadowFrame:
    """Each public method is a step of `bytecode`. `cells` are the external closure variables."""

    def __init__(self, tracer: Tracer, frame: types.FrameType, kind: Kind) -> None:
        self._tracer, self._state, self._frame = tracer, tracer.state, frame
        self._is_user = kind is Kind.USER
        self.cells: dict[str, list[Cell]] = {}
        self.stack: list[Any] = []
        self.callee: Any = None  # The function that this instruction calls for its result.
        self.muted = False  # Whether it calls something that only writes output.
        self._result_at = 0
        self._imported: tuple[Any, str] = 0, ""

    def run(self, instruction: Instruction) -> None:
        self.callee, self.muted = None, False
        stack = self.stack
        if len(stack) > instruction.depth:
            self.use(len(stack) - instruction.depth)
        elif len(stack) < instruction.depth:
            stack += [UNKNOWN] * (instruction.depth - len(stack))
        for step, argument in instruction.steps:
            getattr(self, step)(argument)

    def close(self) -> None:
        del self._frame
        self.stack, self.callee = [], None

    def returned(self, value: Any) -> None:
        """The `callee` has given this."""
        self.stack[self._result_at], self.callee = value, None

    def raised(self, error: BaseException) -> None:
        """The frame may catch an error that only the recording has, and go another way."""
        self.callee = None
        self.use(len(self.stack))
        if self._is_user and isinstance(error, RecordingError):
            self._state.swallowed = error
        elif isinstance(error, TypeError) and self._tracer.floats.terms:
            self._tracer.floats.inspected = True

    def catch(self, _: None) -> None:
        if self._pop(1)[0] is RecordingError:  # It is meant to go another way under jit.
            self._state.swallowed = None

    def local_variables(self) -> Any:
        found = self._frame.f_locals
        if sys.version_info < (3, 13):
            # Python would write these back after the trace function, over any newer value that
            # a closure cell has got by then.
            _LOCALS_TO_FAST(self._frame, 0)
        return found

    def _pop(self, count: int) -> list[Any]:
        if not count:
            return []
        found = self.stack[-count:]
        del self.stack[-count:]
        return [UNKNOWN] * (count - len(found)) + found

    def _push(self, value: Any) -> None:
        self._result_at = len(self.stack)
        self.stack.append(UNKNOWN if value is MISSING else value)

    def use(self, count: int) -> None:
        self._use_natively(self._pop(count))

    def _use_natively(self, values: Sequence[Any]) -> None:
        for value in values:
            self._state.use(value)
            if type(value) is types.SimpleNamespace:  # Its `==` and its text are native.
                self._state.use_attributes(value)

    def match_class(self, _: int) -> None:
        subject, kind, _ = self._pop(3)
        self._test_type(subject, kind)
        self._state.use_attributes(subject)

    def identical(self, _: int) -> None:
        operands = self._pop(2)
        if any(type(x) is bool for x in operands):
            unseen = any(x is UNKNOWN or type(x) is Number for x in operands)
            bools = (type(x.value) is bool and x.argument for x in self._tracer.floats.terms)
            self._tracer.floats.inspected |= unseen and any(bools)

    def _test_type(self, value: Any, kinds: Any) -> None:
        """Only a real float gives the plain function's answer, if that is not a tensor's."""
        if type(value) is Number and self._is_user:
            differs = kinds is UNKNOWN or isinstance(value, kinds) != isinstance(value.value, kinds)
            self._tracer.floats.inspected |= differs

    def discard(self, count: int) -> None:
        self._pop(count)

    def push_null(self, _: None) -> None:
        self.stack.append(NULL)

    def copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def constant(self, value: Any) -> None:
        if type(value) is types.CodeType:
            self._tracer.made(value, self.cells)
        self.stack.append(value)

    def build_tuple(self, count: int) -> None:
        items = self._pop(count)
        self._state.use_all(items)
        known = all(is_atom(x) or is_a(x, type) for x in items)
        self.stack.append(tuple(items) if known else UNKNOWN)

    def build_slice(self, count: int) -> None:
        self.build_tuple(count)
        if self.stack[-1] is not UNKNOWN:
            self.stack[-1] = slice(*self.stack[-1])

    def binary(self, symbol: str) -> None:
        a, b = self._pop(2)
        if type(a) is int and type(b) is int and symbol in _INTEGER_OPS:  # For an index.
            return self._push(_INTEGER_OPS[symbol](a, b))
        if is_a(a, _TYPES) and is_a(b, _TYPES) and symbol == "|":  # For `isinstance`.
            return self._push(a | b)
        self._state.use_all((a, b))

    def test(self, _: None) -> None:
        self._length(*self._pop(1))

    def _length(self, value: Any) -> Any:
        if is_a(value, Tensor):
            return value.shape[0] if value.shape else UNKNOWN
        if type(value) in _SIZED and not (type(value) is np.ndarray and value.size <= 1):
            return self._state.read(View(value, len))
        self._state.use(value)
        return UNKNOWN

    # Variables.

    def load_local(self, name: str) -> None:
        self._push(self.local_variables().get(name, UNKNOWN))

    def load_name(self, name: str) -> None:
        own = self.local_variables()
        if own is self._frame.f_globals or name not in own:
            return self.load_global(name)
        self._push(own[name])

    def _globals(self) -> dict[str, Any]:
        self._state.adopt(self._frame.f_globals, "globals()")
        return self._frame.f_globals

    def load_global(self, name: str) -> None:
        value = self._frame.f_globals.get(name, MISSING)
        fixed = value is MISSING or is_atom(value) or callable(value) or is_a(value, _DEFINITIONS)
        if self._is_user or not fixed:
            value = self._state.read(Global(self._globals(), name))
        self._push(self._frame.f_builtins.get(name, UNKNOWN) if value is MISSING else value)

    def store_global(self, name: str) -> None:
        self._store(Global(self._globals(), name), *self._pop(1))

    def load_cell(self, name: str) -> None:
        value = self.local_variables().get(name, MISSING)
        for cell in self.cells.get(name, ()):
            if cell.get() is value and (found := self._state.read(cell)) is not value:
                for other in self.cells[name]:  # It is not known which of them is this frame's.
                    self._state.read(other)
                return self._push(found)
        self._push(value)

    def store_cell(self, name: str) -> None:
        cells = self.cells.get(name, ())
        if len(cells) == 1:
            return self._store(cells[0], *self._pop(1))
        for cell in cells:
            self._state.read(cell)
        self.use(1)

    def _store(self, slot: Slot, value: Any) -> None:
        self._state.use(value)
        self._state.write(slot)

    def import_module(self, name: str) -> None:
        self._imported = self._pop(2)[0], name

    def import_from(self, name: str) -> None:
        level, module = self._imported
        if level:
            package = self._frame.f_globals.get("__package__")
            module = importlib.util.resolve_name("." * level + module, package)
        self._push(self._attribute(sys.modules.get(module, UNKNOWN), name))

    # Attributes.

    def load_attribute(self, name: str) -> None:
        self._push(self._attribute(self._pop(1)[0], name))

    def load_super(self, _: None) -> None:
        self._push(self._super(*self._pop(3)[1:]))

    def _attribute(self, owner: Any, name: str) -> Any:
        state, kind = self._state, type(owner)
        if owner is UNKNOWN:
            state.read_anywhere(name)
            return UNKNOWN
        if issubclass(kind, Tensor) and hasattr(Tensor, name):
            return getattr(owner, name) if name in _SIZES else UNKNOWN
        if kind is super:
            return self._inherited(owner, name)
        slot = Attribute(owner, name)
        if is_stored(owner, name) or name == "__dict__":
            if has_foreign_attributes(owner):
                state.use(owner)
                return UNKNOWN
            found = slot.get() if self._is_fixed(slot) else state.read(slot)
            hook = class_attribute(kind, "__getattr__") if found is MISSING else MISSING
            return found if hook is MISSING else self._call(hook, [owner, name])
        defined = class_attribute(owner if issubclass(kind, type) else kind, name)
        if is_a(defined, _METHODS):
            return state.read_method(owner, name) if self._is_user else slot.get()
        if callable(defined) and not is_python(class_attribute(type(defined), "__get__")):
            state.adopt(defined, f"{state.label(owner)}.{name}")
            return slot.get()
        if type(defined) is types.GetSetDescriptorType:
            if not issubclass(kind, np.ndarray) or name in _SIZES:
                return state.read(slot)
        elif type(defined) is property and not issubclass(kind, type):
            return self._call(defined.fget, [owner])
        state.adopt(defined, f"{state.label(owner)}.{name}")
        state.use_all((owner, defined))
        return UNKNOWN

    def _is_fixed(self, slot: Attribute) -> bool:
        """Whether it is a name that one library takes from another."""
        if self._is_user or not is_a(slot.owner, types.ModuleType):
            return False
        return kind_of(vars(slot.owner)) is Kind.CORE or is_a(slot.get(), _DEFINITIONS)

    def _inherited(self, proxy: Any, name: str) -> Any:
        bases = proxy.__self_class__.__mro__
        later = bases[bases.index(proxy.__thisclass__) + 1 :]
        base = next((x for x in later if name in vars(x)), None)
        if base is not None and is_a(vars(base)[name], (*_METHODS, *_NATIVE_METHODS)):
            return getattr(proxy, name)
        self._state.use(proxy.__self__)
        if base is not None and is_stored(base, name):
            return self._state.read(Attribute(base, name))
        return UNKNOWN

    def store_attribute(self, name: str) -> None:
        value, owner = self._pop(2)
        self._set_attribute(owner, name, value)

    def _set_attribute(self, owner: Any, name: str, value: Any, *, hooks: bool = True) -> None:
        self._state.use(value)
        if owner is UNKNOWN:
            return self._state.read_anywhere(name, missing=True)
        hooked = hooks and is_python(class_attribute(type(owner), "__setattr__"))
        if not (hooked or (is_a(owner, Tensor) and hasattr(Tensor, name))):
            self._state.will_set(owner, name, value)

    # Items.

    def load_item(self, _: None) -> None:
        self._push(self._item(*self._pop(2)))

    def _item(self, container: Any, key: Any) -> Any:
        method = class_attribute(type(container), "__getitem__")
        if is_python(method):
            return self._call(method, [container, key])
        if slot := self._item_slot(container, key):
            return self._state.read(slot)
        if type(container) is np.ndarray and is_atom(key) and not container.dtype.hasobject:
            self._state.read(Elements(container, key))
        else:
            self._state.use_all((container, key))
        return UNKNOWN

    def _item_slot(self, container: Any, key: Any) -> Item | None:
        if is_a(container, SEQUENCES):
            return Item(container, key) if type(key) is int else None
        by_identity = has_identity_hash(key) and self._state.is_external(key)
        by_value = is_atom(key) and type(key) is not slice
        return Item(container, key) if is_a(container, dict) and (by_identity or by_value) else None

    def contains(self, _: int) -> None:
        key, container = self._pop(2)
        if type(container) in (dict, versioned.VersionedDict) and (
            slot := self._item_slot(container, key)
        ):
            self._state.read(slot)
        else:
            self._state.use_all((container, key))

    def store_item(self, _: None) -> None:
        value, container, key = self._pop(3)
        method = class_attribute(type(container), "__setitem__")
        self._state.use(key)
        if is_python(method) and type(container) not in versioned.CONTAINERS:
            self._call(method, [container, key, value])
            self.callee = None
        elif method is not MISSING and (slot := self._item_slot(container, key)):
            self._store(slot, value)
        else:
            self._state.use_all((container, value))

    # Calls.

    def call(self, count: int) -> None:
        self._push(self._call(*_split(self._pop(count + 2))))

    def call_unpacked(self, count: int) -> None:
        callee, packed = _split(self._pop(count + 2))
        self._state.use_all(packed)
        self._push(self._call(callee, [UNKNOWN], by_position=False))

    def _call(self, callee: Any, arguments: Sequence[Any], *, by_position: bool = True) -> Any:
        """The result, if it is known before the call."""
        state = self._state
        if callee is UNKNOWN:
            state.use_all(arguments)
            return UNKNOWN
        receiver: Any = callee.__self__ if is_a(callee, _BOUND) else None
        if callee is print or is_a(receiver, io.IOBase):
            self.muted = callee.__name__ in ("print", "write", "flush")
            if self.muted:
                return UNKNOWN
        function = callee.__func__ if type(callee) is types.MethodType else callee
        if is_python(method := class_attribute(type(function), "__call__")):
            state.use(function)
            function = method
        if is_python(function):
            if kind_of(function.__globals__) in (Kind.CORE, Kind.OPAQUE):
                state.use_all((callee, *arguments))
            else:
                self.callee = function
            return UNKNOWN
        if by_position and (found := self._known_call(callee, receiver, arguments)) is not NULL:
            return found
        if is_a(callee, type) and _is_python_class(callee):
            state.use_all(arguments)
            return UNKNOWN
        self._use_natively(arguments)
        state.call_native(callee)
        if getattr(callee, "__name__", "") in _READING_ATTRIBUTES:
            if is_a(receiver, str) and re.search(r"{[^{}:]*\.", receiver):  # As "{0.a.b}".
                state.use_attributes(UNKNOWN)
            for argument in arguments:
                if argument is not UNKNOWN or not is_a(receiver, str):
                    state.use_attributes(argument)
        return UNKNOWN

    def _known_call(self, callee: Any, receiver: Any, arguments: Sequence[Any]) -> Any:
        """The result of a builtin that reads less than all of its arguments, or else NULL."""
        if is_a(callee, _NATIVE_METHODS) and arguments:  # As `object.__setattr__(self, ...)`.
            receiver, *arguments = arguments
        name = callee.__name__ if is_a(callee, (type, *_BOUND, *_NATIVE_METHODS)) else ""
        if receiver is not None and not is_a(receiver, types.ModuleType):
            return self._known_method(receiver, name, arguments)
        if callee is not self._frame.f_builtins.get(name):
            return NULL
        match name, *arguments:
            case "getattr" | "hasattr", owner, str(attribute), *default:
                self._state.use_all(default)
                if type(owner) is Number and self._is_user and (default or name == "hasattr"):
                    self._tracer.floats.inspected |= not hasattr(owner.value, attribute)
                if owner is UNKNOWN:
                    self._state.read_anywhere(attribute, missing=True)
                found = self._attribute(owner, attribute)
                if name == "getattr":
                    return found
                self.callee = None
                return UNKNOWN
            case "setattr", owner, str(attribute), value:
                self._set_attribute(owner, attribute, value)
                return None
            case "vars", owner if owner is not UNKNOWN:
                return self._state.read(Attribute(owner, "__dict__"), self._state.label(owner))
            case "len", value:
                return self._length(value)
            case "type", value:
                self._tracer.floats.inspected |= self._is_user and type(value) is Number
                return UNKNOWN if value is UNKNOWN else type(value)
            case "isinstance", value, kinds:
                self._test_type(value, kinds)
                return UNKNOWN
            case "issubclass" | "callable" | "id", *_:
                return UNKNOWN
            case ("globals",):
                return self._globals()
            case "super", *given:
                return self._super(*given)
        return NULL

    def _known_method(self, receiver: Any, name: str, arguments: Sequence[Any]) -> Any:
        match name, *arguments:
            case "__getattribute__", str(attribute):
                return self._attribute(receiver, attribute)
            case "__setattr__", str(attribute), value:
                self._set_attribute(receiver, attribute, value, hooks=False)
                return None
            case "get" | "__getitem__", key, *default if slot := self._item_slot(receiver, key):
                self._state.use_all(default)
                return self._state.read(slot)
            case "append", value if type(receiver) is list:
                self._state.use(value)
                self._state.append_to(receiver)
                return None
        return NULL

    def _super(self, *given: Any) -> Any:
        if not given and self._frame.f_code.co_argcount:
            own, first = self.local_variables(), self._frame.f_code.co_varnames[0]
            given = own.get("__class__", UNKNOWN), own.get(first, UNKNOWN)
        try:
            return super(*given)
        except (TypeError, RuntimeError):
            self._state.use_all(given)
            return UNKNOWN


_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_READING_ATTRIBUTES = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "format", "format_map"}
    | {"__getattribute__", "__setattr__", "__delattr__"}
)
_LOCALS_TO_FAST: Callable[[types.FrameType, int], None]
if sys.version_info < (3, 13):
    _LOCALS_TO_FAST = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )


def _split(entries: list[Any]) -> tuple[Any, list[Any]]:
    """The callee and its arguments. Without a NULL, the second entry is an argument."""
    first, second, *arguments = entries
    if first is NULL or second is NULL:
        return second if first is NULL else first, arguments
    return first, [second, *arguments]


def _is_python_class(kind: type) -> bool:
    """Whether making an instance runs no native code but `object`'s."""
    made, filled = (class_attribute(kind, name) for name in ("__new__", "__init__"))
    return is_python(filled) or is_a(made, staticmethod) or has_plain_new(kind)
