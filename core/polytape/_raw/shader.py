"""A user's kernel in a device's own language: binding its parameters, and dispatching it."""

from __future__ import annotations

import math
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
from polytape._compiler.launch.duration import opaque_seconds
from polytape._compiler.pacing import estimated
from polytape._device import Launch, Replay
from polytape._engine.engine import Engine
from polytape._raw.buffer import Buffer, after_queued_work
from polytape._raw.contract import Code, Compiled, Parameter, Span, Triple, checked_grid
from polytape._raw.ops import code_op
from polytape._raw.resource import Resource
from polytape._runtime.storage import prepare_to_write, storage_of
from polytape._tensor.dispatch import TensorOp
from polytape._tensor.tensor import Tensor

_MAX_REPLAYS = 16


class Shader(Resource):
    """A compiled kernel in a device's own language. Use the subclass in a backend's package.

    An unknown or unbound name, a value that does not fit, a grid beyond the device's limit and any
    use of something freed all raise before the driver sees them, and the engine keeps working.

    WGSL: accesses are bounds-checked, and workgroup memory starts as zeros. `enable f16` and
    `enable subgroups` work where the device has them. Types may nest 100 deep, and a module's
    variables may have 16,384 members and element types in all. llvmpipe silently ends a thread's
    loops after a total of 65,535 iterations.

    C: accesses are not checked, so a wild pointer can corrupt other tensors or lose the device.
    CUDA kernels are found by scanning the text, so they cannot be templates, lie in a namespace or
    come from macros. CUDA's own headers, such as `cuda_fp16.h`, can be included. OpenCL images
    cannot be bound.

    Args:
        source: The source text.
        entry: The entry point, if there are several. The default is then `main`.
        threads: For C, the workgroup size on up to three axes. The default is 256, or OpenCL's
            `reqd_work_group_size`.
        constants: Values for WGSL's `override`s or C's macros.
        device: The engine, which must be of the shader's backend. The default is the current one.

    Attributes:
        threads: The workgroup size. None if WGSL gives it by more than plain arithmetic.

    Raises:
        CompileError: If the source does not compile. The message quotes the offending line.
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
        compiler: Any = self._context.compiler
        with self._context.locked():
            self._compiled: Compiled = self.retry_on_oom(
                lambda: compiler.device.compile_shader(self._code, compiler.loader.cache)
            )
        self.threads = self._compiled.threads
        if self._code.threads not in (None, self.threads):
            raise ArgumentError(f"the source has {self.threads} threads, and not {threads}")
        self._parameters = {p.name: p for p in self._compiled.parameters}
        self._used = [p for p in self._compiled.parameters if p.used]
        self._bound: dict[str, Tensor | Resource | bytes] = {}
        self._replays: dict[tuple[Any, ...], Replay] = {}
        self.register()

    @property
    def names(self) -> tuple[str, ...]:
        """The names that can be bound, in slot order."""
        return tuple(self._parameters)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """A description of each of the `names`, with `slot`, `dtypes`, `writable` and `used`."""
        return tuple(self._parameters.values())

    def bind(self, /, *in_order: Any, **by_name: Any) -> Self:
        """Bind tensors, buffers, textures and host values, in slot order or by name.

        A binding lasts until its name is bound again. Whatever the entry point never uses can stay
        unbound.

        A tensor is bound by reference. If the source may write it, a dispatch changes it in place
        like `assign`, so earlier copies and slices keep their values. Such a tensor cannot have
        autograd history, and is copied first if another tensor shares its memory. Host data is
        copied when it is bound, and is accepted only where the source cannot write.

        **WGSL.** Numbers, sequences and dicts are laid out by WGSL's rules, padding included.
        Matrices are given by columns, and members whose names start with `_` can be left out. A
        number that its type cannot hold is an error. An array for a struct or for storage is taken
        as it is, so a structured array needs WGSL's offsets, and `vec3` data must be padded to
        four. The dtype must be the declared one, or that of a struct member, apart from an
        integer's sign. A struct also accepts uint8. `array<u32>` accepts any dtype of up to 32
        bits, packed into words, and `array<vec2u>` any of up to 64. `arrayLength` is based on the
        tensor's bytes, rounded up to a word.

        **C.** A pointer takes a tensor or a `Buffer`, and also a host array if it is `const`. A
        number, a vector such as `float2`, or a plain `typedef` of one takes a number or a sequence.
        Any other type takes a NumPy scalar, a structured scalar or bytes with the right layout, of
        which only the size is checked, and not on PoCL. An OpenCL `local` pointer or a CUDA
        `extern __shared__` array takes its size in bytes.

        Returns:
            The shader, so that calls can be chained.
        """
        names = [p.name for p in self._used] if len(in_order) <= len(self._used) else self.names
        if len(in_order) > len(names):
            raise ArgumentError(
                f"the shader has {self._describe_slots()}, and got {len(in_order)} values"
            )
        given = dict(zip(names, in_order, strict=False))
        if duplicates := given.keys() & by_name.keys():
            raise ArgumentError(f"{min(duplicates)!r} is given both by position and by name")
        with self.in_use():
            self._bound |= {
                name: self._check_binding(name, x) for name, x in (given | by_name).items()
            }
        return self

    def bind_slot(self, slot: int, value: Any, *, group: int = 0) -> Self:
        """Like `bind`, but by WGSL's `@binding` and `@group`, or by an argument's position in C."""
        found = [p for p in (*self._used, *self._parameters.values()) if p.slot == (group, slot)]
        if not found:
            raise UnknownNameError(
                f"the shader has no slot {slot!r} in group {group!r}; "
                f"it has {self._describe_slots()}"
            )
        return self.bind(**{found[0].name: value})

    def dispatch(self, x: int = 1, y: int = 1, z: int = 1) -> None:
        """Queue a grid of workgroups. Later work and reads on the engine see what they write."""
        with self._context.lock:
            self._context.make_ready()
            self.check_usable()
            grid = checked_grid((x, y, z), self._compiled.grid)
            values = [self._bound_value(parameter) for parameter in self._used]
            if 0 in grid:
                return
            pairs = zip(self._used, values, strict=True)
            written = [v for p, v in pairs if p.writable and isinstance(v, Tensor)]
            prepare_to_write(written)
            key = (grid, *map(_identity, values))
            (self._replays.get(key) or self._prepare(key, values, grid))()
            for tensor in written:
                tensor.note_write()

    def dispatch_async(self, x: int = 1, y: int = 1, z: int = 1) -> Coroutine[Any, Any, None]:
        """Dispatch immediately, and return an awaitable that completes when the work has ended."""
        self.dispatch(x, y, z)
        return after_queued_work(self.device, lambda: None)

    def as_op(self, name: str, **options: Any) -> TensorOp:
        """Return an op that runs this source and can be recorded. `op.shader` lists the options."""
        return code_op(name, {self.backend: self._code}, **options)

    def __repr__(self) -> str:
        status = ", freed" if self.freed else ""
        return f"<{self.backend} Shader({', '.join(self.names)}){status}>"

    def on_free(self) -> None:
        self._bound.clear()
        self._replays.clear()
        del self._compiled

    def _describe_slots(self) -> str:
        slots = (f"{p.name} ({p.slot[0]}, {p.slot[1]})" for p in self._parameters.values())
        return ", ".join(slots) or "nothing to bind"

    def _check_binding(self, name: str, value: Any) -> Tensor | Resource | bytes:
        if (parameter := self._parameters.get(name)) is None:
            raise UnknownNameError(f"the shader has no {name!r}; it has {self._describe_slots()}")
        if parameter.kind == "value":
            return parameter.convert(value)
        if parameter.kind == "resource":
            with self.device.activate():
                value = parameter.convert(value)
        elif not isinstance(value, Tensor | Buffer):
            return self._upload(parameter, value)
        if isinstance(value, Resource):
            if value.device is not self.device:
                raise DeviceError(f"{name!r} got a {value.kind} of another engine, {value.device}")
            if value.freed:
                raise ArgumentError(f"{name!r} got a {value.kind} that has been freed")
        tensor = value._backing() if isinstance(value, Buffer) else value
        if isinstance(tensor, Tensor):
            self._context.check_owner(tensor)
            parameter.check(tensor.spec, self.device.limits.binding_bytes)
        return value

    def _upload(self, parameter: Parameter, value: Any) -> Tensor:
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
        return Tensor(spec, self._context.upload(array))

    def _bound_value(self, parameter: Parameter) -> Tensor | Resource | bytes:
        if (value := self._bound.get(parameter.name)) is None:
            missing = [p.name for p in self._used if p.name not in self._bound]
            raise ArgumentError(f"nothing is bound to {', '.join(map(repr, missing))}: see bind")
        if isinstance(value, Resource):
            if value.freed:
                raise ArgumentError(f"the {value.kind} of {parameter.name!r} has been freed")
            return value._backing() if isinstance(value, Buffer) else value
        if (
            parameter.writable
            and isinstance(value, Tensor)
            and value.grad_node
            and value.requires_grad
        ):
            raise GradientError(
                f"{parameter.name!r} may be written, which would corrupt its tensor's gradient: "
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
        limits, pacer = self._context.limits, self._context.pacer
        assert pacer is not None
        if limits.submission_seconds:
            seconds = opaque_seconds(math.prod(grid) * math.prod(self.threads or [256]), limits)
            launch = estimated(launch, seconds / limits.submission_seconds)
        replay = self.retry_on_oom(lambda: pacer.prepare([launch]))
        # A replay keeps its textures' memory alive, so drop it once they are gone.
        kept = [item for item in self._replays.items() if not any(map(_is_gone, item[0]))]
        self._replays = dict([*kept[1 - _MAX_REPLAYS :], (key, replay)])
        return replay


def _identity(value: Tensor | Resource | bytes) -> object:
    if isinstance(value, Tensor):
        storage = storage_of(value)
        return storage.block, storage.nbytes
    return value if isinstance(value, bytes) else weakref.ref(value.handle)


def _is_gone(identity: object) -> bool:
    return isinstance(identity, weakref.ref) and identity() is None
