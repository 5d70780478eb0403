"""The interface that executes ops, and the settings that are local to a thread or task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from polytape._base.dlpack import Place
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import RecordingError
from polytape._base.op import Attrs, Op
from polytape._base.symbolic.guards import scope
from polytape._base.versioned import Versioned
from polytape._tensor.changes import VersionCounter

# The tensor class is built on this module, which only passes tensors through.
Tensor: TypeAlias = Any

T = TypeVar("T")
GradUse = Literal["read", "reset", "set", "add"]
GradientHook = Callable[["list[Tensor]", "list[Tensor]", bool], "Sequence[Tensor]"]


class Data:
    """A tensor's value as its executor stores it. `refcount` counts the tensors that share it.

    It is `guarded` once a replay relies on the executor's version counter to see its changes.
    """

    __slots__ = ("executor", "guarded", "refcount")

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.refcount = 0
        self.guarded = False

    def reference_added(self, tensor: Tensor) -> None:
        """Called after guarded data has gained this reference."""
        self.executor.version.bump()


class Executor(Protocol):
    """What tensors call to get work done: a device context runs ops, and a recorder records them.

    Attributes:
        engine: The `Engine` that users see as `tensor.device`. A recorder has none until it meets
            a real tensor.
        lock: Held around a read-modify-write that other threads must not interleave with.
        version: Counts the changes to this executor's guarded tensors.
        dlpack_device: The device type and index, as DLPack names them.
    """

    engine: Any
    lock: AbstractContextManager[Any]
    version: VersionCounter
    dlpack_device: Place

    def apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[Data]:
        """Run or record an op whose results have been inferred to be `specs`."""

    def apply_cached(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs
    ) -> list[Tensor] | None:
        """Run an op without shape inference if an identical call is cached. Else return None."""

    def upload(self, array: np.ndarray) -> Data:
        """Copy a host array into new data."""

    def read(self, tensor: Tensor) -> np.ndarray:
        """Copy a tensor to the host."""

    def assign(self, tensor: Tensor, value: Tensor | np.ndarray) -> None:
        """Give a tensor a new value of the same shape and dtype."""

    def raise_device_errors(self, tensor: Tensor) -> None:
        """Raise the error of a failed device-side check, as reading the tensor would."""

    def export_dlpack(self, tensor: Tensor, *request: Any) -> Any:
        """Return a DLPack capsule. `request` holds the arguments of `__dlpack__`, in order."""

    def cuda_array_interface(self, tensor: Tensor) -> dict[str, Any]:
        """Return the value of `__cuda_array_interface__`."""


class HasExecutor(Protocol):
    """An `Engine`, as far as this layer needs to know it."""

    @property
    def context(self) -> Executor: ...


class RecordingExecutor(Executor, Protocol):
    """The part of `Recorder` that tensors use while a function is being recorded."""

    observer: Observer | None
    floats: Any  # See `polytape._tensor.number`.
    written: list[Tensor]

    def tracer_for(self, tensor: Tensor) -> Tensor: ...

    def grad_owner(self, tensor: Tensor, use: GradUse) -> Tensor: ...

    def read_size(self, tensor: Tensor, name: str = ..., *, low: int | None = ...) -> int: ...


class _Default:
    """Holds the function that finds the current engine, which a higher layer supplies."""

    engine: Callable[[], HasExecutor]


default = _Default()
recording: ContextVar[RecordingExecutor | None] = ContextVar("recording", default=None)
# While a VJP runs, this is the executor of its operands, which may not be the current one.
vjp_executor: ContextVar[Executor | None] = ContextVar("vjp_executor", default=None)
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
half_dtype: ContextVar[DType | None] = ContextVar("half_dtype", default=None)  # Set by `autocast`.
random_stream: ContextVar[int] = ContextVar("random_stream", default=0)
gradient_hooks: ContextVar[tuple[GradientHook, ...]] = ContextVar("gradient_hooks", default=())
# Whether the running code has promised that its Python state does not affect what it records.
is_unguarded: ContextVar[bool] = ContextVar("is_unguarded", default=False)
# The data-parallel replicas that share a batch. The value is part of `jit`'s cache key.
replicas: ContextVar[Any] = ContextVar("replicas", default=None)
SETTINGS: tuple[ContextVar[Any], ...] = (
    *(recording, vjp_executor, grad_enabled, half_dtype, random_stream, gradient_hooks, replicas),
    scope,
    is_unguarded,
)


def executor() -> Executor:
    """Return the executor for a new tensor that is not computed from another."""
    return recording.get() or vjp_executor.get() or default.engine().context


def modes() -> object:
    """Return the settings that affect what a function records, as a cache key."""
    return (
        grad_enabled.get(),
        half_dtype.get(),
        random_stream.get(),
        gradient_hooks.get(),
        replicas.get(),
    )


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for the duration of a block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Turn gradient tracking off. Use it as a context manager or a decorator.

    Example:
        >>> w = pt.asarray([1.0], requires_grad=True)
        >>> with pt.no_grad():
        ...     (w * 2).requires_grad
        False
    """
    with setting(grad_enabled, False):
        yield


