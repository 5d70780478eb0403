"""Who runs an op: the protocol, and the settings that hold for the current thread or task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from polytape._base.dlpack import Place
from polytape._base.dtypes import DType, Spec
from polytape._base.errors import RecordingError
from polytape._base.op import Attrs, Op
from polytape._base.versioned import Versioned
from polytape._tensor import changes

if TYPE_CHECKING:
    from polytape._tensor.recorder import Recorder
    from polytape._tensor.tensor import Tensor

T = TypeVar("T")
GradientHook = Callable[["list[Tensor]", "list[Tensor]", bool], "Sequence[Tensor]"]


class Data:
    """What a tensor's value is to its executor. Several tensors can hold the same.

    It is `tied` once a replay relies on `changes` to learn what becomes of it.
    """

    __slots__ = ("executor", "holders", "tied")

    def __init__(self, executor: Executor) -> None:
        self.executor = executor
        self.holders = 0
        self.tied = False

    def joined(self, tensor: Tensor) -> None:
        """Called once tied data has gained this holder."""
        changes.note()


class Executor(Protocol):
    """An engine, which runs ops, or a recorder, which writes them down."""

    _place: Place
    _lock: AbstractContextManager[Any]

    def _apply(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs, specs: Sequence[Spec]
    ) -> Sequence[Data]: ...

    def _repeat(
        self, op: Op, operands: Sequence[Tensor | np.ndarray], attrs: Attrs
    ) -> list[Tensor] | None:
        """The results, if just such a call has been checked and applied before."""

    def _upload(self, array: np.ndarray) -> Data: ...

    def _read(self, tensor: Tensor) -> np.ndarray: ...

    def _assign(self, tensor: Tensor, value: Tensor | np.ndarray) -> None: ...

    def _export(self, tensor: Tensor, *request: Any) -> Any:
        """A DLPack capsule, for the arguments of `__dlpack__`."""

    def _cuda_interface(self, tensor: Tensor) -> dict[str, Any]: ...


class _Default:
    """The engine is floors above this one, and hands down the way to find it."""

    engine: Callable[[], Executor]


default = _Default()
recording: ContextVar[Recorder | None] = ContextVar("recording", default=None)
# The executor of the operands whose gradient rule is running, which need not be the current one.
nearby: ContextVar[Executor | None] = ContextVar("nearby", default=None)
grad_enabled: ContextVar[bool] = ContextVar("grad_enabled", default=True)
half_dtype: ContextVar[DType | None] = ContextVar("half_dtype", default=None)  # Of `autocast`.
random_stream: ContextVar[int] = ContextVar("random_stream", default=0)
gradient_hooks: ContextVar[tuple[GradientHook, ...]] = ContextVar("gradient_hooks", default=())
# The data-parallel replicas that share a batch. It is hashable, and selects the recording.
replicas: ContextVar[Any] = ContextVar("replicas", default=None)
SETTINGS: tuple[ContextVar[Any], ...] = (
    *(recording, nearby, grad_enabled, half_dtype, random_stream, gradient_hooks, replicas),
)


def executor() -> Executor:
    """Where a tensor that comes from no other tensor is made."""
    return recording.get() or nearby.get() or default.engine()


def modes() -> object:
    """The settings that decide what a function records."""
    return (
        grad_enabled.get(),
        half_dtype.get(),
        random_stream.get(),
        gradient_hooks.get(),
        replicas.get(),
    )


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
def no_grad() -> Iterator[None]:
    """Within this block, or a function with this decorator, nothing tracks gradients."""
    with setting(grad_enabled, False):
        yield


@contextmanager
def as_written() -> Iterator[None]:
    """For the code behind ops and gradients, which neither tracks gradients nor is autocast."""
    with setting(grad_enabled, False), setting(half_dtype, None):
        yield


@contextmanager
def gradient_hook(hook: GradientHook) -> Iterator[None]:
    """Within this block, `hook(tensors, gradients, added)` gives the gradients to use.

    It is called once by each `backward()`, before they are `added` to `.grad`, and by each `grad`.
    A `jit` function is recorded for each hook, and hooks that are equal count as one.
    """
    with setting(gradient_hooks, (hook, *gradient_hooks.get())):
        yield


def is_recording() -> bool:
    """Whether a `jit` function is being recorded, here in this thread."""
    return recording.get() is not None


def refuse_recording(made: str) -> None:
    """For what owns state, and so cannot be made anew by each replay."""
    if recording.get() is not None:
        raise RecordingError(f"{made} must outlive a call: make it outside the jit function")


class Observer(Protocol):
    """Logs what a recording reads of Python's state. Code that is not traced declares it here."""

    def watch(self, owner: object, name: str) -> None: ...

    def depend_on(self, value: object) -> None: ...

    def will_set(self, owner: object, name: str, value: object) -> None: ...

    def use(self, value: object) -> None: ...

    def created(self, value: object) -> None: ...


def observer() -> Observer | None:
    """That of the recording in progress, if there is one."""
    recorder = recording.get()
    return None if recorder is None else recorder.observer


class Stateful(Versioned):
    """An object whose attributes a recording guards, by whichever way it has come there."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:  # As `object` would check.
            raise TypeError(f"{cls.__name__}() takes no arguments")
        instance = super().__new__(cls)
        if (log := observer()) is not None:
            log.created(instance)
        return instance


def watch(owner: object, name: str) -> None:
    """Make a recording in progress hold only for as long as this attribute stays as it is."""
    if (log := observer()) is not None:
        log.watch(owner, name)


def depend_on(value: T) -> T:
    """Have a recording guard what is read of an object that was there before it, and return that.

    It is for a function of the user's that Polytape has kept, and now calls.
    """
    if (log := observer()) is not None:
        log.depend_on(value)
    return value
