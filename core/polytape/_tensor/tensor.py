"""The `Tensor` class, whose operators and methods look their ops up in the registry."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np

from polytape._base import dlpack
from polytape._base.dtypes import (
    DType,
    Shape,
    Spec,
    as_array,
    float64,
    int32,
    kind,
    promote,
    real_dtype,
)
from polytape._base.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    GradientError,
    LostWriteError,
    RecordingError,
    ShapeError,
)
from polytape._base.registry import registry
from polytape._base.symbolic.bounds import identical
from polytape._base.symbolic.sizes import is_symbolic
from polytape._base.tree import check_depth, flatten, unflatten
from polytape._tensor import autograd, context, lost_writes
from polytape._tensor.context import Data, Executor, HasExecutor, grad_enabled, no_grad, recording
from polytape._tensor.narrowing import checked_cast, host_value

ArrayLike: TypeAlias = "Tensor | np.ndarray | np.generic | complex | Sequence[Any]"
Axes: TypeAlias = int | Sequence[int] | None
ARRAY_API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
PYTHON_NUMBERS = (bool, int, float, complex)
# These NumPy functions read only the shape and dtype, so they cannot lose a gradient.
_METADATA_FUNCTIONS = (
    np.shape,
    np.ndim,
    np.size,
    np.result_type,
    np.zeros_like,
    np.ones_like,
    np.empty_like,
)


def is_tensor(x: object) -> bool:
    return isinstance(x, Tensor)


def take_apart(
    nested: Any, is_leaf: Callable[[Any], bool] = is_tensor
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """Extract the tensors from nested containers, as `jit` does with its arguments.

    Args:
        nested: Tuples, lists, dicts and any other containers that `jit` accepts.
        is_leaf: A predicate that selects what to extract. By default it selects tensors.

    Returns:
        The leaves, and a function that rebuilds the containers around other leaves.

    Example:
        >>> from polytape.plugin import take_apart
        >>> tensors, rebuild = take_apart({"x": pt.ones(2), "steps": 3})
        >>> rebuild([x.tolist() for x in tensors])
        {'x': [1.0, 1.0], 'steps': 3}
    """
    leaves: list[Any] = []
    tree = flatten(nested, is_leaf, leaves)
    return leaves, lambda others: unflatten(tree, iter(others))


def check_list(given: ArrayLike, depth: int = 0) -> bool:
    """Check that a nested list can be converted to an array on the host.

    The conversion would drop a tensor's autograd history, and a tracer has no value to convert, so
    both raise. Return whether the list contains a `Number`.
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
                "converting a list of tensors would drop their gradients: use polytape.stack, or "
                "detach() them"
            )
    return floats


