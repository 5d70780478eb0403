"""Logs what one frame's attribute accesses, subscripts and calls read and write."""

from __future__ import annotations

import ctypes
import io
import re
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from polytape._base import versioned
from polytape._base.symbolic.sizes import is_symbolic
from polytape._jit.code_kinds import Kind, is_user_class, kind_of
from polytape._jit.slots import (
    Attribute,
    Definition,
    Derived,
    Elements,
    Item,
    Slot,
    has_native_getattr,
    is_data_attribute,
    is_python_function,
)
from polytape._jit.state import PythonState
from polytape._jit.untraced import Untraced
from polytape._jit.values import (
    MISSING,
    SEQUENCES,
    UNKNOWN,
    class_attribute,
    has_identity_hash,
    has_plain_new,
    is_a,
    is_immutable,
)
from polytape._tensor.number import Number
from polytape._tensor.tensor import Tensor

_NOT_HANDLED: Any = object()
_METADATA_ATTRIBUTES = ("shape", "dtype", "ndim", "size")
_SIZED = (*SEQUENCES, *versioned.CONTAINERS, dict, set, np.ndarray)
DEFINITION_TYPES = (types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType)
_METHODS = (types.FunctionType, classmethod, staticmethod)
_NATIVE_METHODS = (
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_BOUND = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
_REFLECTIVE_FUNCTIONS = frozenset(
    {"getattr", "hasattr", "setattr", "delattr", "vars", "dir", "format", "format_map"}
    | {"__getattribute__", "__setattr__", "__delattr__"}
)
_LOCALS_TO_FAST: Callable[[types.FrameType, int], None]
if sys.version_info < (3, 13):
    _LOCALS_TO_FAST = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_int)(
        ("PyFrame_LocalsToFast", ctypes.pythonapi)
    )


def local_variables(frame: types.FrameType) -> Any:
    found = frame.f_locals
    if sys.version_info < (3, 13):
        # Otherwise Python writes this snapshot back after the trace function returns, over
        # any newer value that a closure cell has by then.
        _LOCALS_TO_FAST(frame, 0)
    return found


