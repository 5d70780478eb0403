"""Compiles a user's WGSL module to a pipeline, and binds its arguments as bind groups."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import wgpu

from polytape import ArgumentError, CompileError
from polytape.plugin import Window
from polytape.raw import Code, Span
from polytape_webgpu import _errors, _interface, _native, _rewriting, _textures


class CompiledShader:
    """A user's shader. Unlike a generated kernel, it keeps wgpu's bounds checks."""

    def __init__(self, device: Any, code: Code) -> None:
        self._device, self._code, limits = device, code, device.limits
        source = _rewriting.without_subgroups_directive(code.source)
        module = self._module(source)
        self._source, self._entry, self._constants, variables, self.threads = _interface.read(
            source, code, limits
        )
        self._modules = {frozenset[str](): module} if self._source == source else {}
        self.parameters = [variable.parameter for variable in variables]
        self._used = [variable for variable in variables if variable.parameter.used]
        stored = ((v.parameter.name, v.layout.get("storage_texture")) for v in self._used)
        self._written_textures = {name for name, x in stored if x and x["access"] != "read-only"}
        self.grid: Any = (limits["max-compute-workgroups-per-dimension"],) * 3
        self._pipelines: dict[object, tuple[Any, list[Any]]] = {}
        self._pipeline(frozenset(), frozenset())

    def call(self, arguments: Mapping[str, Any], grid: tuple[int, int, int]) -> Call:
        return Call(self, arguments, grid)

    def bound(
        self,
        call: Call,
        windows: Sequence[Window],
        upload: Callable[[bytes], Window],
        validate: Callable[[_native.Dispatch], None],
    ) -> _native.Dispatch:
        """Return a validated dispatch, since an error in a shared encoder loses all of its work.

        `upload` copies bytes into a new device buffer. `validate` raises a dispatch's errors.
        """
        resources = {v.parameter.name: self._resource(v, call, windows, upload) for v in self._used}
        buffers = [v.parameter for v in self._used if v.parameter.kind == "buffer"]
        written = [resources[p.name]["buffer"] for p in buffers if p.writable]
        # One buffer, such as an arena, cannot be bound as read-only and as writable at once.
        made_writable = (
            p.name for p in buffers if not p.writable and resources[p.name]["buffer"] in written
        )
        given = call.arguments.items()
        for (one, x), (other, y) in itertools.combinations(given, 2):
            if x is y and {one, other} & self._written_textures:
                raise ArgumentError(f"{one!r} and {other!r} have one texture, and it is written")
        unfiltered = frozenset(name for name, x in given if not getattr(x, "_filterable", True))
        pipeline, layouts = self._pipeline(frozenset(made_writable), unfiltered)
        entries: list[list[dict[str, Any]]] = [[] for _ in layouts]
        for variable in self._used:
            group, binding = variable.parameter.slot
            entries[group].append(
                {"binding": binding, "resource": resources[variable.parameter.name]}
            )
        try:
            groups = [
                self._device.create_bind_group(layout=layout, entries=group_entries)
                for layout, group_entries in zip(layouts, entries, strict=True)
            ]
            dispatch = pipeline, tuple(enumerate(groups)), call.grid
            validate(dispatch)
        except wgpu.GPUValidationError as error:
            raise ArgumentError(
                f"the shader cannot run with these bindings: {_cause(error)}"
            ) from None
        return dispatch

    def _resource(
        self,
        variable: _interface.Variable,
        call: Call,
        windows: Sequence[Window],
        upload: Callable[[bytes], Window],
    ) -> Any:
        value = call.arguments[variable.parameter.name]
        if variable.parameter.kind == "resource":
            return value._resource(variable.layout)
        size = value.size if isinstance(value, Span) else len(value)
        is_uniform = variable.declaration.space[0] == "uniform"
        size = variable.size if is_uniform and variable.size else max(size, variable.size)
        size += -size % 4
        if isinstance(value, Span):
            return windows[value.window]._replace(size=size)._asdict()
        return upload(value.ljust(size, b"\0"))._asdict()

    def _module(self, source: str) -> Any:
        try:  # The comment stops wgpu from guessing that it is another language.
            return self._device.create_shader_module(code=source + "\n// @compute")
        except wgpu.GPUError as error:
            line = re.search(r"┌─ \w*:(\d+):", str(error))
            raise self._code.refusal(_cause(error), int(line[1]) if line else None) from None

    def _pipeline(
        self, made_writable: frozenset[str], unfiltered: frozenset[str]
    ) -> tuple[Any, list[Any]]:
        """Return a pipeline and its bind group layouts.

        The buffers in `made_writable` are redeclared as writable. The textures in `unfiltered` are
        bound as unfilterable.
        """
        if (made_writable, unfiltered) in self._pipelines:
            return self._pipelines[made_writable, unfiltered]
        if made_writable not in self._modules:
            changed = (v.declaration for v in self._used if v.parameter.name in made_writable)
            self._modules[made_writable] = self._module(
                _rewriting.with_writable(self._source, changed)
            )
        groups = max((v.parameter.slot[0] + 1 for v in self._used), default=0)
        if groups > (limit := self._device.limits["max-bind-groups"]):
            raise CompileError(f"the shader needs {groups} bind groups, and the device has {limit}")
        entries: list[list[dict[str, Any]]] = [[] for _ in range(groups)]
        for _, parameter, layout, _ in self._used:
            if parameter.name in made_writable:
                layout = {"buffer": {"type": "storage"}}
            elif unfiltered:
                layout = _textures.unfiltered(layout, parameter.name in unfiltered)
            place = {"binding": parameter.slot[1], "visibility": wgpu.ShaderStage.COMPUTE}
            entries[parameter.slot[0]].append(place | layout)
        stage = {"module": self._modules[made_writable], "entry_point": self._entry}
        try:
            layouts = [
                self._device.create_bind_group_layout(entries=group_entries)
                for group_entries in entries
            ]
            pipeline = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=layouts),
                compute=stage | {"constants": self._constants},
            )
        except wgpu.GPUError as error:
            raise self._code.refusal(_cause(error)) from None
        self._pipelines[made_writable, unfiltered] = pipeline, layouts
        return pipeline, layouts


class Call(NamedTuple):
    """The `Launch.kernel` of a user's shader."""

    shader: CompiledShader
    arguments: Mapping[str, Any]
    grid: tuple[int, int, int]


def _cause(error: Exception) -> str:
    """Return what is wrong with the shader, or raise if the device itself has failed."""
    _errors.raise_if_device_failed(error)
    return re.sub(r"^.*?In wgpu\w+\s*(Shader '' )?", "", str(error), flags=re.DOTALL).strip()
