"""A user's WGSL module as a pipeline, and its bindings as bind groups."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import wgpu

from polytape import ArgumentError, CompileError
from polytape.plugin import Window
from polytape.raw import Code, Parameter, Span, check_threads
from polytape_webgpu import _native, _rewriting, _textures, _wgsl_types
from polytape_webgpu.reflection import Declaration, Module


class _Variable(NamedTuple):
    """`layout` is its entry in a bind group's layout, and `size` its type's, if that is known."""

    declaration: Declaration
    parameter: Parameter
    layout: dict[str, Any]
    size: int = 0


class CompiledShader:
    """Unlike generated kernels, it keeps wgpu's bounds checks."""

    def __init__(self, device: Any, code: Code) -> None:
        self._device, self._code, limits = device, code, device.limits
        self._source = _rewriting.without_subgroups_directive(code.source)
        self._modules = {frozenset[str](): self._module(self._source)}
        module = Module(self._source, dict(code.constants))
        self._entry = code.choose([found.name for found in module.of("fn", "compute")])
        self._constants, reached = _overrides(module, code), module.reached(self._entry)
        local = [d for d in module.of("var") if d.space[:1] == ("workgroup",) and d.name in reached]
        if local:
            _check_local_memory(module, local, limits["max-compute-workgroup-storage-size"])
            entry = module.declarations[self._entry]
            self._source = _rewriting.with_zeroing(self._source, module, entry, local)
            module, self._modules = Module(self._source, dict(code.constants)), {}
        variables = [_variable(module, d, d.name in reached) for d in module.of("var", "binding")]
        variables.sort(key=lambda variable: variable.parameter.slot)
        self.parameters = [variable.parameter for variable in variables]
        self._used = [variable for variable in variables if variable.parameter.used]
        stored = ((v.parameter.name, v.layout.get("storage_texture")) for v in self._used)
        self._stored = {name for name, x in stored if x and x["access"] != "read-only"}
        sizes = module.integers(module.declarations[self._entry].attributes["workgroup_size"])
        x, y, z, *_ = *(sizes or [1]), 1, 1
        self.threads = (x, y, z) if sizes else None
        self.grid: Any = (limits["max-compute-workgroups-per-dimension"],) * 3
        self._pipelines: dict[object, tuple[Any, list[Any]]] = {}
        if sizes:  # wgpu does not check a size that comes from an override.
            each: Any = tuple(limits[f"max-compute-workgroup-size-{axis}"] for axis in "xyz")
            check_threads((x, y, z), each, limits["max-compute-invocations-per-workgroup"])
        self._pipeline(frozenset(), frozenset())

    def call(self, arguments: Mapping[str, Any], grid: tuple[int, int, int]) -> Call:
        return Call(self, arguments, grid)

    def bound(self, call: Call, windows: Sequence[Window]) -> _native.Dispatch:
        """A dispatch that is known to be valid: an error in a shared encoder loses all its work."""
        resources = {v.parameter.name: self._resource(v, call, windows) for v in self._used}
        buffers = [v.parameter for v in self._used if v.parameter.kind == "buffer"]
        written = [resources[p.name]["buffer"] for p in buffers if p.writable]
        # One buffer, such as an arena, cannot be bound as read-only and as writable at once.
        widened = (
            p.name for p in buffers if not p.writable and resources[p.name]["buffer"] in written
        )
        given = call.arguments.items()
        for (one, x), (other, y) in itertools.combinations(given, 2):
            if x is y and {one, other} & self._stored:
                raise ArgumentError(f"{one!r} and {other!r} have one texture, and it is written")
        unfiltered = frozenset(name for name, x in given if not getattr(x, "_filterable", True))
        pipeline, layouts = self._pipeline(frozenset(widened), unfiltered)
        entries: list[list[dict[str, Any]]] = [[] for _ in layouts]
        for variable in self._used:
            group, binding = variable.parameter.slot
            entries[group].append(
                {"binding": binding, "resource": resources[variable.parameter.name]}
            )
        try:
            groups = [
                self._device.create_bind_group(layout=layout, entries=own)
                for layout, own in zip(layouts, entries, strict=True)
            ]
            dispatch = pipeline, tuple(enumerate(groups)), call.grid
            _native.validate(self._device, dispatch)
        except wgpu.GPUValidationError as error:
            raise ArgumentError(
                f"the shader cannot run with these bindings: {_cause(error)}"
            ) from None
        return dispatch

    def _resource(self, variable: _Variable, call: Call, windows: Sequence[Window]) -> Any:
        value = call.arguments[variable.parameter.name]
        if variable.parameter.kind == "resource":
            return value._resource(variable.layout)
        size = value.size if isinstance(value, Span) else len(value)
        is_uniform = variable.declaration.space[0] == "uniform"
        size = variable.size if is_uniform and variable.size else max(size, variable.size)
        size += -size % 4
        if isinstance(value, Span):
            return windows[value.window]._replace(size=size)._asdict()
        usage = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.STORAGE
        buffer = self._device.create_buffer_with_data(data=value.ljust(size, b"\0"), usage=usage)
        return Window(buffer, 0, size)._asdict()

    def _module(self, source: str) -> Any:
        try:  # The comment keeps wgpu from guessing at another language.
            return self._device.create_shader_module(code=source + "\n// @compute")
        except wgpu.GPUError as error:
            line = re.search(r"┌─ \w*:(\d+):", str(error))
            raise self._code.refusal(_cause(error), int(line[1]) if line else None) from None

    def _pipeline(
        self, widened: frozenset[str], unfiltered: frozenset[str]
    ) -> tuple[Any, list[Any]]:
        """The variables in `widened` are declared writable, and `unfiltered` are such textures."""
        if (widened, unfiltered) in self._pipelines:
            return self._pipelines[widened, unfiltered]
        if widened not in self._modules:
            changed = (v.declaration for v in self._used if v.parameter.name in widened)
            self._modules[widened] = self._module(_rewriting.with_writable(self._source, changed))
        groups = max((v.parameter.slot[0] + 1 for v in self._used), default=0)
        if groups > (limit := self._device.limits["max-bind-groups"]):
            raise CompileError(f"the shader needs {groups} bind groups, and the device has {limit}")
        entries: list[list[dict[str, Any]]] = [[] for _ in range(groups)]
        for _, parameter, layout, _ in self._used:
            if parameter.name in widened:
                layout = {"buffer": {"type": "storage"}}
            elif unfiltered:
                layout = _textures.unfiltered(layout, parameter.name in unfiltered)
            place = {"binding": parameter.slot[1], "visibility": wgpu.ShaderStage.COMPUTE}
            entries[parameter.slot[0]].append(place | layout)
        stage = {"module": self._modules[widened], "entry_point": self._entry}
        try:
            layouts = [self._device.create_bind_group_layout(entries=own) for own in entries]
            pipeline = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
                compute=stage | {"constants": self._constants},
            )
        except wgpu.GPUError as error:
            raise self._code.refusal(_cause(error)) from None
        self._pipelines[widened, unfiltered] = pipeline, layouts
        return pipeline, layouts


