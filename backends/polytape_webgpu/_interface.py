"""Reflects a user's WGSL: its entry point, workgroup size, overrides and bindings."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from polytape import ArgumentError, CompileError
from polytape.raw import Code, Parameter, check_threads
from polytape_webgpu import _rewriting, _textures, _wgsl_types
from polytape_webgpu._declarations import Declaration, Module


class Variable(NamedTuple):
    """A bound variable, with its bind group layout entry and, if known, its type's size."""

    declaration: Declaration
    parameter: Parameter
    layout: dict[str, Any]
    size: int = 0


class Interface(NamedTuple):
    """The result of reflection. `source` is the text to compile; `threads` is None if unknown."""

    source: str
    entry: str
    constants: dict[str, float]
    variables: list[Variable]
    threads: tuple[int, int, int] | None


def read(source: str, code: Code, limits: Mapping[str, int]) -> Interface:
    """Reflect the source of `code`, and check it against a device's WebGPU limits."""
    module = Module(source, dict(code.constants))
    name = code.choose([found.name for found in module.of("fn", "compute")])
    entry, constants, reached = (
        module.declarations[name],
        _overrides(module, code),
        module.reached(name),
    )
    if "workgroup_size" not in entry.attributes:
        raise CompileError(f"the entry point {name} has no @workgroup_size")
    threads = None
    if sizes := module.integers(entry.attributes["workgroup_size"]):
        x, y, z, *_ = *sizes, 1, 1
        axis_limits: Any = tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz")
        # wgpu does not check a size that comes from an override.
        threads = x, y, z
        check_threads(threads, axis_limits, limits["max-compute-invocations-per-workgroup"])
    local = [d for d in module.of("var") if d.space[:1] == ("workgroup",) and d.name in reached]
    if local:
        _check_local_memory(module, local, limits["max-compute-workgroup-storage-size"])
        source = _rewriting.with_zeroing(source, module, entry, local)
        module = Module(source, dict(code.constants))
    variables = [_variable(module, d, d.name in reached) for d in module.of("var", "binding")]
    variables.sort(key=lambda variable: variable.parameter.slot)
    return Interface(source, name, constants, variables, threads)


def _overrides(module: Module, code: Code) -> dict[str, float]:
    """Return the constants under the keys that wgpu expects: the `@id`, or else the name."""
    known, found = {d.name: d for d in module.of("override")}, {}
    for name, value in code.constants:
        if name not in known:
            raise ArgumentError(
                f"the shader has no override {name!r}; it has: {', '.join(known) or 'none'}"
            )
        declared = known[name].type or known[name].rest.lstrip("= ").strip()
        if re.fullmatch(r"[iu]32|\d+[iu]?", declared) and value != int(value):
            raise ArgumentError(f"the override {name!r} is an integer, and got {value}")
        number = module.integers(known[name].attributes.get("id", ""))
        found[str(number[0]) if number else name] = float(value)
    return found


def _check_local_memory(module: Module, local: list[Declaration], limit: int) -> None:
    """wgpu leaves this check to the driver, which may lose the device instead."""
    size = sum(type.size for d in local if (type := module.layout(d.type)))
    if size > limit:
        raise CompileError(
            f"the shader needs {size} bytes of workgroup memory, and the device has {limit}"
        )


def _variable(module: Module, declaration: Declaration, used: bool) -> Variable:
    name = declaration.name
    group, binding = (
        module.integers(declaration.attributes.get(x, "")) for x in ("group", "binding")
    )
    if group is None or binding is None:
        raise CompileError(f"the @group and @binding of {name} must be plain arithmetic")
    slot = group[0], binding[0]
    if not declaration.space:
        layout, convert = _textures.binding(name, module.resolve(declaration.type).text)
        return Variable(declaration, Parameter(name, slot, "resource", convert, used=used), layout)
    type, is_uniform = module.layout(declaration.type), declaration.space[0] == "uniform"
    writable = declaration.space[1:] == ("read_write",)
    kind = "uniform" if is_uniform else "storage" if writable else "read-only-storage"
    convert = functools.partial(_host_value, name, type, is_uniform)
    parameter = Parameter(name, slot, "buffer", convert, writable, used=used)
    if type is not None:
        element = type.innermost
        dtypes = tuple({dtype: None for _, dtype in element.leaves()})
        triples = element is not type and element.shape[-1:] == (3,)
        shape: dict[str, Any] = {"unit": element.size, "least": type.extent, "padded": triples}
        parameter = replace(parameter, dtypes=dtypes, is_struct=bool(element.members), **shape)
    return Variable(declaration, parameter, {"buffer": {"type": kind}}, type.size if type else 0)


def _host_value(name: str, type: _wgsl_types.Type | None, is_uniform: bool, value: Any) -> Any:
    """Convert a host value. An array is bound like a tensor, except to a numeric uniform."""
    if isinstance(value, bytes | bytearray):
        return bytes(value)
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        if type is not None:
            _wgsl_types.check_records(type, value.dtype, name)
        return value.tobytes()
    is_numeric = is_uniform and type is not None and type.innermost.dtype is not None
    if isinstance(value, np.ndarray) and not is_numeric:
        return value
    if type is None:
        raise ArgumentError(f"the layout of {name!r} is not known: bind a tensor or bytes")
    return _wgsl_types.packed(type, value, name)
