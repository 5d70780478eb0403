"""The tensor. It hands each op, by name, to the registry."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NoReturn, TypeAlias, cast

import numpy as np

from polytape._base import dlpack
from polytape._base.dtypes import (
    DType,
    Shape,
    Spec,
    as_array,
    float64,
    kind,
    promote,
    real_dtype,
)
from polytape._base.errors import (
    DeviceError,
    DTypeError,
    GradientError,
    LostWriteError,
    RecordingError,
    ShapeError,
)
from polytape._base.tree import check_depth, flatten, unflatten
from polytape._tensor import autograd, changes, lost_writes
from polytape._tensor.context import Data, Executor, grad_enabled, no_grad, recording
from polytape._tensor.methods import Methods, call
from polytape._tensor.narrowing import host_value, stored_as

ArrayLike: TypeAlias = "Tensor | np.ndarray | np.generic | complex | Sequence[Any]"
Axes: TypeAlias = int | Sequence[int] | None
# NumPy's functions whose results depend on no element, and so have no gradient to lose.
_OF_TYPES = (np.shape, np.ndim, np.size, np.result_type, np.zeros_like, np.ones_like, np.empty_like)


def is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


def take_apart(
    nested: Any, is_leaf: Callable[[Any], bool] = is_tensor
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """The tensors in containers that `jit` knows, and a function that puts others in their place.

    With `is_leaf`, it is whatever that accepts.
    """
    leaves: list[Any] = []
    tree = flatten(nested, is_leaf, leaves)
    return leaves, lambda others: unflatten(tree, iter(others))


def check_list(given: ArrayLike, depth: int = 0) -> bool:
    """A list is read on the host, where a tensor loses its history and a recorded one is not.

    The result says whether it holds a float that is a run-time input.
    """
    if not isinstance(given, list | tuple):
        return False
    depth, floats = check_depth(depth), False
    for item in given:
        if isinstance(item, list | tuple):
            floats |= check_list(item, depth)
        elif not isinstance(item, Tensor):
            continue
        elif item._is_weak:
            floats = True
        elif recording.get() is not None:
            raise RecordingError("a list of tensors cannot be recorded: use polytape.stack")
        elif grad_enabled.get() and item.requires_grad:
            raise GradientError(
                "a list of tensors would lose their gradients: use polytape.stack, or detach() them"
            )
    return floats


class Tensor(Methods):
    """An n-dimensional array on a device. Make one with `polytape.asarray`.

    A tensor is a value: writing to it never shows in a slice, a copy or a result made earlier.
    """

    __slots__ = (
        *("__weakref__", "_data", "_gradient", "_history", "_is_target", "_copy_of"),
        *("name", "spec"),
    )

    _is_weak = False  # Whether it stands for a Python float.
    _origin: changes.Noted[tuple[autograd.Node, int] | None] = changes.noted("_history")
    _requires_grad: changes.Noted[bool] = changes.noted("_is_target")
    _grad: changes.Noted[Tensor | None] = changes.noted("_gradient")

    def __init__(self, spec: Spec, data: Data) -> None:
        self._data = data
        data.holders += 1
        self.spec = spec
        self.name: str | None = None  # As state on a tape.
        # Only read these three: a write has to go through the properties above.
        self._history: tuple[autograd.Node, int] | None = None
        self._is_target = False
        self._gradient: Tensor | None = None
        self._copy_of: lost_writes.Copy | None = None
        if data.tied:
            data.joined(self)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self._data.holders -= 1
        except AttributeError:  # A subclass's constructor has failed.
            pass

    def _hold(self, data: Data) -> None:
        old, self._data = self._data, data
        data.holders += 1
        old.holders -= 1
        if data.tied:
            data.joined(self)
        elif old.tied:
            changes.note()

    def _live(self) -> Tensor:
        """This tensor or, while recording, the one that stands in for it."""
        recorder = recording.get()
        return self if recorder is None else recorder.stand_in(self)

    def _edge(self) -> autograd.Edge | None:
        return self._history or (self if self._is_target else None)

    def _follow(self, source: Tensor | np.ndarray) -> Tensor:
        """Send this tensor's gradient on to the source, whose value it has."""
        edge = source._live()._edge() if isinstance(source, Tensor) and grad_enabled.get() else None
        self._origin = None if edge is None else autograd.passing_on(edge)
        return self

    def _alias(self) -> Tensor:
        """The result of an op that changes nothing."""
        return self.detach()._follow(self)

    def _copy(self) -> Tensor:
        """As `detach`, for a tensor that nobody could take for a view."""
        return Tensor(self.spec, self._live()._data)

    def _written(self) -> None:
        if self._copy_of is not None:
            lost_writes.wrote(self, self._copy_of)

    def _will_write(self) -> None:
        if self._copy_of is not None:
            lost_writes.will_write(self, self._copy_of)

    def _settled(self) -> Executor:
        """The executor to read from, unless it has lost a write."""
        executor = self._live()._data.executor
        if lost_writes.lost:
            lost_writes.report(executor)
        return executor

    def _refuse_export(self, taker: str) -> None:
        if grad_enabled.get() and self.requires_grad:
            raise GradientError(
                f"{taker} would cut off this tensor's gradient: use Polytape's own functions, or "
                "hand over its detach() or numpy()"
            )

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as NumPy has it."""
        return self.spec.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.spec.shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.spec.size

    @property
    def device(self) -> Any:
        """The engine that holds this tensor."""
        return getattr(self._data.executor, "engine", self._data.executor)

    def numpy(self) -> np.ndarray:
        """A copy on the host."""
        return self._settled()._read(self)

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a number, and this is {self.spec}")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The elements as nested lists."""
        return self.numpy().tolist()

    def to(self, engine: Executor) -> Tensor:
        """This value on another engine. Gradients flow back."""
        if not hasattr(engine, "_upload"):
            raise DTypeError(f"to takes an Engine, and got {engine!r}; astype changes the dtype")
        if engine is (home := self.device):
            return self
        moved = Tensor(self.spec, engine._upload(self.numpy()))._follow(self)
        if moved._history is not None and moved._history is not autograd.FIRST_ORDER:
            moved._history[0].vjp = lambda _, found, wanted: [cast(Tensor, found[0]).to(home)]
        return moved

    def to_device(self, device: Executor, /, *, stream: None = None) -> Tensor:
        """`to`, by the array API's name."""
        return self.to(device)

    def detach(self) -> Tensor:
        """The same value, with no gradient history. Nothing is copied until one is written."""
        return lost_writes.derived(Tensor(self.spec, self._live()._data), self, whole=True)

    def assign(self, value: ArrayLike) -> Tensor:
        """Give this tensor a new value, which is broadcast to its shape. Returns the tensor."""
        self._will_write()
        target, source = self._live(), self._fit(value)
        self._settled()._assign(target, source)
        if not target._requires_grad:
            target._follow(source)
        self._written()
        return self

    def __getitem__(self, key: Any) -> Tensor:
        return lost_writes.derived(call("slice", self, key), self)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        self._will_write()
        call("overlay", self, key, value)

    def _admit(self, value: ArrayLike, shape: Shape) -> Tensor | np.ndarray:
        """A value that can be written to a part of this tensor, in this tensor's dtype."""
        if check_list(value):
            value = np.asarray(value).tolist()
        elif isinstance(value, Tensor) and value._is_weak and real_dtype(self.dtype) == float64:
            value = value.astype(float64)
        source = value._live() if isinstance(value, Tensor) else host_value(value, self.dtype)
        if kind(promote(source.dtype, self.dtype)) not in kind(self.dtype).replace("u", "ui"):
            raise DTypeError(f"cannot assign {source.dtype} to {self.dtype}: convert with astype")
        if set(source.shape[: max(source.ndim - len(shape), 0)]) == {1}:
            source = source.reshape(source.shape[source.ndim - len(shape) :])
        sizes = zip(source.shape[::-1], shape[::-1], strict=False)
        if source.ndim > len(shape) or any(given not in (1, size) for given, size in sizes):
            raise ShapeError(f"cannot assign the shape {source.shape} to {shape}")
        return stored_as(source, self.dtype)

    def _fit(self, value: ArrayLike) -> Tensor | np.ndarray:
        if type(value) is np.ndarray and (value.shape, value.dtype) == self.spec:
            return value
        source = self._admit(value, self.shape)
        if isinstance(source, Tensor):
            return call("broadcast_to", source, self.shape)
        if source.shape != self.shape and recording.get() is not None:  # Keeps the tape small.
            return call("broadcast_to", source, self.shape)
        return as_array(np.broadcast_to(source, self.shape), self.dtype)

    @property
    def requires_grad(self) -> bool:
        """Whether `backward` reaches this tensor."""
        edge = self._live()._edge()
        return edge is not None and edge is not autograd.FIRST_ORDER

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        tensor = self._live()
        if wanted and kind(self.dtype) not in "fc":
            raise DTypeError(f"only floating-point tensors have gradients, not {self.dtype}")
        if tensor._origin is autograd.FIRST_ORDER:
            tensor._origin = None
        if wanted:
            lost_writes.keep(tensor)
        if tensor._origin is not None and not wanted:
            raise GradientError("this tensor was computed from others: use detach()")
        tensor._requires_grad = bool(wanted) and tensor._origin is None

    @property
    def grad(self) -> Tensor | None:
        """What `backward` has added up for this tensor, or None."""
        return self._grad_holder("read")._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and (not isinstance(value, Tensor) or value.spec != self.spec):
            raise ShapeError(f"the gradient of {self.spec} must be a tensor of that type, or None")
        holder = self._grad_holder("reset" if value is None else "set")
        holder._grad = None if value is None else value._copy()

    def _grad_holder(self, use: Literal["read", "reset", "set", "add"]) -> Tensor:
        recorder = recording.get()
        return self if recorder is None else recorder.grad_holder(self, use)

    def backward(self, gradient: ArrayLike | None = None, retain_graph: bool = False) -> None:
        """Add this tensor's gradient to the `grad` of every tensor that asked for one."""
        seed = self._seed(gradient)
        _, leaves = autograd.history([seed[0]])
        if gradient is None:
            autograd.check_loss(self, leaves)
        found = autograd.gradients([seed], leaves, retain=retain_graph)
        found = autograd.hooked(leaves, found, added=True)
        with no_grad():
            for leaf, new in zip(leaves, found, strict=True):
                if new is not None:
                    holder = leaf._grad_holder("add")
                    with holder._data.executor._lock:  # Threads may add to the same gradient.
                        holder._grad = new if holder._grad is None else holder._grad + new

    def _seed(
        self, gradient: ArrayLike | None, *, create: bool = False
    ) -> tuple[autograd.Edge, Tensor]:
        tensor = self._live()
        edge = tensor._edge()
        if edge is None:
            raise GradientError(
                "this tensor has no gradient history: it does not come from one with "
                "requires_grad=True, is a tensor's .grad, or was made under no_grad or by a "
                "jit step that called backward() itself"
            )
        if gradient is None and (self.size != 1 or kind(self.dtype) == "c"):
            raise GradientError(
                f"backward() needs a real scalar or a gradient, and got {self.spec}"
            )
        seed = self._fit(1 if gradient is None else gradient)
        if isinstance(seed, np.ndarray):
            seed = Tensor(self.spec, tensor._data.executor._upload(seed))
        return edge, (seed if create else seed._copy()).conj()

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or kind(self.dtype) not in "ui":
            raise DTypeError(f"only an integer tensor with no axes is an index, not {self.spec}")
        return self.item()

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Shares the memory on CUDA and on the reference. Elsewhere it gives a host copy."""
        if self._history is not None:  # A leaf may be shared, to train it for another library.
            self._refuse_export("DLPack")
        return self._settled()._export(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._data.executor._place

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.__dlpack_device__()[0] != dlpack.CUDA:
            raise AttributeError("only a tensor of a cuda engine has __cuda_array_interface__")
        if self._history is not None:
            self._refuse_export("__cuda_array_interface__")
        return self._settled()._cuda_interface(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor reaches NumPy only as a copy")
        self._refuse_export("NumPy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """NumPy's functions, such as `np.mean`, work on host copies, which they may not write."""
        tensors, rebuild = take_apart((args, kwargs))
        copies = [x.numpy() if function in _OF_TYPES else np.asarray(x) for x in tensors]
        before = [x.tobytes() for x in copies]
        args, kwargs = rebuild(copies)
        result = function(*args, **kwargs)
        if before != [x.tobytes() for x in copies]:
            raise LostWriteError(
                f"numpy.{function.__name__} has written to a copy of a tensor, and not to the "
                "tensor: give it the tensor's numpy(), and assign() that afterwards"
            )
        return result

    def __copy__(self) -> Tensor:
        twin = self._copy()
        twin.name, twin._requires_grad = self.name, self._requires_grad
        return twin

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise DTypeError("a tensor cannot be pickled: use numpy(), or save a tape")

    def __repr__(self) -> str:
        try:
            elements = np.array2string(self.numpy(), separator=", ", prefix="Tensor(")
        except (RecordingError, DeviceError) as error:
            why = "recorded" if isinstance(error, RecordingError) else "unreadable"
            return f"Tensor({self.spec}, {why})"
        return f"Tensor({elements}, dtype={self.dtype})"


lost_writes.serve(Tensor)