class Call(NamedTuple):
    """The kernel of a launch."""

    shader: CompiledShader
    arguments: Mapping[str, Any]
    grid: tuple[int, int, int]


def _cause(error: Exception) -> str:
    return re.sub(r"^.*?In wgpu\w+\s*(Shader '' )?", "", str(error), flags=re.DOTALL).strip()


def _overrides(module: Module, code: Code) -> dict[str, float]:
    """By the keys that wgpu takes: an override with an id goes by that."""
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
    """wgpu leaves this to the driver, which may lose the device over it."""
    size = sum(type.size for d in local if (type := module.layout(d.type)))
    if size > limit:
        raise CompileError(
            f"the shader needs {size} bytes of workgroup memory, and the device has {limit}"
        )


def _variable(module: Module, declaration: Declaration, used: bool) -> _Variable:
    name = declaration.name
    numbers = module.integers("{group},{binding}".format(**declaration.attributes))
    if numbers is None:
        raise CompileError(f"the @group and @binding of {name} must be plain arithmetic")
    slot = numbers[0], numbers[1]
    if not declaration.space:
        layout, convert = _textures.binding(name, module.resolved(declaration.type))
        return _Variable(declaration, Parameter(name, slot, "resource", convert, used=used), layout)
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
    return _Variable(declaration, parameter, {"buffer": {"type": kind}}, type.size if type else 0)


def _host_value(name: str, type: _wgsl_types.Type | None, is_uniform: bool, value: Any) -> Any:
    """An array is bound as a tensor would be. Only a uniform of numbers takes its values."""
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