@contextmanager
def no_grad_or_autocast() -> Iterator[None]:
    """Turn off gradient tracking and autocast, for the code that implements ops and VJPs."""
    with setting(grad_enabled, False), setting(half_dtype, None):
        yield


@contextmanager
def gradient_hook(hook: GradientHook) -> Iterator[None]:
    """Transform the gradients of every backward pass inside a block.

    Args:
        hook: `hook(tensors, gradients, added)` returns the gradients to use. It is called once by
            each `backward()`, with `added=True` and before the gradients are added to `.grad`, and
            once by each `grad`. The innermost hook runs first. A `jit` function is recorded once
            for each hook, and hooks that compare equal share a recording.

    Example:
        >>> from polytape.plugin import gradient_hook
        >>> with gradient_hook(lambda tensors, gradients, added: [g / 2 for g in gradients]):
        ...     pt.grad(lambda x: x * x)(3.0).item()
        3.0
    """
    with setting(gradient_hooks, (hook, *gradient_hooks.get())):
        yield


def is_recording() -> bool:
    """Return whether this thread is recording a `jit` function."""
    return recording.get() is not None


def refuse_recording(what: str) -> None:
    """Raise while recording. Objects that own state call this, as a replay cannot create them."""
    if recording.get() is not None:
        raise RecordingError(f"{what} must outlive a call: create it outside the jit function")


class Observer(Protocol):
    """Collects a recording's guards. Code that is not traced reports its reads and writes here."""

    def guard_attribute(self, owner: object, name: str) -> None: ...

    def depend_on(self, value: object) -> None: ...

    def will_set(self, owner: object, name: str, value: object) -> None: ...

    def use(self, value: object) -> None: ...

    def created(self, value: object) -> None: ...

    def watch(self, function: Callable[..., Any]) -> Callable[[], str | None]:
        """Return a function that names Python state which this one has changed from now on."""


def observer() -> Observer | None:
    """Return the observer of the recording in progress, if there is one."""
    recorder = recording.get()
    return None if recorder is None else recorder.observer


class Stateful(Versioned):
    """An object whose attributes a recording guards, however the function reached it."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        # Overriding `__new__` turns off this check in `object`.
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        instance = super().__new__(cls)
        if (log := observer()) is not None:
            log.created(instance)
        return instance


def guard_attribute(owner: object, name: str) -> None:
    """Make the recording in progress guard an attribute, so that a change records it again."""
    if (log := observer()) is not None:
        log.guard_attribute(owner, name)


def depend_on(value: T) -> T:
    """Make the recording in progress guard what it reads from an object, and return the object.

    Polytape's own plugins are not traced. One that has stored a user's function passes it through
    here before calling it, so that its globals and closure cells are guarded.
    """
    if (log := observer()) is not None:
        log.depend_on(value)
    return value