class Operations:
    """Simulates each operation just before Python performs it.

    A method returns the operation's result if that is safe to compute, and UNKNOWN otherwise.

    Attributes:
        callee: The traced function that is about to be called. Its return value will replace the
            UNKNOWN result.
        muted: Whether the frame is calling something that only writes output.
    """

    def __init__(
        self, state: PythonState, untraced: Untraced, frame: types.FrameType, kind: Kind
    ) -> None:
        self._state, self._untraced, self._frame = state, untraced, frame
        self.is_user = kind is Kind.USER
        self.callee: Any = None
        self.muted = False

    def close(self) -> None:
        """Drop the frame. It refers to its trace function, and the cycle would keep it alive."""
        del self._frame

    def local_variables(self) -> Any:
        return local_variables(self._frame)

    def global_variables(self) -> dict[str, Any]:
        self._state.mark_external(self._frame.f_globals, "globals()")
        return self._frame.f_globals

    def store(self, slot: Slot, value: Any) -> None:
        self._untraced.use(value)
        self._state.write(slot)

    def use_natively(self, values: Sequence[Any]) -> None:
        for value in values:
            self._untraced.use(value)
            if type(value) is types.SimpleNamespace:  # Its `==` and `repr` are native.
                self._untraced.use_attributes(value)

    def test_type(self, value: Any, kinds: Any) -> None:
        """Note a type test whose result would differ between a traced float and a real one."""
        if type(value) is Number and self.is_user:
            differs = kinds is UNKNOWN or isinstance(value, kinds) != isinstance(value.value, kinds)
            self._state.floats.inspected |= differs

    def length(self, value: Any) -> Any:
        if is_a(value, Tensor):
            return value.shape[0] if value.shape else UNKNOWN
        if type(value) in _SIZED and not (type(value) is np.ndarray and value.size <= 1):
            return self._state.read(Derived(value, len))
        self._untraced.use(value)
        return UNKNOWN

    def attribute(self, owner: Any, name: str) -> Any:
        state, kind = self._state, type(owner)
        if owner is UNKNOWN:
            self._untraced.read_unknown_attribute(name)
            return UNKNOWN
        if issubclass(kind, Tensor) and hasattr(Tensor, name):
            return getattr(owner, name) if name in _METADATA_ATTRIBUTES else UNKNOWN
        if kind is super:
            return self._inherited(owner, name)
        slot = Attribute(owner, name)
        state.mark_immutable_external(owner)
        if self.is_user and not state.is_external(owner):
            self._read_class(slot)
        if is_data_attribute(owner, name) or name == "__dict__":
            if has_native_getattr(owner):
                self._untraced.use(owner)
                return UNKNOWN
            found = slot.get() if self._is_library_import(slot) else state.read(slot)
            hook = class_attribute(kind, "__getattr__") if found is MISSING else MISSING
            return found if hook is MISSING else self.call(hook, [owner, name])
        defined = class_attribute(owner if issubclass(kind, type) else kind, name)
        if is_a(defined, _METHODS):
            return state.read_method(owner, name) if self.is_user else slot.get()
        if callable(defined) and not is_python_function(class_attribute(type(defined), "__get__")):
            state.mark_external(defined, f"{state.label(owner)}.{name}")
            return slot.get()
        if type(defined) is types.GetSetDescriptorType:
            if not issubclass(kind, np.ndarray) or name in _METADATA_ATTRIBUTES:
                return state.read(slot)
        elif type(defined) is property and not issubclass(kind, type):
            return self.call(defined.fget, [owner])
        if self.is_user:
            self._untraced.use_descriptor(owner, name)
        state.mark_external(defined, f"{state.label(owner)}.{name}")
        self._untraced.use_all((owner, defined))
        return UNKNOWN

    def _read_class(self, slot: Attribute) -> None:
        """Guard a class attribute that is read through an instance that the call created."""
        kind, name = type(slot.owner), slot.key
        if is_user_class(kind) and not has_native_getattr(slot.owner):
            self._untraced.use_class(kind)
            plain = is_data_attribute(kind, name) or is_a(class_attribute(kind, name), _METHODS)
            if plain and name not in ("__dict__", "__class__") and slot.own_value() is MISSING:
                self._state.read(Attribute(kind, name))

    def _is_library_import(self, slot: Attribute) -> bool:
        """Return whether it is a name that a library takes from a module, and so needs no guard."""
        if self.is_user or not is_a(slot.owner, types.ModuleType):
            return False
        return kind_of(vars(slot.owner)) is Kind.CORE or is_a(slot.get(), DEFINITION_TYPES)

    def _inherited(self, proxy: Any, name: str) -> Any:
        bases = proxy.__self_class__.__mro__
        later = bases[bases.index(proxy.__thisclass__) + 1 :]
        base = next((x for x in later if name in vars(x)), None)
        if base is not None and is_a(vars(base)[name], (*_METHODS, *_NATIVE_METHODS)):
            searched = later[: later.index(base) + 1] if self.is_user else ()
            for kind in filter(is_user_class, searched):
                self._state.read(Definition(kind, name))
            return getattr(proxy, name)
        self._untraced.use(proxy.__self__)
        if base is not None and is_data_attribute(base, name):
            return self._state.read(Attribute(base, name))
        return UNKNOWN

    def set_attribute(self, owner: Any, name: str, value: Any, *, hooks: bool = True) -> None:
        self._untraced.use(value)
        if owner is UNKNOWN:
            return self._untraced.read_unknown_attribute(name, missing=True)
        self._state.mark_immutable_external(owner)
        hooked = hooks and is_python_function(class_attribute(type(owner), "__setattr__"))
        if not (hooked or (is_a(owner, Tensor) and hasattr(Tensor, name))):
            self._untraced.will_set(owner, name, value)

    def item(self, container: Any, key: Any) -> Any:
        method = class_attribute(type(container), "__getitem__")
        if is_python_function(method):
            return self.call(method, [container, key])
        if slot := self._item_slot(container, key):
            return self._state.read(slot)
        if type(container) is np.ndarray and is_immutable(key) and not container.dtype.hasobject:
            self._state.read(Elements(container, key))
        else:
            self._untraced.use_all((container, key))
        return UNKNOWN

    def _item_slot(self, container: Any, key: Any) -> Item | None:
        if is_a(container, SEQUENCES):
            return Item(container, key) if type(key) is int else None
        by_identity = has_identity_hash(key) and self._state.is_external(key)
        by_value = is_immutable(key) and type(key) is not slice
        return Item(container, key) if is_a(container, dict) and (by_identity or by_value) else None

    def contains(self, container: Any, key: Any) -> None:
        slot = self._item_slot(container, key)
        if slot and type(container) in (dict, versioned.VersionedDict):
            self._state.read(slot)
        else:
            self._untraced.use_all((container, key))

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        method = class_attribute(type(container), "__setitem__")
        self._untraced.use(key)
        if is_python_function(method) and type(container) not in versioned.CONTAINERS:
            self.call(method, [container, key, value])
            self.callee = None
        elif method is not MISSING and (slot := self._item_slot(container, key)):
            self.store(slot, value)
        else:
            self._untraced.use_all((container, value))

    def call(self, callee: Any, arguments: Sequence[Any], *, by_position: bool = True) -> Any:
        """Log a call, and return its result if that is known in advance."""
        if callee is UNKNOWN:
            self._untraced.use_all(arguments)
            return UNKNOWN
        receiver: Any = callee.__self__ if is_a(callee, _BOUND) else None
        if callee is print or is_a(receiver, io.IOBase):
            self.muted = callee.__name__ in ("print", "write", "flush")
            if self.muted:
                return UNKNOWN
        function = callee.__func__ if type(callee) is types.MethodType else callee
        method = class_attribute(type(function), "__call__")
        if is_python_function(method):
            self._untraced.use(function)
            function = method
        if is_python_function(function):
            if kind_of(function.__globals__) in (Kind.CORE, Kind.OPAQUE):
                self._untraced.use_all((callee, *arguments))
            else:
                self.callee = function
            return UNKNOWN
        if by_position:
            found = self._builtin_call(callee, receiver, arguments)
            if found is not _NOT_HANDLED:
                return found
        if any(argument is type for argument in arguments):  # As in `map(type, x.shape)`.
            self._take_type(UNKNOWN)
        if is_a(callee, type) and self.is_user:
            self._untraced.use_class(callee)
        if is_a(callee, type) and _is_python_class(callee):
            self._untraced.use_all(arguments)
            return UNKNOWN
        self.use_natively(arguments)
        self._untraced.call_native(callee)
        if getattr(callee, "__name__", "") in _REFLECTIVE_FUNCTIONS:
            if is_a(receiver, str) and re.search(r"{[^{}:]*\.", receiver):  # Like "{0.a.b}".
                self._untraced.use_attributes(UNKNOWN)
            for argument in arguments:
                if argument is not UNKNOWN or not is_a(receiver, str):
                    self._untraced.use_attributes(argument)
        return UNKNOWN

    def _builtin_call(self, callee: Any, receiver: Any, arguments: Sequence[Any]) -> Any:
        """Simulate a builtin that reads only part of its arguments, or return `_NOT_HANDLED`."""
        if is_a(callee, _NATIVE_METHODS) and arguments:  # Like `object.__setattr__(x, ...)`.
            receiver, *arguments = arguments
        name = callee.__name__ if is_a(callee, (type, *_BOUND, *_NATIVE_METHODS)) else ""
        if receiver is not None and not is_a(receiver, types.ModuleType):
            return self._builtin_method(receiver, name, arguments)
        if callee is not self._frame.f_builtins.get(name):
            return _NOT_HANDLED
        match name, *arguments:
            case "getattr" | "hasattr", owner, str(attribute), *default:
                self._untraced.use_all(default)
                if type(owner) is Number and self.is_user and (default or name == "hasattr"):
                    self._state.floats.inspected |= not hasattr(owner.value, attribute)
                if owner is UNKNOWN:
                    self._untraced.read_unknown_attribute(attribute, missing=True)
                found = self.attribute(owner, attribute)
                if name == "getattr":
                    return found
                self.callee = None
                return UNKNOWN
            case "setattr", owner, str(attribute), value:
                self.set_attribute(owner, attribute, value)
                return None
            case "vars", owner if owner is not UNKNOWN:
                return self._state.read(Attribute(owner, "__dict__"), self._state.label(owner))
            case "len", value:
                return self.length(value)
            case "type", value:
                self._state.floats.inspected |= self.is_user and type(value) is Number
                self._take_type(value)
                return UNKNOWN if value is UNKNOWN else type(value)
            case "isinstance", value, kinds:
                self.test_type(value, kinds)
                return UNKNOWN
            case "issubclass" | "callable" | "id", *_:
                return UNKNOWN
            case ("globals",):
                return self.global_variables()
            case "super", *given:
                return self.super_of(*given)
        return _NOT_HANDLED

    def _take_type(self, value: Any) -> None:
        """Note a call of `type`, to which a dynamic size cannot pretend to be an `int`."""
        if self.is_user and (value is UNKNOWN or is_symbolic(value)):
            self._state.tests_sizes = True
            if value is not UNKNOWN or "int" in self._frame.f_code.co_names:
                self._state.size_test = f"{self._frame.f_code.co_filename}:{self._frame.f_lineno}"

    def _builtin_method(self, receiver: Any, name: str, arguments: Sequence[Any]) -> Any:
        match name, *arguments:
            case "__getattribute__", str(attribute):
                return self.attribute(receiver, attribute)
            case "__setattr__", str(attribute), value:
                self.set_attribute(receiver, attribute, value, hooks=False)
                return None
            case "get" | "__getitem__", key, *default if slot := self._item_slot(receiver, key):
                self._untraced.use_all(default)
                return self._state.read(slot)
            case "append", value if type(receiver) is list:
                self._untraced.use(value)
                self._state.append_to(receiver)
                return None
        return _NOT_HANDLED

    def super_of(self, *given: Any) -> Any:
        if not given and self._frame.f_code.co_argcount:
            own, first = self.local_variables(), self._frame.f_code.co_varnames[0]
            given = own.get("__class__", UNKNOWN), own.get(first, UNKNOWN)
        try:
            return super(*given)
        except (TypeError, RuntimeError):
            self._untraced.use_all(given)
            return UNKNOWN


def _is_python_class(kind: type) -> bool:
    """Return whether creating an instance runs no native code except that of `object`."""
    new, init = (class_attribute(kind, name) for name in ("__new__", "__init__"))
    return is_python_function(init) or is_a(new, staticmethod) or has_plain_new(kind)
