"""A kernel in a device's own language: binding its parameters, and dispatching it."""

from __future__ import annotations

import weakref
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np

from polytape._base.dtypes import Spec, as_array
from polytape._base.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    GradientError,
    UnknownNameError,
)
from polytape._device import Launch, Replay
from polytape._engine.engine import Engine
from polytape._engine.resources import Resource
from polytape._engine.storage import prepare_to_write, storage_of
from polytape._raw.buffer import Buffer, after_queued
from polytape._raw.contract import Code, Parameter, Span, Triple, checked_grid
from polytape._raw.ops import code_op, compiled
from polytape._tensor.dispatch import TensorOp
from polytape._tensor.tensor import Tensor

_REPLAYS = 16


class Shader(Resource):
    """Compiles a source on the engine `device` or else the current one.

    `entry` names the entry point if there are several. `threads` is the size of a workgroup, in a
    language that leaves it to the host. `constants` become WGSL's overrides or C's macros.
    """

    kind = "shader"
    backend: ClassVar[str]

    def __init__(
        self,
        source: str,
        entry: str | None = None,
        *,
        threads: int | Sequence[int] | None = None,
        constants: Mapping[str, Any] | None = None,
        device: Engine | None = None,
    ) -> None:
        super().__init__(device)
        self._code = Code.checked(source, entry, threads, constants)
        target = self.device._target
        assert target is not None
        with self.device._guard():
            self._compiled = self._with_room(lambda: compiled(self._code, target))
        self.threads = self._compiled.threads
        if self._code.threads not in (None, self.threads):
            raise ArgumentError(f"the source has {self.threads} threads, and not {threads}")
        self._parameters = {p.name: p for p in self._compiled.parameters}
        self._used = [p for p in self._compiled.parameters if p.used]
        self._bound: dict[str, Tensor | Resource | bytes] = {}
        self._replays: dict[tuple[Any, ...], Replay] = {}
        self._made()

    @property
    def names(self) -> tuple[str, ...]:
        """What can be bound, in the order of the slots."""
        return tuple(self._parameters)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """For each of the `names`: its `slot` and `dtypes`, and if it is `writable` and `used`."""
        return tuple(self._parameters.values())

    def bind(self, /, *in_order: Any, **by_name: Any) -> Self:
        """Bind tensors, buffers, textures and values. Each stays until its name is bound again.

        A tensor is held by reference, and one that the source may write is changed in place.
        """
        names = [p.name for p in self._used] if len(in_order) <= len(self._used) else self.names
        if len(in_order) > len(names):
            raise ArgumentError(f"the shader has {self._listed()}, and got {len(in_order)} values")
        given = dict(zip(names, in_order, strict=False))
        if twice := given.keys() & by_name.keys():
            raise ArgumentError(f"{min(twice)!r} is given by its place and by its name")
        with self._use():
            self._bound |= {name: self._admit(name, x) for name, x in (given | by_name).items()}
        return self

    def bind_slot(self, slot: int, value: Any, *, group: int = 0) -> Self:
        """`bind`, by WGSL's `@binding` and `@group`, or by an argument's position in C."""
        found = [p for p in (*self._used, *self._parameters.values()) if p.slot == (group, slot)]
        if not found:
            raise UnknownNameError(
                f"the shader has no slot {slot!r} in group {group!r}; it has {self._listed()}"
            )
        return self.bind(**{found[0].name: value})

    def dispatch(self, x: int = 1, y: int = 1, z: int = 1) -> None:
        """Queue so many workgroups. Later work on the engine, or a read, sees what they write."""
        with self.device._lock:
            self.device._check()
            self._check()
            grid = checked_grid((x, y, z), self._compiled.grid)
            values = [self._value(parameter) for parameter in self._used]
            if 0 in grid:
                return
            pairs = zip(self._used, values, strict=True)
            written = [v for p, v in pairs if p.writable and isinstance(v, Tensor)]
            prepare_to_write(written)
            key = (grid, *map(_identity, values))
            (self._replays.get(key) or self._prepare(key, values, grid))()
            for tensor in written:
                tensor._written()

    def dispatch_async(self, x: int = 1, y: int = 1, z: int = 1) -> Coroutine[Any, Any, None]:
        """`dispatch` now, and give something to `await` until the work has ended."""
        self.dispatch(x, y, z)
        return after_queued(self.device, lambda: None)

    def as_op(self, name: str, **options: Any) -> TensorOp:
        """An op that runs this source, and so can be recorded. `op.shader` has the options."""
        return code_op(name, {self.backend: self._code}, **options)

    def __repr__(self) -> str:
        return f"<{self.backend} Shader({', '.join(self.names)}){', freed' * self.freed}>"

    def _release(self) -> None:
        self._bound.clear()
        self._replays.clear()
        del self._compiled

    def _listed(self) -> str:
        slots = (f"{p.name} ({p.slot[0]}, {p.slot[1]})" for p in self._parameters.values())
        return ", ".join(slots) or "nothing to bind"

    def _admit(self, name: str, value: Any) -> Tensor | Resource | bytes:
        if (parameter := self._parameters.get(name)) is None:
            raise UnknownNameError(f"the shader has no {name!r}; it has {self._listed()}")
        if parameter.kind == "value":
            return parameter.convert(value)
        if parameter.kind == "resource":
            with self.device.activate():
                value = parameter.convert(value)
        elif not isinstance(value, Tensor | Buffer):
            return self._uploaded(parameter, value)
        if isinstance(value, Resource):
            if value.device is not self.device:
                raise DeviceError(f"{name!r} got a {value.kind} of another engine, {value.device}")
            if value.freed:
                raise ArgumentError(f"{name!r} got a {value.kind} that has been freed")
        if isinstance(tensor := value._held() if isinstance(value, Buffer) else value, Tensor):
            self.device._check_owner(tensor)
            parameter.check(tensor.spec, self.device.limits.binding_bytes)
        return value

    def _uploaded(self, parameter: Parameter, value: Any) -> Tensor:
        if parameter.writable:
            raise DTypeError(
                f"{parameter.name!r} may be written, and takes a tensor or a Buffer, not "
                f"{type(value).__name__}: see asarray, or declare it read-only"
            )
        data = parameter.convert(value)
        if isinstance(data, np.ndarray) and data.dtype.names:
            data = data.tobytes()
        array = np.frombuffer(data, np.uint8) if isinstance(data, bytes) else as_array(data)
        spec, limit = Spec(array.shape, array.dtype), self.device.limits.binding_bytes
        parameter.check(spec, limit, typed=not isinstance(data, bytes))
        return Tensor(spec, self.device._upload(array))

    def _value(self, parameter: Parameter) -> Tensor | Resource | bytes:
        if (value := self._bound.get(parameter.name)) is None:
            missing = [p.name for p in self._used if p.name not in self._bound]
            raise ArgumentError(f"nothing is bound to {', '.join(map(repr, missing))}: see bind")
        if isinstance(value, Resource):
            if value.freed:
                raise ArgumentError(f"the {value.kind} of {parameter.name!r} has been freed")
            return value._held() if isinstance(value, Buffer) else value
        if (
            parameter.writable
            and isinstance(value, Tensor)
            and value._history
            and value.requires_grad
        ):
            raise GradientError(
                f"{parameter.name!r} may be written, which would spoil its tensor's gradient: "
                "bind its detach(), or declare it read-only"
            )
        return value

    def _prepare(self, key: tuple[Any, ...], values: Sequence[Any], grid: Triple) -> Replay:
        windows, arguments = [], {}
        for parameter, value in zip(self._used, values, strict=True):
            if isinstance(value, Tensor):
                windows.append(storage_of(value).window)
                value = Span(len(windows) - 1, value.spec.nbytes)
            arguments[parameter.name] = value
        launch = Launch(self._compiled.call(arguments, grid), tuple(windows), (), (1, 1))
        replay = self._with_room(lambda: self._driver.prepare([launch]))
        # A replay holds its textures' memory, so it goes when they do.
        kept = [item for item in self._replays.items() if not any(map(_is_gone, item[0]))]
        self._replays = dict([*kept[1 - _REPLAYS :], (key, replay)])
        return replay


def _identity(value: Tensor | Resource | bytes) -> object:
    if isinstance(value, Tensor):
        storage = storage_of(value)
        return storage.block, storage.nbytes
    return value if isinstance(value, bytes) else weakref.ref(value._handle)


def _is_gone(identity: object) -> bool:
    return isinstance(identity, weakref.ref) and identity() is None