def call(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """Call the registered op of this name through its user-facing function."""
    function: Any = registry[name]
    return function(*args, **kwargs)


def _operator(name: str, *, reflected: bool = False) -> Callable[[Any, ArrayLike], Tensor]:
    def method(self: Tensor, other: ArrayLike) -> Tensor:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        function: Any = registry[name]
        return function(other, self) if reflected else function(self, other)

    return method


def _operators(name: str) -> tuple[Callable[[Any, ArrayLike], Tensor], ...]:
    """Return the plain, reflected and in-place methods of a binary operator."""

    def in_place(self: Tensor, other: ArrayLike) -> Tensor:
        self._before_write()
        return self.assign(call(name, self, other))

    return _operator(name), _operator(name, reflected=True), in_place


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return getattr(self.__array_namespace__(), name)(self, *args, **kwargs)

    method.__name__, method.__doc__ = name, f"Call `polytape.{name}` on this tensor."
    return method


class Tensor:
    """An n-dimensional array on a device. Create one with `polytape.asarray`.

    Tensors have value semantics. `assign`, assignment to an index and the in-place operators change
    only the tensor that they are applied to, and never a slice, a copy or an earlier result. Memory
    is copied on write. The one exception is a tensor that shares its memory with another library.

    Ops are queued on the device, and reading a value waits for them. NumPy's functions accept
    tensors and work on host copies. Outside `no_grad` they refuse a tensor that requires a
    gradient, so pass them its `detach()` or `numpy()`.

    Wherever a tensor is expected, you can pass a number, a list, a tuple, or a NumPy array with any
    strides and byte order. A masked array that has masked elements is rejected.

    dtypes are promoted as in the array API, with these additions:

    - An integer with a float gives the float's dtype. float16 with bfloat16 gives float32, and
      uint64 with a signed integer is an error.
    - A Python number takes the dtype of the other operand, and raises if that is an integer dtype
      that cannot hold it. In half-precision arithmetic it keeps float32's range and precision.
    - A sum or a product keeps its dtype, except that bools and narrow integers give 32 bits. If it
      overflows, the next read raises. With an explicit `dtype`, it is computed in that and wraps.

    Attributes:
        spec: The shape and the dtype together.
        name: The name under which a tape stores this tensor as state, or None. Modules and
            optimizers name their own tensors.

    Example:
        >>> x = pt.asarray([[1.0, 2.0], [3.0, 4.0]])
        >>> (x @ x).sum(axis=0).tolist()
        [22.0, 32.0]
        >>> row = x[0]
        >>> x += 10
        >>> row.tolist()
        [1.0, 2.0]
    """

    __slots__ = (
        *("__weakref__", "impl", "stored_grad", "grad_node", "is_grad_leaf", "_view_info"),
        *("name", "spec"),
    )

    _is_weak = False  # True for `Number`, which promotes as a Python float does.
    __array_ufunc__ = None  # Makes NumPy defer to our operators in `array + tensor`.

    def __init__(self, spec: Spec, data: Data) -> None:
        self.impl = data
        data.refcount += 1
        self.spec = spec
        self.name: str | None = None  # The name under which a tape stores it as state.
        # Write these three only through their setters, which keep the version counter right.
        self.grad_node: tuple[autograd.Node, int] | None = None
        self.is_grad_leaf = False
        self.stored_grad: Tensor | None = None
        self._view_info: lost_writes.ViewInfo | None = None
        if data.guarded:
            data.reference_added(self)

    def __del__(self) -> None:
        try:  # noqa: SIM105
            self.impl.refcount -= 1
        except AttributeError:  # A subclass's constructor failed before it set `impl`.
            pass

    # The methods from here to `shape` are for the runtime. They are not part of the public API.

    def set_impl(self, data: Data) -> None:
        """Make this tensor refer to other data."""
        old, self.impl = self.impl, data
        data.refcount += 1
        old.refcount -= 1
        if data.guarded:
            data.reference_added(self)
        elif old.guarded:
            old.executor.version.bump()

    def set_grad_node(self, node: tuple[autograd.Node, int] | None) -> None:
        """Set the autograd node, and the position among its results, that produced this tensor."""
        if self.grad_node is not node:
            self.grad_node = node
            if self.impl.guarded:
                self.impl.executor.version.bump()

    def set_grad_leaf(self, is_leaf: bool) -> None:
        """Set whether this tensor is a leaf that accumulates gradients."""
        if self.is_grad_leaf is not is_leaf:
            self.is_grad_leaf = is_leaf
            if self.impl.guarded:
                self.impl.executor.version.bump()

    def set_stored_grad(self, grad: Tensor | None) -> None:
        """Set the accumulated gradient, without the checks and the tracing of `grad`."""
        if self.stored_grad is not grad:
            self.stored_grad = grad
            if self.impl.guarded:
                self.impl.executor.version.bump()

    def traced(self) -> Tensor:
        """Return this tensor's tracer while recording, and otherwise the tensor itself."""
        recorder = recording.get()
        return self if recorder is None else recorder.tracer_for(self)

    def grad_edge(self) -> autograd.Edge | None:
        """Return where this tensor's gradient flows to, or None if it needs none."""
        return self.grad_node or (self if self.is_grad_leaf else None)

    def _inherit_history(self, source: Tensor | np.ndarray) -> Tensor:
        """Pass this tensor's gradient on to `source`, which has the same value."""
        edge = None
        if isinstance(source, Tensor) and grad_enabled.get():
            edge = source.traced().grad_edge()
        self.set_grad_node(None if edge is None else autograd.identity_node(edge))
        return self

    def shallow_copy(self) -> Tensor:
        """Return a detached copy that is not checked for lost writes."""
        return Tensor(self.spec, self.traced().impl)

    def note_write(self) -> None:
        """Tell the lost-write check that this tensor has been written."""
        if self._view_info is not None:
            lost_writes.after_write(self, self._view_info)

    def _before_write(self) -> None:
        if self._view_info is not None:
            lost_writes.before_write(self, self._view_info)

    def executor_for_read(self) -> Executor:
        """Return the tensor's executor, or raise if a write on it has been lost."""
        executor = self.traced().impl.executor
        if lost_writes.pending:
            lost_writes.raise_pending(executor)
        return executor

    def _check_export(self, consumer: str) -> None:
        if grad_enabled.get() and self.requires_grad:
            raise GradientError(
                f"exporting this tensor to {consumer} would drop its gradient: use Polytape's own "
                "functions, or pass its detach() or numpy()"
            )

    # The public API.

    @property
    def shape(self) -> Shape:
        """The size of each axis."""
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        """The element type, as a NumPy dtype."""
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
        return self.impl.executor.engine

    def numpy(self) -> np.ndarray:
        """Wait for the device, and return a copy of the tensor as a NumPy array."""
        return self.executor_for_read().read(self)

    def item(self) -> Any:
        """Wait for the device, and return the only element as a Python number.

        Under `jit`, an integer tensor gives a dynamic size, which each replay reads on the host.

        Raises:
            ShapeError: If the tensor does not have exactly one element.
        """
        if self.size != 1:
            raise ShapeError(
                f"only a tensor of one element can be converted to a number, not {self.spec}"
            )
        recorder = recording.get()
        if recorder is not None and kind(self.dtype) in "ui":
            return recorder.read_size(self.reshape(()))
        return self.numpy().item()

    def tolist(self) -> Any:
        """Wait for the device, and return the elements as nested lists."""
        return self.numpy().tolist()

    def to(self, engine: HasExecutor) -> Tensor:
        """Copy the tensor to another engine through the host. Gradients flow back through the copy.

        Args:
            engine: The destination. If the tensor is already there, it is returned as it is.
        """
        if not hasattr(getattr(engine, "context", None), "upload"):
            raise DTypeError(
                f"Tensor.to takes an Engine, not {engine!r}: to change the dtype, use astype"
            )
        if engine is (home := self.device):
            return self
        moved = Tensor(self.spec, engine.context.upload(self.numpy()))._inherit_history(self)
        if moved.grad_node is not None and moved.grad_node is not autograd.FIRST_ORDER:
            moved.grad_node[0].vjp = lambda _, found, wanted: [cast(Tensor, found[0]).to(home)]
        return moved

    def to_device(self, device: HasExecutor, /, *, stream: None = None) -> Tensor:
        """Copy the tensor to another engine. This is the array API's name for `to`."""
        return self.to(device)

    def detach(self) -> Tensor:
        """Return a copy without autograd history. Memory is shared until either one is written."""
        return lost_writes.mark_view(Tensor(self.spec, self.traced().impl), self, whole=True)

    def assign(self, value: ArrayLike) -> Tensor:
        """Overwrite this tensor's value, and return the tensor.

        Floats may be rounded to the tensor's dtype, but nothing else may be lost. Use `astype` to
        convert without a check.

        Args:
            value: A tensor, an array or a number. It is broadcast to the tensor's shape.

        Raises:
            DTypeError: If an integer does not fit, a finite number would become infinite, or the
                value is of a higher kind, such as a float for an integer tensor. For host data the
                error is raised at once and the tensor is unchanged. If an element of a tensor does
                not fit, the engine's next read raises it.
            ShapeError: If the value cannot be broadcast.

        Example:
            >>> pt.zeros((2, 2)).assign([1, 2]).tolist()
            [[1.0, 2.0], [1.0, 2.0]]
        """
        self._before_write()
        target, source = self.traced(), self._broadcast_value(value)
        self.executor_for_read().assign(target, source)
        if not target.is_grad_leaf:
            target._inherit_history(source)
        self.note_write()
        return self

    def __getitem__(self, key: Any) -> Tensor:
        return lost_writes.mark_view(call("slice", self, key), self)

    def __setitem__(self, key: Any, value: ArrayLike) -> None:
        self._before_write()
        call("overlay", self, key, value)

    def _broadcast_value(self, value: ArrayLike) -> Tensor | np.ndarray:
        """Convert a value to this tensor's dtype and shape."""
        if type(value) is np.ndarray and (value.shape, value.dtype) == self.spec:
            return value
        source = assignable(self, value, self.shape)
        if isinstance(source, Tensor):
            return call("broadcast_to", source, self.shape)
        if (
            not identical(source.shape, self.shape) and recording.get() is not None
        ):  # Keeps the tape small.
            return call("broadcast_to", source, self.shape)
        return as_array(np.broadcast_to(source, self.shape), self.dtype)

    @property
    def requires_grad(self) -> bool:
        """Whether autograd tracks this tensor. It can be set on a float or complex leaf."""
        edge = self.traced().grad_edge()
        return edge is not None and edge is not autograd.FIRST_ORDER

    @requires_grad.setter
    def requires_grad(self, wanted: bool) -> None:
        tensor = self.traced()
        if wanted and kind(self.dtype) not in "fc":
            raise DTypeError(f"only floating-point tensors have gradients, not {self.dtype}")
        if tensor.grad_node is autograd.FIRST_ORDER:
            tensor.set_grad_node(None)
        if wanted:
            lost_writes.mark_independent(tensor)
        if tensor.grad_node is not None and not wanted:
            raise GradientError(
                "requires_grad can be cleared only on a leaf, and this tensor was computed from "
                "others: use detach()"
            )
        tensor.set_grad_leaf(bool(wanted) and tensor.grad_node is None)

    @property
    def grad(self) -> Tensor | None:
        """The gradient that `backward` has accumulated, or None. Set it to None to reset it.

        It has no autograd history, as in PyTorch. For a complex tensor x + iy, the gradient of a
        real loss is ∂/∂x + i ∂/∂y.
        """
        return self._grad_owner("read").stored_grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if value is not None and (not isinstance(value, Tensor) or value.spec != self.spec):
            raise ShapeError(
                f"the gradient of a {self.spec} tensor must be a tensor of the same shape and "
                "dtype, or None"
            )
        owner = self._grad_owner("reset" if value is None else "set")
        owner.set_stored_grad(None if value is None else value.shallow_copy())

    def _grad_owner(self, use: context.GradUse) -> Tensor:
        recorder = recording.get()
        return self if recorder is None else recorder.grad_owner(self, use)

    def backward(self, gradient: ArrayLike | None = None, retain_graph: bool = False) -> None:
        """Differentiate this tensor, and add the results to the `grad` of its leaves.

        Args:
            gradient: The gradient with respect to this tensor. It is required unless the tensor is
                a real scalar.
            retain_graph: Keep the autograd graph for another backward pass, instead of freeing it.

        Raises:
            GradientError: If the tensor has no autograd history, or its graph has been freed.

        Example:
            >>> w = pt.asarray([1.0, 2.0], requires_grad=True)
            >>> (w * w).sum().backward()
            >>> w.grad.tolist()
            [2.0, 4.0]
        """
        seed = self._backward_seed(gradient)
        nodes, leaves = autograd.history([seed[0]])
        if gradient is None:
            autograd.check_loss(self, leaves)
        optional = autograd.optional_leaves([seed[0]], nodes, leaves)
        for leaf in (x for x in optional if x._grad_owner("add").stored_grad is None):
            raise GradientError(
                f"only one branch of a cond uses {leaf.name or leaf.spec}, and under jit its grad "
                "cannot stay None when the other runs, so an optimizer would not skip it. Set that "
                "grad to zeros first, select with polytape.where, or use polytape.grad"
            )
        found = autograd.gradients([seed], leaves, retain=retain_graph)
        found = autograd.apply_hooks(leaves, found, added=True)
        with no_grad():
            for leaf, new in zip(leaves, found, strict=True):
                if new is not None:
                    owner = leaf._grad_owner("add")
                    with owner.impl.executor.lock:  # Threads may add to the same gradient.
                        old = owner.stored_grad
                        owner.set_stored_grad(new if old is None else old + new)

    def _backward_seed(
        self, gradient: ArrayLike | None, *, create: bool = False
    ) -> tuple[autograd.Edge, Tensor]:
        """Return the edge at which a backward pass starts, and the gradient that enters it."""
        tensor = self.traced()
        edge = tensor.grad_edge()
        if edge is None:
            raise GradientError(
                "this tensor has no gradient history. It does not depend on a tensor with "
                "requires_grad=True, or it is a .grad, or it was computed under no_grad or by a "
                "jit function that already called backward()"
            )
        if gradient is None and (self.size != 1 or kind(self.dtype) == "c"):
            raise GradientError(
                f"backward() needs a real scalar, not {self.spec}: reduce it, or pass a gradient"
            )
        seed = self._broadcast_value(1 if gradient is None else gradient)
        if isinstance(seed, np.ndarray):
            seed = Tensor(self.spec, tensor.impl.executor.upload(seed))
        return edge, (seed if create else seed.shallow_copy()).conj()

    def __array_namespace__(self, *, api_version: str | None = None) -> ModuleType:
        if api_version not in (None, *ARRAY_API_VERSIONS):
            known = ", ".join(ARRAY_API_VERSIONS)
            raise ArgumentError(
                f"array API version {api_version!r} is not supported: use one of {known}"
            )
        return sys.modules["polytape"]

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__: Any = _operator("equal")
    __ne__: Any = _operator("not_equal")
    __hash__ = object.__hash__
    __pos__, __neg__ = _method("positive"), _method("negative")
    __abs__, __invert__ = _method("abs"), _method("bitwise_invert")

    sum, prod, mean, var, std = map(_method, ("sum", "prod", "mean", "var", "std"))
    max, min, argmax, argmin = map(_method, ("max", "min", "argmax", "argmin"))
    any, all, clip, squeeze = map(_method, ("any", "all", "clip", "squeeze"))
    conj, astype = _method("conj"), _method("astype")
    real, imag = property(_method("real")), property(_method("imag"))

    def __divmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return self // other, self % other

    def __rdivmod__(self, other: ArrayLike) -> tuple[Tensor, Tensor]:
        return call("floor_divide", other, self), call("remainder", other, self)

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """Call `polytape.reshape` on this tensor. The sizes may be given as separate arguments."""
        return call("reshape", self, shape[0] if len(shape) == 1 else shape)

    @property
    def mT(self) -> Tensor:
        """The transpose of each matrix in the last two axes."""
        if len(self.shape) < 2:
            raise ShapeError(
                f"a matrix transpose needs at least two axes, but the shape is {self.shape}"
            )
        return call("permute_dims", self, (*range(len(self.shape) - 2), -1, -2))

    @property
    def T(self) -> Tensor:
        """The transpose of a matrix."""
        if len(self.shape) != 2:
            raise ShapeError(
                f".T needs a matrix, but the shape is {self.shape}: use .mT or permute_dims"
            )
        return self.mT

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._value())

    def __int__(self) -> int:
        return int(self._value())

    def __float__(self) -> float:
        return float(self._value())

    def __complex__(self) -> complex:
        return complex(self._value())

    def __index__(self) -> int:
        self._check_index()
        return self._value()

    def as_size(self) -> int:
        """Like `__index__`, but under `jit` return a dynamic size. This is for the ops."""
        self._check_index()
        return self.item()

    def _value(self) -> Any:
        """Like `item`, for the conversions that cannot return a dynamic size."""
        return self.item() if self.size != 1 or self._is_weak else self.numpy().item()

    def _check_index(self) -> None:
        if self.ndim or kind(self.dtype) not in "ui":
            raise DTypeError(
                f"only a 0-d integer tensor can be used as a Python index, not {self.spec}"
            )

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Export the tensor. CUDA and the reference share its memory, and the others copy it.

        A tensor whose memory another tensor also uses is copied first. From CUDA,
        `np.from_dlpack(x, device="cpu")` gives a host copy. When a consumer on another CUDA stream
        releases the array, the engine waits for the whole device before it reuses the memory.
        `__cuda_array_interface__` has no release, so a tensor exported through it stays shared.
        """
        # A leaf may be exported, so that another library sees it being trained.
        if self.grad_node is not None:
            self._check_export("DLPack")
        return self.executor_for_read().export_dlpack(self, stream, max_version, dl_device, copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.impl.executor.dlpack_device

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.__dlpack_device__()[0] != dlpack.CUDA:
            raise AttributeError("only a tensor of a cuda engine has __cuda_array_interface__")
        if self.grad_node is not None:
            self._check_export("__cuda_array_interface__")
        return self.executor_for_read().cuda_array_interface(self)

    def __format__(self, spec: str) -> str:
        return format(self._value(), spec) if spec else str(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a tensor cannot be converted to a NumPy array without a copy")
        self._check_export("NumPy")
        return np.asarray(self.numpy(), dtype)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """Run a NumPy function, such as `np.mean`, on host copies. It must not write to them."""
        tensors, rebuild = take_apart((args, kwargs))
        copies = [x.numpy() if function in _METADATA_FUNCTIONS else np.asarray(x) for x in tensors]
        before = [x.tobytes() for x in copies]
        args, kwargs = rebuild(copies)
        result = function(*args, **kwargs)
        if before != [x.tobytes() for x in copies]:
            raise LostWriteError(
                f"numpy.{function.__name__} wrote to a host copy instead of the tensor: pass it "
                "the tensor's numpy(), and assign() that array afterwards"
            )
        return result

    def __copy__(self) -> Tensor:
        copy = self.shallow_copy()
        copy.name = self.name
        copy.set_grad_leaf(self.is_grad_leaf)
        return copy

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


def alias(x: Tensor) -> Tensor:
    """Return the result of an op that leaves `x` unchanged, where NumPy would return a view."""
    return x.detach()._inherit_history(x)


def clone(x: Tensor) -> Tensor:
    """Return a differentiable copy of `x`. The data is shared until one of the two is written."""
    return x.shallow_copy()._inherit_history(x)


def assignable(target: Tensor, value: ArrayLike, shape: Shape) -> Tensor | np.ndarray:
    """Convert a value to the dtype of `target`, and check that it broadcasts to `shape`."""
    if is_symbolic(value) and recording.get() is not None:
        is_wider = isinstance(value, float) and kind(target.dtype) not in "fc"
        dtype = float64 if is_wider else int32 if kind(target.dtype) == "b" else target.dtype
        value = call("size_value", value=value, dtype=dtype)
    elif check_list(value):
        value = np.asarray(value).tolist()
    elif isinstance(value, Tensor) and value._is_weak and real_dtype(target.dtype) == float64:
        value = value.astype(float64)
    source = value.traced() if isinstance(value, Tensor) else host_value(value, target.dtype)
    allowed_kinds = "ui" if kind(target.dtype) == "u" else kind(target.dtype)
    if kind(promote(source.dtype, target.dtype)) not in allowed_kinds:
        raise DTypeError(f"cannot assign {source.dtype} to {target.dtype}: convert with astype")
    # As in NumPy, the value may have extra leading axes of size 1.
    if source.ndim > len(shape) and all(n == 1 for n in source.shape[: source.ndim - len(shape)]):
        source = source.reshape(source.shape[source.ndim - len(shape) :])
    sizes = zip(source.shape[::-1], shape[::-1], strict=False)
    if source.ndim > len(shape) or not all(identical(n, 1) or n in (size, 1) for n, size in sizes):
        raise ShapeError(f"cannot assign the shape {source.shape} to {shape}")
    return checked_cast(source, target.dtype)


_OPERANDS = (Tensor, *PYTHON_NUMBERS, np.ndarray, np.generic, list, tuple)
lost_writes.register_tensor_class(Tensor)
